"""Two shards and four workers under random faults. DSPARAM_FAULTS sets how many workers are hit; a tenth as
many daemons are, and each host is cut off as often."""

import json
import random
import signal
import time
from pathlib import Path

import numpy as np
import paper
import pytest
from hosts import hosts
from rig import FAULTS, wait_until

CONFIG = paper.endless(1_200_000, checkpoint_every=3, worker_timeout_s=1)


class Cluster:
    """On one machine, through the job directory."""

    def __init__(self, job, *daemon_args):
        self.job, self.daemon_args = job, daemon_args

    def daemon(self, index):
        return self.job.shard(1) if index else self.job.listening("--shards=2", *self.daemon_args)

    def worker(self, index):
        return self.job.worker("--micro-batch=3", f"--name=w{index}")

    def signal(self, process, number):
        process.send_signal(number)

    def dsctl(self, *args):
        return self.job.dsctl(*args)


class Hosts(Cluster):
    """The head, the other shard and dsctl on a host each, and two workers on each of the first two. Only the
    head's host can see the job directory."""

    def __init__(self, job, machines):
        self.job, self.hosts = job, machines
        job.dir.mkdir()
        for path in (job.dir / "job.key", job.home / "copy.key"):
            path.write_text("a key that the operator chose")
        self.head = f"{machines[0].address}:7000"

    def start(self, host, program, *args):
        blind = ["sh", "-c", 'mount -t tmpfs none "$0" && "$@"', self.job.dir]
        where = ["--server", self.head, "--key-file", self.job.home / "copy.key"]
        return self.job.start(program, *where, *args, under=[*self.hosts[host].apart, *blind])

    def daemon(self, index):
        if index:
            return self.start(1, "dsparamd", "--shard=1", "--device=cpu")
        return self.job.listening(
            "--shards=2", "--listen", self.head, under=[*self.hosts[0].apart, "sh", "-c", '"$@"; exit', "-"]
        )

    def worker(self, index):
        return self.start(
            index % 2, "dsworker", "--micro-batch=3", f"--name=w{index}", "--device=cpu", "--threads=1"
        )

    def signal(self, process, number):
        """To the program itself, which is the last descendant of its wrappers."""
        pid = process.pid
        while children := Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            pid = int(children[0])
        self.job.kill(pid, number)

    def dsctl(self, *args):
        return self.start(2, "dsctl", *args)


def names(status):
    return {worker["name"] for worker in status["workers"]}


def suffer(cluster, dice, partitions=()):
    job = cluster.job
    daemons, workers = [cluster.daemon(i) for i in range(2)], [cluster.worker(i) for i in range(4)]

    def settle():
        job.status_when(lambda status: len(status["workers"]) == 4)
        job.goes_on()

    def hit(victim, processes, start, is_gone):
        if dice.random() < 0.2:
            cluster.signal(processes[victim], signal.SIGSTOP)
            is_gone()
            cluster.signal(processes[victim], signal.SIGCONT)
        else:
            cluster.signal(processes[victim], signal.SIGKILL)
            processes[victim].wait()
            if start == cluster.worker:
                is_gone()
            processes[victim] = start(victim)

    for fault in range(FAULTS):
        settle()
        victim = dice.randrange(4)
        if dice.random() < 0.5:  # With all reported, it is pushing.
            job.status_when(lambda status: status["progress"] == status["quota"] and status["waiting_for"])
        hit(
            victim,
            workers,
            cluster.worker,
            lambda name=f"w{victim}": job.status_when(lambda s: name not in names(s)),
        )
        if fault % 10 == 5:
            settle()
            wait_until((job.dir / "checkpoints/draft").exists, "a save to be under way")
            victim, seen = fault // 10 % 2, [d.log.count("silent") for d in daemons]
            other = 1 - victim
            hit(
                victim,
                daemons,
                cluster.daemon,
                lambda d=daemons[other], n=seen[other]: wait_until(
                    lambda: d.log.count("silent") > n, "a timeout"
                ),
            )

    for host in partitions:
        settle()
        with host.cut_off():
            job.status_when(
                lambda status: "shard 1" in status["waiting_for"] and status["state"] == "waiting"
            )

    settle()
    assert len(json.loads(cluster.dsctl("stop", "--json").exits(0).out)["workers"]) == 4
    for process in daemons + workers:
        process.exits(0)


def check_against_a_calm_run(job, make_job):
    calm = make_job(paper.config(dsparam={"max_steps": len(job.steps)})).train([])
    assert job.sample_ids == calm.sample_ids
    paper.check(job)


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.parametrize("path", [pytest.param("auto", marks=pytest.mark.long), "messages"])
def test_random_kills_and_stops_change_no_step(make_job, path):
    job = make_job(CONFIG)
    suffer(Cluster(job, "--data-path", path), random.Random(path))
    check_against_a_calm_run(job, make_job)


@pytest.mark.heavy
@pytest.mark.timeout(300 + 10 * FAULTS)
def test_so_across_hosts_with_no_directory_in_common_and_partitions_that_heal(make_job):
    job = make_job(CONFIG)
    with hosts(3) as machines:
        suffer(Hosts(job, machines), random.Random(0), partitions=machines[:2] * (FAULTS // 10))
    check_against_a_calm_run(job, make_job)


def test_after_a_sigkill_the_step_goes_on_without_waiting_for_any_timeout(make_job, record_property):
    job = make_job(paper.endless(worker_timeout_s=1e6, lease_timeout_s=1e6))
    job.sharded(2)
    job.worker()
    seconds = []
    for _ in range(5):
        victim = job.worker("--name=victim")
        job.status_when(lambda status: "victim" in names(status))
        victim.send_signal(signal.SIGSTOP)
        wait_until(lambda pid=victim.pid: ") T " in Path(f"/proc/{pid}/stat").read_text(), "it to stop")
        step = job.status_when(lambda status: status["waiting_for"] == ["victim"])["step"]
        started = time.monotonic()
        victim.kill()
        job.status_when(lambda status, step=step: status["step"] > step + 1 and "victim" not in names(status))
        seconds.append(time.monotonic() - started)
    record_property("ms_to_two_more_commits", [round(1000 * s) for s in seconds])
    assert np.median(seconds) < 1
