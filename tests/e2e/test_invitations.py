"""An invitation lets a machine train and do nothing else, until it is revoked. All of this is on loopback."""

import itertools
import json
import random
import select
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path

import paper
import pytest
import rogue
import wire
from rig import FAULTS, PROGRAMS, wait_until


@pytest.fixture
def running(make_job):
    """A job in mid-run that has invited `ann`. Afterwards it must end where an undisturbed one would."""
    job = make_job(paper.every_worker_in_every_step())
    job.head, worker = job.listening(), job.worker("--name=home")
    job.goes_on()
    job.invitation = job.invite("ann")
    yield job
    paper.ends_unharmed(job, job.head, worker)


def has_shares(job, name):
    job.status_when(
        lambda status: any(w["name"] == name and w["tokens_total"] > 0 for w in status["workers"])
    )
    job.goes_on()


def test_an_invitation_holds_until_it_is_revoked_and_is_written_nowhere(running):
    job, secret = running, running.invitation.split("@")[0].removeprefix("dsparam-guest-")
    other = job.invite("bob")
    assert job.invite("ann") == job.invitation != other
    ann, bob = job.guest(job.invitation), job.guest(other)
    has_shares(job, "ann")
    has_shares(job, "bob")
    status = job.status()
    assert {w["name"]: w["guest"] for w in status["workers"]} == {"home": None, "ann": "ann", "bob": "bob"}
    assert all(min(w["bytes_sent"], w["bytes_received"]) >= 4000 for w in status["workers"] if w["guest"])
    written = [path.read_bytes() for path in job.dir.glob("*.*") if path.is_file()]
    written += [Path(f"/proc/{one.pid}/cmdline").read_bytes() + one.log.encode() for one in (job.head, ann)]
    assert not any(secret.encode() in text for text in [*written, json.dumps(status).encode()])

    job.dsctl("revoke", "ann").exits(0)
    ann.fails(1, "the invitation has been revoked")
    job.guest(job.invitation).fails(1, "the invitation has been revoked")
    job.dsctl("revoke", "ann").fails(2, "no invitation for 'ann'")
    assert job.invite("ann") != job.invitation
    job.guest(job.invitation).fails(1, "the invitation has been revoked")
    assert bob.poll() is None


def test_invitations_and_revocations_outlast_the_head_and_its_guest_comes_back(make_job):
    job = make_job(paper.every_worker_in_every_step())
    head, home = job.listening(), job.worker()
    kept, revoked = job.invite("ann"), job.invite("bob")
    job.dsctl("revoke", "bob").exits(0)
    ann = job.guest(kept)
    has_shares(job, "ann")
    job.dsctl("checkpoint").exits(0)
    head.kill()
    head.wait()
    head = job.listening()
    has_shares(job, "ann")
    job.guest(revoked).fails(1, "the invitation has been revoked")
    paper.ends_unharmed(job, head, home, ann)


def test_a_wrong_or_altered_invitation(running, make_job):
    other = make_job(paper.config())
    other.listening()
    identity, key = wire.key_of_invitation(running.invitation)
    for wrong in (wire.key_of_invitation(other.invite("ann")), (identity, key[::-1])):
        running.guest(wire.invitation(wrong, running.endpoint)).fails(1, "wrong invitation")
    running.head.says("wrong invitation")
    line = running.invitation
    for altered in (line[:30] + "AB"[line[30] == "A"] + line[31:], line[:-1], line.replace("@127.", "@128.")):
        assert line[14:30] not in running.guest(altered).fails(2, "cut short or altered").log
    with wire.Peer(wire.connect(running.endpoint), (b"dsparam", key)) as as_if_the_jobs:
        assert not as_if_the_jobs.is_open


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_changed_byte_ends_the_connection_and_the_guest_joins_again(running, way):
    def carry(guest, changed_at):
        with guest, wire.connect(running.endpoint) as head:
            count = 0
            while passing := bytearray((source := select.select([guest, head], [], [])[0][0]).recv(65536)):
                if (source is guest) == (way == "up"):
                    if count <= changed_at < count + len(passing):
                        passing[changed_at - count] ^= 1
                    count += len(passing)
                (head if source is guest else guest).sendall(passing)

    def serve():
        for changed_at in (50_000, -1):
            try:
                carry(listener.accept()[0], changed_at)
            except ConnectionError:
                continue

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        guest = running.guest(running.invite("ann", f"--address=127.0.0.1:{listener.getsockname()[1]}"))
        (running.head if way == "up" else guest).says("damaged or tampered with on the way")
        wait_until(lambda: running.head.log.count("worker ann joined") == 2, "the guest's return")
        has_shares(running, "ann")


def test_a_guest_gives_no_command_that_steers_the_job(running):
    commands = ["stop", "pause", "resume", "checkpoint", "evict", "set", "invite", "revoke"]
    fields = {"worker": "home", "name": "ann", "key": "lr", "value": 5}
    with wire.Peer(wire.connect(running.endpoint), wire.key_of_invitation(running.invitation)) as guest:
        guest.sendall(wire.hello())

        def ask(command):
            return json.loads(guest.answer(wire.request(json.dumps(fields | {"cmd": command})), "reply"))

        for command in commands:
            assert ask(command)["error"] == f"a guest may only train, so it cannot give the command {command}"
        assert "cannot drain a worker that is not its own" in ask("drain")["error"]
        assert ask("status")["state"] == "running"
    running.start("dsctl", "stop", env={"DSPARAM_INVITATION": running.invitation}).fails(1, "may only train")


def with_fields(*fields):
    return lambda kind, body, stamp: wire.frame(kind, body + wire.message(*fields), stamp)


def instead(kind, *fields):
    return lambda _kind, _body, stamp: wire.frame(kind, wire.message(*fields), stamp)


def with_header(offset, changed):
    """Changes the next packet's header."""

    def change(kind, body, stamp):
        header = dict(wire.fields_of(body))[1]
        return with_fields((1, header[:offset] + changed + header[offset + len(changed) :]))(
            kind, body, stamp
        )

    return change


def is_push(kind, body):
    return kind == "tunnel" and dict(wire.fields_of(body)).get(1, bytes(52))[50] == 2


# The frame that is replaced, what replaces it, and the reason for the refusal.
FORBIDDEN = {
    "shard": ("job_request", instead("shard_join", (1, 1)), "cannot hold a shard"),
    "main": ("job_request", with_fields((4, 1)), "cannot be the main worker"),
    "machine": ("job_request", with_fields((2, b"the head's")), "cannot speak for another machine"),
    "position": ("join", with_fields((13, 1)), "cannot keep its stream's position"),
    "hold": ("report", instead("flow_control", (2, 1)), "cannot hold the job"),
    "state": ("report", instead("user_state", (1, b"a"), (5, b"pickle"), (8, 1)), "cannot supply state"),
    "rates": ("report", with_fields((9, struct.pack("<d", 5))), "cannot set the optimizer's rates"),
    "notice": ("report", instead("notice", (6, b"")), "cannot speak for a shard"),
    "command": ("report", instead("command", (1, b"")), "cannot send a frame of kind 41"),
    "parameters": ("push", with_header(50, b"\1"), "cannot send a packet of kind 1"),
    "training-state": ("push", with_header(50, b"\6"), "cannot send a packet of kind 6"),
    "later-attempt": ("push", with_header(32, b"\xff"), "a sum that it had not been asked for"),
    "other-shard": ("push", with_header(48, b"\7"), "to which it has no route"),
    "large-payload": ("push", with_fields((2, 2**20 + 1)), "over the limit of 1048576"),
    "long-part": ("push", with_fields((2, 1)), "longer than its packet has said"),
    "credit": ("push", with_fields((4, 2**31)), "credit for more than was sent"),
}


def test_each_thing_that_a_guest_may_not_do_is_refused(running):
    for at, change, reason in FORBIDDEN.values():

        def break_rule(kind, body, stamp, at=at, change=change):
            is_due = is_push(kind, body) if at == "push" else kind == at
            return (change if is_due else wire.frame)(kind, body, stamp)

        assert reason in rogue.run(running, running.invitation, break_rule)
        running.head.says(reason)


def test_a_guest_that_only_says_that_its_push_is_moving_is_evicted(make_job):
    job = make_job(paper.every_worker_in_every_step(worker_timeout_s=2, lease_timeout_s=3))
    head, home, stamps = job.listening(), job.worker(), []

    def withhold(kind, body, stamp):
        stamps.extend([stamp] if kind == "report" else [])
        if stamps and kind in ("heartbeat", "transfer"):
            return wire.frame("transfer", wire.message((1, 2), (3, 1)), stamps[-1])
        return b"" if stamps and kind == "tunnel" else wire.frame(kind, body, stamp)

    assert "push did not end within dsparam.lease_timeout_s" in rogue.run(job, job.invite("ann"), withhold)
    paper.ends_unharmed(job, head, home)


def test_an_invitation_is_not_shown_to_other_users(running):
    with (running.home / "ann.txt").open("w") as file:
        subprocess.run(
            [PROGRAMS / "dsctl", "--job-dir", running.dir, "invite", "ann"], stdout=file, check=True
        )
    assert (running.home / "ann.txt").stat().st_mode & 0o077 == 0
    mistaken = running.start("dsrun", "--join", "--invitation-file", running.invitation)
    assert running.invitation[14:30] not in mistaken.fails(2, "the invitation itself").log


def test_a_guest_does_not_found_the_job(make_job):
    job = make_job(paper.config())
    head = job.listening("--workers=2")
    guest = job.guest(job.invite("ann"))
    guest.says("job's key")
    assert job.status()["workers"] == []
    for process in (job.worker(), guest, head):
        process.exits(0)
    assert any(step["workers"].get("ann") for step in job.steps)
    paper.check(job)


@pytest.mark.parametrize("shards", [1, 2])
def test_no_mutated_frame_stops_the_job(make_job, shards):
    """A guest can spoil a gradient, as any worker can, so the weights are not compared."""
    job = make_job(paper.every_worker_in_every_step(lease_timeout_s=2))
    daemons, home = job.sharded(shards), job.worker()
    invitation = job.invite("ann")
    for seed in range(2 * FAULTS):
        rng, numbers, end_s = random.Random(seed * 2 + shards), itertools.count(), [time.monotonic() + 5]
        first = rng.choice([rng.randrange(1, 10), rng.randrange(10, 60)])

        def change(kind, body, stamp, rng=rng, numbers=numbers, first=first, end_s=end_s):
            if (number := next(numbers)) < first or (number > first and rng.random() > 0.1):
                return wire.frame(kind, body, stamp)
            end_s[0] = min(end_s[0], time.monotonic() + 0.05)
            return rogue.mutate_frame(rng, kind, body, stamp)

        rogue.run(job, invitation, change, lambda end_s=end_s: time.monotonic() > end_s[0])
        assert all(process.poll() is None for process in [*daemons, home]), f"seed {seed}"
    job.goes_on()
    job.dsctl("stop").exits(0)
    for process in [*daemons, home]:
        process.exits(0)
    epochs = itertools.groupby(job.steps, lambda step: step["epoch"])
    assert all(
        len(ids := [i for step in steps for i in step["sample_ids"]]) == len(set(ids)) for _, steps in epochs
    )
