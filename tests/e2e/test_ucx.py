"""What a job needs of UCX and of its host's network, and what it does without."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import paper
import pytest
from hosts import hosts, ip
from rig import BUILD, lacking, wait_until
from ucx import MESSAGES, PARAMETERS, has_loaded, kill_config, survives_kills, ucx


def apart(namespaces, setup="true"):
    """For `under`: runs a program in new namespaces, after a line of shell."""
    if subprocess.run(["unshare", *namespaces, "true"], capture_output=True).returncode:
        lacking("root, to make namespaces")
    return ["unshare", *namespaces, "sh", "-c", f'{setup} && exec "$@"', "-"]


def is_stopped(process):
    return ") T " in Path(f"/proc/{process.pid}/stat").read_text()


@pytest.mark.heavy
def test_under_ucx_1_16_no_kill_takes_a_survivor_with_it(make_job):
    job, env = make_job(kill_config()), ucx("1.16") | MESSAGES
    survives_kills(
        job,
        lambda: job.listening(env=env),
        lambda name: job.worker("--name", name, "--micro-batch=4", env=env),
        ("1.16", "1.16"),
    )


# Each gives the options of the daemon and of its workers, and the cause that a worker is to be told.
WITHOUT_MESSAGES = {
    "ucx-1.20": lambda: (
        {"env": ucx("1.20")},
        {"env": ucx("1.20")},
        "UCX 1.20, which cannot connect over loopback",
    ),
    "no-tcp": lambda: (*[{"env": {"UCX_TLS": "sm,self"}}] * 2, "has UCX_TLS=sm,self"),
    "no-sysfs": lambda: (
        *[{"under": apart(["--mount"], "mount -t tmpfs none /sys/class/net")}] * 2,
        "/sys/class/net",
    ),
    "bad-setting": lambda: ({}, {"env": {"UCX_RNDV_SCHEME": "none"}}, "the worker cannot use UCX"),
    "other-version": lambda: (
        {"env": ucx("1.22")},
        {"env": ucx("1.16")},
        "the worker has UCX 1.16 and the daemon has UCX 1.22",
    ),
}


@pytest.mark.parametrize("case", WITHOUT_MESSAGES)
def test_where_ucx_cannot_work_only_a_worker_that_needs_messages_fails(make_job, case):
    daemons, workers, cause = WITHOUT_MESSAGES[case]()
    job = make_job(paper.endless())
    processes = [job.listening("--shards=2", **daemons), job.shard(1, **daemons), job.worker(**workers)]
    job.goes_on()
    job.worker(**workers | {"env": workers.get("env", {}) | MESSAGES}).fails(1, cause)
    paper.ends_unharmed(job, *processes)


def test_without_ucx_a_worker_outlives_a_shard_that_dies_just_after_admitting_it(make_job):
    job, env = make_job(paper.endless()), {"UCX_TLS": "sm,self"}
    head, shard, first = job.listening("--shards=2", env=env), job.shard(1, env=env), job.worker(env=env)
    job.goes_on()
    shard.send_signal(signal.SIGSTOP)
    wait_until(lambda: is_stopped(shard), "it to stop")
    late = job.worker(env=env)
    job.status_when(lambda status: status["joining"])
    late.send_signal(signal.SIGSTOP)
    wait_until(lambda: is_stopped(late), "it to stop")
    shard.send_signal(signal.SIGCONT)
    job.goes_on()  # So the shard has admitted it, and its routes wait in its socket.
    shard.kill()
    shard.wait()
    late.send_signal(signal.SIGCONT)
    late.says("joining the job again: it lost shard 1")
    shard = job.shard(1, env=env)
    job.status_when(lambda status: len(status["workers"]) == 2)
    paper.ends_unharmed(job, head, shard, first, late)


def test_a_daemon_that_takes_only_messages_does_not_start_without_ucx(make_job):
    job = make_job(paper.config())
    daemon = job.daemon("--data-path=messages", env={"UCX_RNDV_SCHEME": "none"})
    daemon.fails(1, "all data must move as messages", "UCX_* settings")


def test_a_job_needs_no_network_interface(make_job):
    job = make_job(paper.endless())
    dsrun = job.dsrun("--workers=2", "--shards=2", under=apart(["--net"]))
    wait_until((job.dir / "endpoint").exists, "the head")
    assert re.fullmatch("@dsparam-[0-9a-f]{16}", job.endpoint)
    job.goes_on()
    inside = ["nsenter", f"--net=/proc/{dsrun.pid}/ns/net"]
    job.worker(under=inside, env=MESSAGES).fails(1, "the loopback interface is down")
    where = ["--server", job.endpoint, "--key-file", job.dir / "job.key"]
    assert len(json.loads(job.start("dsctl", *where, "--json", under=inside).exits(0).out)["workers"]) == 2
    paper.ends_unharmed(job, dsrun)


def test_a_worker_in_place_in_another_network_namespace_sends_its_packets_by_ucx(make_job):
    job = make_job(paper.endless())
    with hosts(2) as (near, far):
        daemon = job.listening("--listen", f"{near.address}:7000", under=near.enter)
        worker = job.worker(under=far.enter)
        paper.ends_unharmed(job, daemon, worker)
    assert "moves in place" in daemon.log


def test_over_a_network_versions_mix(make_job):
    job = make_job(paper.endless(paper.SEVERAL_CHUNKS))
    with hosts(2) as (near, far):
        daemon = job.listening("--listen", f"{near.address}:7000", under=near.enter, env=ucx("1.22"))
        workers = {v: job.worker(under=far.enter, env=ucx(v) | MESSAGES) for v in ("1.16", "1.20")}
        wait_until(lambda: all("joined with" in w.log or w.poll() for w in workers.values()), "the workers")
        assert has_loaded(daemon.pid, "1.22") and all(has_loaded(w.pid, v) for v, w in workers.items())
        job.status_when(lambda status: all(w["micro_steps_total"] for w in status["workers"]))
        paper.ends_unharmed(job, daemon, *workers.values())


def put_on_bridge(host):
    """As a hypervisor has it, beside a bridge for containers whose address is the same on every host."""
    for command in (
        "link delete other",
        f"address delete {host.address}/24 dev job",
        "link add name br0 up type bridge",
        "link set job master br0",
        f"address add {host.address}/24 dev br0",
        "link add name docker0 up type bridge",
        "link add name inner master docker0 up type veth peer name container",
        "link set container up",
        "address add 203.0.113.1/24 dev docker0",
    ):
        ip(f"-n {host.name} {command}")
    wait_until(
        lambda: subprocess.check_output(["ip", "-n", host.name, "link"]).count(b"state UP") == 5, "links"
    )


@pytest.mark.parametrize("wildcard", [False, True], ids=["address", "wildcard"])
def test_hosts_whose_addresses_are_on_bridges(make_job, wildcard):
    job, env = make_job(paper.endless(paper.SEVERAL_CHUNKS)), ucx("1.16") | MESSAGES
    with hosts(2) as (near, far):
        put_on_bridge(near), put_on_bridge(far)
        named = [*near.enter, *apart(["--uts"], "hostname localhost")]  # So that no name server is asked.
        daemon = job.listening(
            "--listen", f"{'0.0.0.0' if wildcard else near.address}:7000", under=named, env=env
        )
        worker = job.worker(under=far.enter, env=env)
        wait_until(lambda: worker.poll() is not None or job.status()["step"] > 0, "a step")
        assert worker.poll() is None and has_loaded(worker.pid, "1.16")
        listeners = subprocess.check_output([*near.enter, "ss", "-Hltn"], text=True)
        assert near.address in listeners and "203.0.113.1" not in listeners
        paper.ends_unharmed(job, daemon, worker)


@pytest.mark.parametrize("path", ["auto", "messages"])
def test_twenty_workers_make_no_file_in_a_containers_dev_shm_so_kills_leave_none(make_job, path):
    job = make_job(paper.endless() | {"train_batch_size": 20})
    small = apart(["--mount", "--ipc"], "mount -t tmpfs -o size=64m none /dev/shm && touch -d @0 /dev/shm")
    daemon = job.listening("--workers=20", "--data-path", path, under=small)
    inside = ["nsenter", "--target", str(daemon.pid), "--mount", "--ipc", "--root", "--wd"]
    workers = [job.worker(under=inside) for _ in range(20)]
    wait_until(lambda: any(w.poll() is not None for w in workers) or job.status()["step"] > 0, "a step")
    assert [w.poll() for w in workers] == [None] * 20
    for worker in workers[:2]:
        worker.kill()
        job.goes_on()
    assert os.stat(f"/proc/{daemon.pid}/root/dev/shm").st_mtime == 0  # No file was ever made or removed.
    assert len(subprocess.check_output([*inside, "cat", "/proc/sysvipc/shm"]).splitlines()) == 1
    paper.ends_unharmed(job, daemon, *workers[2:])


def registrations(process):
    return [int(size) for size in re.findall(r"registered (\d+) bytes", process.log)]


def counted():
    """A UCX that reports each registration, and aborts on a payload that comes without its handle."""
    return {"LD_LIBRARY_PATH": str(BUILD / "tests/proto"), "DSPARAM_EMULATED_QUIRK": "count-ucx"}


CHUNK = 1 << 20


@pytest.mark.parametrize("kind", ["fp32", "bf16"])
def test_memory_is_registered_once_and_only_for_messages(make_job, kind):
    config = paper.config(PARAMETERS, dsparam={"broadcast_data_type": kind, "max_steps": 40})
    job = make_job(config | {"communication_data_type": kind})
    daemon = job.listening("--workers=2", env=counted())
    near, far = job.worker(env=counted()), job.worker(env=counted() | MESSAGES)
    for process in (daemon, near, far):
        process.exits(0)
    echo, region, *halves = registrations(far)
    assert (
        echo == 2 * CHUNK
        and region >= 8 * PARAMETERS
        and registrations(near) == []
        and registrations(daemon) == [16 * CHUNK]
    )
    # Four chunks may be on the way in each direction, of the 640 that pass.
    assert (halves == []) if kind == "fp32" else (set(halves) == {CHUNK} and len(halves) <= 8)


@pytest.mark.parametrize("who", ["daemon", "worker"])
def test_memory_that_cannot_be_registered_is_an_error_only_for_messages(make_job, who):
    job = make_job(paper.endless())
    env = {"daemon": {}, "worker": {}} | {who: counted() | {"DSPARAM_EMULATED_QUIRK": "locked-ucx"}}
    processes = [job.listening(env=env["daemon"]), job.worker(env=env["worker"])]
    job.goes_on()
    job.worker(env=env["worker"] | MESSAGES).fails(1, "UCX cannot register", f"the {who}'s", "ulimit -l")
    paper.ends_unharmed(job, *processes)
