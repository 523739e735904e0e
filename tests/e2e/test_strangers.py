"""Without the job's key, a client can change nothing, keep nobody out, and make the daemon hold little."""

import contextlib
import hashlib
import hmac
import re
import resource
import socket
import struct
from pathlib import Path

import paper
import pytest
from rig import PATIENCE_S, ROOT, lacking, wait_until

CROWD = 3000
SCHEMA = (ROOT / "proto/control.proto").read_text()
KINDS = {
    name: int(number)
    for name, number in re.findall(r"(\w+) = (\d+);", re.search(r"oneof body \{(.*?)\n  \}", SCHEMA, re.S)[1])
}
VERSION = int(re.search(r"DSP_PROTOCOL_VERSION (\d+)", (ROOT / "proto/frame.h").read_text())[1])


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def frame(kind, message=b""):
    body = field(KINDS[kind], message)
    return struct.pack("<I", len(body)) + body


HELLO = frame("hello", bytes([1 << 3, VERSION]) + field(2, bytes(32)))
STOP = frame("request", field(1, b'{"cmd": "stop"}'))


def connect(job):
    host, port = job.endpoint.rsplit(":", 1)
    return socket.create_connection((host, port), timeout=PATIENCE_S)


def offer(client, sent):
    """The daemon is free to hang up on it."""
    with contextlib.suppress(ConnectionError):
        client.sendall(sent)


def read_frame(replies):
    """Returns its kind and its message, or None at the end."""
    if not (prefix := replies.read(4)):
        return None
    body = replies.read(struct.unpack("<I", prefix)[0])
    tag = body[0] if body[0] < 128 else body[0] & 127 | body[1] << 7
    return next(name for name, number in KINDS.items() if number == tag >> 3), body


def answers(job, sent):
    """The kinds of frame that the daemon sends before it hangs up."""
    with connect(job) as client, client.makefile("rb") as replies:
        client.sendall(sent)
        return [kind for kind, _ in iter(lambda: read_frame(replies), None)]


def overheard_proof(job):
    """What a wiretap learns from a client that has the key, and sends HELLO."""
    key = hashlib.blake2b((job.dir / "job.key").read_bytes().strip(), digest_size=32).digest()
    with connect(job) as client, client.makefile("rb") as replies:
        client.sendall(HELLO)
        nonces = read_frame(replies)[1][-32:] + bytes(32)
        proof = frame("proof", field(1, hmac.digest(key, b"dsparam client" + nonces, "sha256")))
        client.sendall(proof)
        assert read_frame(replies)[0] == "proof"
    return proof


@pytest.fixture
def crowd():
    """Opens connections that stay open until the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < CROWD + 100:
        lacking(f"a limit of {CROWD + 100} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:

        def arrive(job, greeting):
            client = stack.enter_context(connect(job))
            offer(client, greeting)
            return client

        yield lambda job, count, greeting=b"": [arrive(job, greeting) for _ in range(count)]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_no_kind_of_frame_changes_a_running_job(make_job):
    job = make_job(paper.endless())
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    wait_until(lambda: job.checkpoints, "the first checkpoint")
    checkpoints, logged = job.checkpoints, len(daemon.log)

    requests = [b'{"cmd": "checkpoint"}', b'{"cmd": "drain", "worker": "worker-0"}']
    frames = [frame(kind) for kind in KINDS] + [frame("request", field(1, text)) for text in requests]
    for opening in (b"", HELLO, HELLO + frame("proof", field(1, bytes(32))), HELLO + overheard_proof(job)):
        for sent in frames:
            assert set(answers(job, opening + sent + STOP)) <= {"hello", "close"}

    status = job.status()
    assert (status["state"], [worker["name"] for worker in status["workers"]]) == ("running", ["worker-0"])
    assert job.checkpoints == checkpoints
    assert not re.search("worker|stopping", daemon.log[logged:])
    paper.ends_unharmed(job, daemon, worker)


@pytest.mark.parametrize(
    "descriptors, greeting", [(128, b""), (1024, b""), (128, STOP)], ids=["few-files", "usual", "refused"]
)
def test_an_idle_crowd_keeps_nobody_out(make_job, crowd, descriptors, greeting):
    job = make_job(paper.endless())
    daemon = job.listening(under=["prlimit", f"--nofile={descriptors}"])
    crowd(job, CROWD, greeting)

    # Neither may wait for the crowd's handshakes to time out.
    worker = job.worker()
    job.start("dsctl", "--server", job.endpoint, "--key-file", job.dir / "job.key", "status").exits(0)
    job.goes_on()
    job.dsctl("checkpoint").exits(0)
    assert "no handshake within" not in daemon.log and "open files" not in daemon.log
    paper.ends_unharmed(job, daemon, worker)
    assert daemon.log.count("\n") < 100


def peak_memory(process):
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[1]) << 10


def test_large_frames_and_trickles_take_little_memory(make_job, crowd):
    job = make_job(paper.endless())
    # AddressSanitizer would otherwise keep all that is freed.
    daemon = job.listening(env={"ASAN_OPTIONS": "intercept_tls_get_addr=0:quarantine_size_mb=1"})
    before = peak_memory(daemon)

    crowd(job, 8, struct.pack("<I", 16 << 20) + bytes((16 << 20) - 1))
    crowd(job, 200, struct.pack("<I", 2**32 - 1))
    tricklers = crowd(job, 1000, HELLO + struct.pack("<I", 1024))
    for _ in range(11):  # To one byte short of the frame.
        for client in tricklers:
            offer(client, bytes(93))
    assert answers(job, STOP) == ["close"]
    assert peak_memory(daemon) - before < 32 << 20  # The large frames alone come to 128 MiB.
