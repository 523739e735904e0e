"""Usage: seeds.py DIR TARGET...

Writes a target's first inputs to DIR/TARGET/ and its words to DIR/TARGET.dict, as the function of its name
returns them. Each fuzz_TARGET.c says what its input is; its choices are read from the last byte backwards.
"""

import base64
import gzip
import hashlib
import json
import re
import struct
import sys
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DIVIDER = b"\n---\n"


def files(pattern):
    found = [path.read_bytes() for path in sorted(ROOT.glob(pattern))]
    assert found, f"nothing matches {pattern}"
    return found


def literals(*patterns):
    """The words in the sources' strings. Keys are looked up by hash, where libFuzzer cannot learn them."""
    sources = b"".join(source for pattern in patterns for source in files(pattern))
    return {word for key in re.findall(rb'"([\w.]+)"', sources) for word in key.split(b".") if word}


def tested(pattern):
    """The strings in C tests that look like objects."""
    string = rb'"((?:[^"\\\n]|\\.)*)"'
    runs = (run[0] for source in files(pattern) for run in re.finditer(rb"(?:%s\s*)+" % string, source))
    texts = (b"".join(re.findall(string, run)) for run in runs)
    return [text.replace(b'\\"', b'"').replace(b"\\n", b"\n") for text in texts if b":" in text]


def parts(*items, choices=()):
    return DIVIDER.join(items) + bytes(reversed(choices))


def hjson():
    relaxed = b"""\xef\xbb\xbf# A comment\r\na: b, c /* d */\n'e': [True, None, -1e3, "\\u00e9\\n"]\n"""
    seeds = [
        *files("examples/*.json"),
        *tested("tests/config/test_hjson.c"),
        relaxed,
        b"f:\n  '''\n  g\n   h\n  '''",
    ]
    return seeds, [b"'''", b"/*", b"*/", b"//", b"\\ud83d\\ude00", b"\xc2\xa0", b"null"]


def config():
    rows = [row for table in files("tests/config/*.json") for row in json.loads(table)["cases"]]
    tabled = [json.dumps(row["config"]).encode() for row in rows if "config" in row]
    offer = b'{"optimizer": {"type": "Adam"}}'
    seeds = [
        parts(text, offer, choices=[1])
        for text in files("examples/*.json") + tabled + tested("tests/config/test_*.c")
    ]
    seeds.append(
        parts(
            b"train_batch_size: auto\noptimizer: {type: Lamb, params: {betas: ['auto', 0.9]}}",
            b'{"train_batch_size": 8, "optimizer": {"params": {"betas": [0.8, 0.9]}}}',
            b'{"weight_decay": 0}',
            b"dsparam.batch_schedule=[[5, 16], {step: 9, quota: 32}]",
            b"dsparam.batch_schedule.0.1=24",
            choices=[1],
        )
    )
    keys = literals("server/config/*.c")
    return seeds, [*keys, *(b'"%s": 1, ' % key for key in keys), DIVIDER, b'"auto"', b"{}", b"[]"]


def text():
    ids = b'{"input_ids": [1, 2, 99], "labels": [-100, 5, 99], "attention_mask": [0, 1, true], "x": NaN}\n'
    seeds = [
        parts(b"\xef\xbb\xbfone\r\n\r\ntwo\n%\nthree\n \n", choices=[0, 2, 0, 0, 0, 0]),
        parts(b"one\rtwo\r\rthree", choices=[1, 1, 0, 1, 2, 1]),
        parts(b'{"text": "one\\u0000"}\n\n' + ids * 2, choices=[0, 0, 3, 0, 1, 0]),
        parts(gzip.compress(b'{"text": null}\n' + ids, mtime=0) * 2, choices=[0, 0, 0, 1, 0, 1]),
        parts(b'id,"text"\n1,one\n', choices=[0, 0, 0, 0, 0, 0]),
        parts(b'[{"messages": [], "prompt": "", "body": "one"}]', choices=[0, 0, 0, 0, 0, 0]),
    ]
    return seeds, [*literals("worker/data/jsonl.c"), b"null", b"\r\n", b"65536", b"16777216"]


def images():
    def idx(*shape, values):
        return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(values)

    def chunk(typed):
        return struct.pack(">I", len(typed) - 4) + typed + struct.pack(">I", zlib.crc32(typed))

    labels = idx(2, values=[0, 3])
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IDATdata") + chunk(b"IEND")
    seeds = [
        parts(idx(2, 3, 5, values=range(30)), labels, choices=[1, 1, 0]),
        parts(gzip.compress(idx(2, 2, 2, 4, values=range(32)), mtime=0), labels, choices=[1, 2, 2]),
        parts(png, b"\xff\xd8\xff\x1c------\xff\xd9", choices=[0, 3, 4]),
    ]
    return seeds, [DIVIDER, chunk(b"IDAT"), b"\xff\xd9"]


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Each field is its number in control.proto, and an integer or bytes."""
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for number, value in fields
    )


def defined(header, name):
    return int(re.search(rf"#define {name} (\d+)", (ROOT / header).read_text())[1])


def planned(data):
    """A Join whose manifest has an export plan, and a config from transformers."""
    views = [["a", 0, [3, 2], [1, 3]], ["frozen", 1, [2], [2]]]
    plan = {
        "sources": {
            "frozen": {"dtype": "F32", "shape": [4], "blob": "f"},
            "n": {"dtype": "I64", "shape": []},
        },
        "tensors": {"renamed": "a", "joined": {"shape": [4, 2], "views": views}},
        "generation_config": "{}",
    }
    config = b'{"transformers_version": "5.0", "size": 1, "act": "gelu"}'
    tensor = message((1, b"a"), (2, 2), (2, 3))
    return message(
        (4, message((1, tensor), (2, b"{}"), (3, config), (15, json.dumps(plan).encode()))), (6, data)
    )


def survivor(data):
    """A Join from a worker that makes the update, with a frozen tensor, and the position of step 3."""
    tensors = [message((1, name), (2, 5)) for name in (b"a", b"b")]
    model = message(*((1, tensor) for tensor in tensors), (2, b"{}"), (25, 1), (26, bytes([0, 1])))
    text = {
        **dict.fromkeys(("step", "updates", "epoch", "tokens", "samples", "streams", "widest_cap"), 3),
        "cursor": {"epoch": 3, "position": 9, "window_start": 4, "window_left": 2},
        "loss_scale": {"scale": 2.0, "overflows": 1, "clean_steps": 1},
    }
    records = [b'{"step":%d,"loss":0.5}' % step for step in (2, 3)]
    blobs = [message((1, b"shared"), (5, b"one")), message((1, b"own"), (2, 1), (5, b"two"), (7, b"w"))]
    position = message(
        (2, 3), (4, json.dumps(text).encode()), *((5, blob) for blob in blobs), (7, records[-1])
    )
    return message((4, model), (6, data), (25, 1), (27, position), *((29, record) for record in records))


def joins():
    tensors = [
        message((1, b"scalar")),
        message((1, b"wide"), (2, varint(1 << 30) + varint(512)), (3, 1)),
        message((1, b"deep"), (2, bytes([1, 2] * 4))),
    ]
    model = message(*((1, tensor) for tensor in tensors), (2, b"{}"), (2, b'{"lr": 1}'), (3, b"{}"))
    data = message((2, 10**9), (3, message((1, b"held out"), (2, 10**9))))
    saved = [base64.b64decode(json.loads(text)["founding"]) for text in manifest()[0]]
    plain = [message((4, model), (6, data)), message((4, model), (6, message((1, 1))))]
    return [*saved, *plain, planned(data), survivor(data)]


def join():
    zero = b"\x80\x00\x01"  # A field numbered 0, which protobuf-c can read only in this padded form.
    spoilt = [zero, message((4, message((1, zero))))]
    bodies = [message((11, packed)) for packed in joins() + spoilt]
    return [parts(body, body, choices=[2]) for body in bodies], [DIVIDER, b"__metadata__", varint(2**64 - 1)]


def client_hello(identity):
    """As RFC 8446 has it, for a pre-shared key. Its binder is wrong."""

    def sized(width, content):
        return len(content).to_bytes(width, "big") + content

    extensions = {
        43: sized(1, b"\3\4"),
        10: sized(2, b"\0\x1d"),
        45: sized(1, b"\1"),
        51: sized(2, b"\0\x1d" + sized(2, bytes([9]) + bytes(31))),
        41: sized(2, sized(2, identity) + bytes(4)) + sized(2, sized(1, bytes(32))),
    }
    listed = b"".join(kind.to_bytes(2, "big") + sized(2, content) for kind, content in extensions.items())
    body = b"\3\3" + bytes(33) + sized(2, b"\x13\1") + b"\1\0" + sized(2, listed)
    return b"\x16\3\1" + sized(2, b"\1" + sized(3, body))


def frames():
    def frame(kind, body):
        packed = message((1, message((2, 7))), (kind, body))
        return struct.pack("<I", len(packed)) + packed

    hello = frame(2, message((1, defined("proto/frame.h", "DSP_PROTOCOL_VERSION"))))
    talks = [
        hello,
        client_hello(b"dsparam"),
        client_hello(b"dsparam-" + b"f" * 16),
        b"\x15\x03\x03\0\2\2\x33",
    ]
    talks += [frame(11, packed) for packed in joins()]
    talks.append(b"".join(frame(kind, b"") for kind in range(2, 64)))
    return [parts(talk, choices=[side, 0]) for talk in talks for side in (0, 1)], [hello, b"dsparam-"]


def invitation():
    def line(address):
        keyed = struct.pack("<Q", 7) + bytes(range(32))
        checksum = hashlib.blake2b(address, digest_size=32, key=keyed).digest()[:5]
        return b"dsparam-guest-" + base64.urlsafe_b64encode(keyed + checksum) + b"@" + address

    return [line(b"192.0.2.1:29500"), b"\xef\xbb\xbf " + line(b"[::1]:1") + b"\r\n"], [
        b"dsparam-guest-",
        b"@",
    ]


def tunnel():
    def frame(*fields):
        return message((6, message(*fields)))

    header = (1, bytes([1]) * (defined("proto/packet.h", "DSP_PACKET_SIZE") - 2) + bytes([1, 0]))
    talks = [
        [frame(header), frame(header, (2, 5), (3, b"abc")), frame((3, b"de")), frame((4, 4096))],
        [frame(header, (2, 1 << 20))] * 40,
    ]
    return [parts(*talk, choices=[use]) for talk in talks for use in range(3)], [DIVIDER, varint(1 << 25)]


def packet():
    """A header ends with its kind and its type. Here is every pair, and some past the end of each range."""
    start = bytes([1]) * (defined("proto/packet.h", "DSP_PACKET_SIZE") - 2)
    return [start + bytes([kind, dtype]) for kind in range(10) for dtype in range(6)], [b"\xff" * 4]


def address():
    seeds = [b"127.0.0.1:29500", b"[::1]:0", b"[::ffff:127.0.0.1]:65535", b"@dsparam-0123456789abcdef"]
    return seeds, [b"[", b"]:", b"::", b"65536"]


def control():
    talks = [b"one\r\n\nwait\nwait\ntwo", b"**1234\n**12345\nw***\n \nlast\n"]
    return [parts(talk, choices=[3]) for talk in talks], [b"\nw", b"**", b"\r\n"]


def manifest():
    words = [*literals("server/checkpoint/manifest.c"), b"null", b'"auto"']
    return files("tests/fixtures/**/manifest.json"), words


def safetensors():
    header = {"__metadata__": {"format": "pt"}}
    header["blob:a@worker"] = {"dtype": "U8", "shape": [3], "data_offsets": [1, 4]}
    for dtype, size in {"F32": 16, "F16": 8, "BF16": 8, "I64": 32, "BOOL": 4}.items():
        header[f"buffer:{dtype}"] = {"dtype": dtype, "shape": [2, 2], "data_offsets": [0, size]}
    seeds = [parts(whole, choices=[0]) for whole in files("tests/fixtures/**/*.safetensors")]
    seeds.append(parts(json.dumps(header).encode(), bytes(range(0, 256, 8)), choices=[1]))
    return seeds, [*literals("common/safetensors.c"), b", 1" * 7]


def states():
    blob = [message((1, b"a"), (2, 1), (5, b"one"), (6, 1)), message((5, b"two"))]
    buffers = [
        message((1, b"a"), (3, b"I16"), (4, bytes([2, 3])), (5, bytes(12))),
        message((1, b"empty"), (3, b"F32"), (4, varint(0) + varint(1 << 30))),
    ]
    seeds = [parts(*(message((17, piece)) for piece in [*blob, buffer])) for buffer in buffers]
    return seeds, [DIVIDER, b"@", varint(2**63)]


def requests():
    names = [b"status", b"wait", b"stop", b"checkpoint", b"drain", b"evict", b"pause", b"resume", b"ping"]
    names += [b"invite", b"revoke", b"agreed"]
    fields = b'"worker": "w", "losses": true, "name": "g", "address": "a.example:1"'
    texts = [b'{"cmd": "%s", %s}' % (name, fields) for name in names]
    keys = [b"lr", b"quota", b"train_batch_size", b"workers.w.max_tokens", b"workers.w.micro_batch"]
    values = [b"8", b"null", b"[0.5, 1e-3]"]
    texts += [b'{"cmd": "set", "key": "%s", "value": %s}' % (key, value) for key in keys for value in values]
    seeds = [parts(text, choices=[0, 1, 1, sender]) for text in texts for sender in (0, 2)]
    return seeds, [
        *names,
        *keys,
        *literals("server/head/change.c"),
        b"\\u0000",
        b"\\n",
        "\N{EURO SIGN}".encode() * 40,
    ]


def write(directory, seeds, words):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        (directory / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    lines = ('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in sorted(words))
    directory.with_suffix(".dict").write_text("".join(lines))


if __name__ == "__main__":
    for target in sys.argv[2:]:
        write(Path(sys.argv[1]) / target, *globals()[target]())
