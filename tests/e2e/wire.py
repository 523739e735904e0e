"""A peer written from docs/protocol.md alone, on OpenSSL's own interface for pre-shared keys."""

import base64
import ctypes as c
import hashlib
import re
import socket
import struct

from rig import PATIENCE_S, ROOT

SCHEMA = (ROOT / "proto/control.proto").read_text()
KINDS = {
    name: int(number)
    for name, number in re.findall(r"(\w+) = (\d+);", re.search(r"oneof body \{(.*?)\n  \}", SCHEMA, re.S)[1])
}
NAMES = {number: name for name, number in KINDS.items()}
VERSION = 3


class Fixed(bytes):
    """The eight or four bytes of a field of a fixed size."""


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Each field is its number, and an integer, bytes or a Fixed."""

    def encode(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        if isinstance(value, Fixed):
            return varint(number << 3 | (1 if len(value) == 8 else 5)) + value
        return varint(number << 3 | 2) + varint(len(value)) + value

    return b"".join(encode(*field) for field in fields)


def fields_of(packed):
    """The reverse of message(). Raises ValueError for bytes that are no message."""
    at, fields = 0, []

    def take(size):
        nonlocal at
        if (at := at + size) > len(packed):
            raise ValueError("it is cut short")
        return packed[at - size : at]

    def take_varint(room=10):
        if room == 0:
            raise ValueError("a number is too long")
        byte = take(1)[0]
        return byte if byte < 128 else byte & 127 | take_varint(room - 1) << 7

    takers = {
        0: take_varint,
        1: lambda: Fixed(take(8)),
        2: lambda: take(take_varint()),
        5: lambda: Fixed(take(4)),
    }
    while at < len(packed):
        if (tag := take_varint()) & 7 not in takers:
            raise ValueError("it has a field of no known type")
        fields.append((tag >> 3, takers[tag & 7]()))
    return fields


def sized(body):
    return struct.pack("<I", len(body)) + body


def frame(kind, body=b"", stamp=None):
    return sized(message(*([(1, stamp)] if stamp else []), (KINDS[kind], body)))


def hello(version=VERSION):
    return frame("hello", message((1, version)))


def request(text):
    return frame("request", message((1, text.encode())))


def read_frame(read):
    """Returns its kind, its message and its stamp, or None at the end. `read` is a file's."""
    if len(prefix := read(4)) < 4 or len(packed := read(size := struct.unpack("<I", prefix)[0])) < size:
        return None
    fields = dict(fields_of(packed))
    stamp = fields.pop(1, None)
    number, body = fields.popitem()
    return NAMES[number], body, stamp


def connect(address):
    return socket.create_connection(tuple(address.rsplit(":", 1)), timeout=PATIENCE_S)


def key_of_job(job):
    """Returns the identity and the key."""
    return b"dsparam", hashlib.blake2b((job.dir / "job.key").read_bytes().strip(), digest_size=32).digest()


def key_of_invitation(line):
    secret = base64.urlsafe_b64decode(line.removeprefix("dsparam-guest-").split("@")[0])
    return b"dsparam-%016x" % int.from_bytes(secret[:8], "little"), secret[8:40]


def invitation(key, address):
    """The line for any key, as if the job had made it."""
    keyed = int(key[0][-16:], 16).to_bytes(8, "little") + key[1]
    checksum = hashlib.blake2b(address.encode(), digest_size=32, key=keyed).digest()[:5]
    return f"dsparam-guest-{base64.urlsafe_b64encode(keyed + checksum).decode()}@{address}"


ssl = c.CDLL("libssl.so.3")
ssl.TLS_method.restype = ssl.SSL_CTX_new.restype = ssl.SSL_new.restype = c.c_void_p
ssl.SSL_get_version.restype = c.c_char_p
CONTEXT = c.c_void_p(ssl.SSL_CTX_new(c.c_void_p(ssl.TLS_method())))
ssl.SSL_CTX_set_ciphersuites(CONTEXT, b"TLS_AES_128_GCM_SHA256")
ssl.SSL_CTX_set_num_tickets(CONTEXT, c.c_size_t(0))
OfferKey = c.CFUNCTYPE(c.c_uint, c.c_void_p, c.c_void_p, c.c_void_p, c.c_uint, c.c_void_p, c.c_uint)
FindKey = c.CFUNCTYPE(c.c_uint, c.c_void_p, c.c_void_p, c.c_void_p, c.c_uint)


class Peer:
    """Takes over a connected socket."""

    def __init__(self, connected, key, is_client=True):
        identity, secret = key

        def find(_ssl, _identity, space, _room):
            c.memmove(space, secret, len(secret))
            return len(secret)

        def offer(_ssl, _hint, name, _name_room, space, room):
            c.memmove(name, identity + b"\0", len(identity) + 1)
            return find(None, None, space, room)

        self.socket, self.tls = connected, c.c_void_p(ssl.SSL_new(CONTEXT))
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", int(PATIENCE_S), 0))
        ssl.SSL_set_fd(self.tls, connected.fileno())
        self.callback = OfferKey(offer) if is_client else FindKey(find)
        (ssl.SSL_set_psk_client_callback if is_client else ssl.SSL_set_psk_server_callback)(
            self.tls, self.callback
        )
        self.is_open = (ssl.SSL_connect if is_client else ssl.SSL_accept)(self.tls) == 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        ssl.SSL_free(self.tls)
        self.socket.close()

    def fileno(self):
        return self.socket.fileno()

    def has_unread(self):
        return ssl.SSL_pending(self.tls) > 0

    def recv(self, size):
        """Returns one record, as a socket would."""
        space = c.create_string_buffer(size)
        count = ssl.SSL_read(self.tls, space, size)
        return space.raw[: max(count, 0)]

    def sendall(self, sent):
        ssl.SSL_write(self.tls, sent, len(sent))

    def read(self, size):
        got = b""
        while len(got) < size and (more := self.recv(size - len(got))):
            got += more
        return got

    def frames(self):
        return iter(lambda: read_frame(self.read), None)

    def answer(self, sent, kind):
        """Returns the text of the next frame of that kind, which is a reply or a close."""
        self.sendall(sent)
        return next(fields_of(body)[-1][1].decode() for name, body, _ in self.frames() if name == kind)
