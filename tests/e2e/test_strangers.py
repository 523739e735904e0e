"""Without the job's key, a client can change nothing, keep nobody out, and make the daemon hold little."""

import contextlib
import re
import resource
import select
import socket
import struct
from pathlib import Path

import paper
import pytest
import wire
from rig import lacking, wait_until

CROWD = 3000
STOP = wire.request('{"cmd": "stop"}')


def offer(client, sent):
    """The daemon is free to hang up on it."""
    with contextlib.suppress(ConnectionError):
        client.sendall(sent)


def answers(job, sent):
    """The kinds of frame that the daemon sends before it hangs up."""
    with wire.connect(job.endpoint) as client, client.makefile("rb") as replies:
        client.sendall(sent)
        return [kind for kind, *_ in iter(lambda: wire.read_frame(replies.read), None)]


def overhear(job, *command):
    """Returns all that a wiretap sees dsctl send."""
    with socket.create_server(("127.0.0.1", 0)) as tap:
        server = f"127.0.0.1:{tap.getsockname()[1]}"
        dsctl = job.start("dsctl", "--server", server, "--key-file", job.dir / "job.key", *command)
        heard = b""
        with tap.accept()[0] as client, wire.connect(job.endpoint) as head:
            while passing := (source := select.select([client, head], [], [])[0][0]).recv(65536):
                offer(head if source is client else client, passing)
                heard += passing if source is client else b""
    dsctl.exits(0)
    return heard


@pytest.fixture
def crowd():
    """Opens connections that stay open until the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < CROWD + 100:
        lacking(f"a limit of {CROWD + 100} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:

        def arrive(job, greeting):
            client = stack.enter_context(wire.connect(job.endpoint))
            offer(client, greeting)
            return client

        yield lambda job, count, greeting=b"": [arrive(job, greeting) for _ in range(count)]
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_no_kind_of_frame_and_no_recording_changes_a_running_job(make_job):
    job = make_job(paper.endless())
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    wait_until(lambda: job.checkpoints, "the first checkpoint")
    recording = overhear(job, "pause")
    job.dsctl("resume").exits(0)
    checkpoints, logged = job.checkpoints, len(daemon.log)

    requests = ['{"cmd": "checkpoint"}', '{"cmd": "drain", "worker": "worker-0"}']
    for opening in (b"", wire.hello()):
        for sent in [*map(wire.frame, wire.KINDS), *map(wire.request, requests)]:
            assert answers(job, opening + sent + STOP) == ["close"]
    with wire.connect(job.endpoint) as client, client.makefile("rb") as replies:
        client.sendall(recording)
        replies.read()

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
    tricklers = crowd(job, 500, struct.pack("<I", 1024)) + crowd(
        job, 500, b"\x16\3\1\4\0"
    )  # The last are TLS.
    for _ in range(11):  # To one byte short of the frame.
        for client in tricklers:
            offer(client, bytes(93))
    assert answers(job, STOP) == ["close"]
    assert peak_memory(daemon) - before < 64 << 20  # The large frames alone come to 128 MiB.
