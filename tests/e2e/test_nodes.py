"""dsrun as one node's part of a job, without Slurm."""

import os
import re
import signal
import subprocess
import time

import paper
import pytest
from hosts import hosts
from rig import ROOT, wait_until
from test_disk import Disk, waits_for_disk


def node(job, index, *args, **options):
    return job.dsrun("--nodes=2", f"--node={index}", "--listen=127.0.0.1:0", *args, **options)


def guest(job, *args):
    return job.start("dsrun", "--job-dir", job.dir, "--join", "--device=cpu", *args)


def workers_when(job, count):
    wait_until((job.dir / "endpoint").exists, "the head")
    status = job.status_when(lambda status: status["step"] > 0 and len(status["workers"]) == count)
    return {worker["name"]: worker["pid"] for worker in status["workers"]}


def test_a_node_that_starts_first_does_not_believe_the_last_run_s_end(make_job):
    job = make_job(paper.config()).train([])
    options = ("--shards=3", f"--set=dsparam.max_steps={paper.FOREVER}")
    second = node(job, 1, *options)
    job.worker().exits(0)  # A worker by itself does, and that takes it a second.
    first = node(job, 0, *options)
    assert set(workers_when(job, 2)) == {"node0-worker-0", "node1-worker-0"}
    job.goes_on()
    job.dsctl("stop").exits(0)
    assert "as shard 2" in first.exits(0).log and "as shard 1" in second.exits(0).log
    paper.check(job)


@pytest.mark.heavy
def test_a_named_run_is_told_from_the_last_however_late_the_head_starts(make_job):
    job = make_job(paper.config()).train([])
    for run in [node(job, index, "--run=a") for index in (0, 1)]:  # They find the job finished.
        run.exits(0)
    options = ("--run=b", f"--set=dsparam.max_steps={paper.FOREVER}")
    second = node(job, 1, *options)
    assert "already ended" in node(job, 1).exits(0).log  # Without a name, a node has only its patience.
    first = node(job, 0, *options)
    workers_when(job, 2)
    job.dsctl("stop").exits(0)
    first.exits(0), second.exits(0)


def test_a_worker_is_restarted_though_dsrun_never_saw_the_job_run(make_job):
    job = make_job(paper.endless())
    head, run = job.listening("--workers=2"), guest(job, "--workers=1")
    own = job.status_when(lambda status: status["workers"])["workers"][0]["pid"]
    run.send_signal(signal.SIGSTOP)
    other = job.worker()
    job.goes_on()
    other.kill()
    job.kill(own)
    job.status_when(lambda status: "no worker is left" in status["detail"])
    run.send_signal(signal.SIGCONT)
    run.says("restart 1 of")
    job.goes_on()
    paper.ends_unharmed(job, head, run)


def test_a_worker_finds_a_head_that_nfs_had_told_it_was_not_there(make_job):
    job = make_job(paper.config())
    model = job.home / "nfs.so"
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", ROOT / "tests/e2e/nfs.c", "-o", model], check=True
    )
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    worker = job.worker(env={"LD_PRELOAD": str(model), "NFS_MOUNT": str(job.home), "ASAN_OPTIONS": sanitizer})
    worker.says("for the head")  # The job's directory is not there yet.
    job.daemon().exits(0)
    worker.exits(0)
    paper.check(job)


def test_a_node_with_a_shard_waits_for_room_through_a_second_sigterm(make_job):
    job = make_job(paper.endless())
    disk = Disk(job, "8m")
    _, second = (node(job, index, "--shards=2") for index in (0, 1))
    workers_when(job, 2)
    disk.fill()
    second.terminate()
    step = waits_for_disk(job, "was not saved", seconds=1.5)["step"]
    second.terminate()
    time.sleep(1)  # That nothing happens meanwhile is what is tested.
    assert len(job.status()["daemons"]) == 2
    disk.free()
    second.exits(75)
    assert step <= job.checkpoints[-1] == len(job.steps)


def test_a_node_with_a_shard_has_the_job_saved_before_it_leaves(make_job):
    job = make_job(paper.endless())
    first, second = (node(job, index, "--shards=2") for index in (0, 1))
    workers_when(job, 2)
    status = job.status()
    job.kill(status["daemons"][1]["pid"], signal.SIGTERM)  # Slurm signals every process.
    second.terminate()
    second.exits(75)
    assert job.checkpoints[-1] >= status["step"] and "shard 1 has left: it was interrupted" in first.log

    second = node(job, 1, "--shards=2")
    job.goes_on()
    job.dsctl("stop").exits(0)
    first.exits(0), second.exits(0)
    paper.check(job)


@pytest.mark.parametrize("index", [0, 1])
def test_the_job_outlives_the_workers_of_either_node(make_job, index):
    job = make_job(paper.endless())
    nodes = [node(job, i, "--restarts=0") for i in (0, 1)]
    name = f"node{index}-worker-0"
    victim = workers_when(job, 2)[name]
    nodes[0].says(" left\n")  # By now both know that training has begun.
    job.kill(victim)
    nodes[index].says("the other nodes go on")
    job.goes_on()
    job.dsctl("stop").exits(0)
    for run in nodes:
        run.exits(0)
    paper.check(job)


def test_a_node_gives_up_when_its_head_stays_away(make_job):
    job = make_job(paper.endless(reconnect_timeout_s=0.2))
    first, second = node(job, 0), node(job, 1)
    workers_when(job, 2)
    first.terminate()
    first.exits(75)
    assert "giving up" in second.exits(1).log and "restart" not in second.log


def test_guests_are_drained_by_a_signal_and_told_of_the_end(make_job):
    job = make_job(paper.endless())
    run, guests = job.dsrun(), guest(job, "--workers=2")
    workers_when(job, 3)
    guests.send_signal(signal.SIGINT)
    assert guests.exits(0).log.count("it was drained") == 2
    job.dsctl("stop").exits(0)
    assert "lost" not in run.exits(0).log and "already ended" in guest(job).exits(0).log
    paper.check(job)


def test_the_job_outlives_its_own_node_s_workers_while_it_has_a_guest(make_job):
    job = make_job(paper.endless())
    run, guests = job.dsrun("--restarts=0"), guest(job)
    victim = workers_when(job, 2)["worker-0"]
    run.says(" left\n")
    job.kill(victim)
    run.says("the other nodes go on")
    job.goes_on()
    job.dsctl("stop").exits(0)
    run.exits(0), guests.exits(0)
    paper.check(job)


def test_a_head_whose_name_leads_to_loopback_advertises_an_address(make_job):
    job = make_job(paper.config())
    named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    with hosts(2) as machines:
        options = ("--nodes=2", "--shards=2")
        first = job.dsrun(*options, "--node=0", under=[*machines[0].apart, *named])
        first.says("listening on 0.0.0.0:")
        assert re.fullmatch(rf"{machines[0].address}:\d+", job.endpoint)
        job.dsrun(*options, under=machines[1].apart, env={"SLURM_NODEID": "1"}).exits(0)
        first.exits(0)
    paper.check(job)


@pytest.mark.parametrize(
    "args, env, message",
    [
        (["--nodes=2"], {"SLURM_NODEID": "2"}, "SLURM_NODEID takes a whole number from 0 to 1, not '2'"),
        (["--nodes=2"], {}, "--nodes needs --node"),
        (["--nodes=2", "--node=2"], {}, "2 needs --nodes 3 or more"),
        (["--nodes=4096", "--node=0", "--workers=2"], {}, "more than the 4096"),
        (["--join"], {}, "--join only adds workers"),
    ],
)
def test_a_bad_role_is_refused(make_job, monkeypatch, args, env, message):
    monkeypatch.delenv("SLURM_NODEID", raising=False)
    make_job(paper.config()).dsrun(*args, env=env).fails(2, message)
