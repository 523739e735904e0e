"""A guest that breaks the rules: a real worker, whose frames pass through code that has its invitation."""

import select
import socket
import struct

import wire
from rig import PATIENCE_S

NUMBERS = [0, 1, 2, 255, 2**16, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
REALS = [wire.Fixed(struct.pack("<d", x)) for x in (0, -1, 1e-300, 1e300, float("inf"), float("nan"))]


def run(job, invitation, change, is_over=lambda: False):
    """Sends what `change` makes of each of the worker's frames, until either side hangs up. Returns the
    head's reason, if it gave one."""
    key = wire.key_of_invitation(invitation)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        detour = wire.invitation(key, f"127.0.0.1:{listener.getsockname()[1]}")
        process = job.guest(detour, f"--name={len(job.processes)}")  # One that has failed would have to wait.
        with (
            wire.Peer(listener.accept()[0], key, is_client=False) as worker,
            wire.Peer(wire.connect(job.endpoint), key) as head,
        ):
            try:
                return pass_frames(worker, head, change, is_over)
            finally:
                process.kill()


def pass_frames(worker, head, change, is_over):
    peers = [head, worker]
    while not is_over():
        for peer in [one for one in peers if one.has_unread()] or select.select(peers, [], [], 0.05)[0]:
            if not (frame := wire.read_frame(peer.read)):
                return None
            if peer is worker:
                head.sendall(change(*frame))
            elif frame[0] == "close":
                return wire.fields_of(frame[1])[-1][1].decode()
            else:
                worker.sendall(wire.frame(*frame))
    return None


def mutate(rng, packed):
    """Changes, drops, repeats or adds one field, at any depth."""
    try:
        fields = wire.fields_of(packed)
    except ValueError:
        at = rng.randrange(len(packed))
        return packed[:at] + rng.choice([b"", b"\0", b"\xff", rng.randbytes(1)]) + packed[at + 1 :]
    at = rng.randrange(len(fields) + 1)
    if at == len(fields):
        fields.append((rng.randrange(1, 32), rng.choice([*NUMBERS, *REALS, b"", b"\1" * 9])))
    elif rng.random() < 0.2:
        fields[at : at + 1] = fields[at : at + 1] * rng.choice([0, 2, 1000])
    else:
        number, value = fields[at]
        if isinstance(value, int):
            fields[at] = number, rng.choice([*NUMBERS, value + 1 & 2**64 - 1, max(value - 1, 0)])
        else:
            fields[at] = number, rng.choice(REALS) if isinstance(value, wire.Fixed) else mutate(rng, value)
    return wire.message(*fields)


def mutate_frame(rng, kind, body, stamp):
    choice = rng.randrange(8)
    if choice == 0:
        return wire.frame(kind, body, stamp) * rng.choice([0, 2, 50])
    if choice == 1:
        return wire.frame(kind, body, stamp and mutate(rng, stamp))
    if choice in (2, 3):
        other = wire.frame(rng.choice(list(wire.KINDS)), mutate(rng, b""), stamp)
        return other + wire.frame(kind, body, stamp)
    return wire.frame(kind, mutate(rng, body), stamp)
