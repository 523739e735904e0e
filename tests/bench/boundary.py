"""From gradients that are ready on every worker to new parameters, and clear gradients, on every worker."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
from pathlib import Path

import numpy as np
from harness import Row, answer, in_turn, run_ranks, scratch_job
from hosts import hosts
from rig import PROGRAMS, wait_until

MILLION = 10**6
WARM_UP, TIMED = 2, 7
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.01}
PEERS = {"all_reduce": "all-reduce", "sharded": "sharded by hand", "deepspeed": "DeepSpeed ZeRO-1"}


def config(halves, on_workers):
    settings = {
        "optimizer": {"type": "AdamW", "params": OPTIMIZER},
        "gradient_clipping": 1,
        "dsparam": {"max_steps": WARM_UP + TIMED + 1, "stream_timeout_s": 600, "checkpoint_every": 0},
    }
    if on_workers:
        del settings["optimizer"], settings["gradient_clipping"]
    if halves:
        settings["communication_data_type"] = settings["dsparam"]["broadcast_data_type"] = "bf16"
    return settings


@contextlib.contextmanager
def two_machines(gigabits):
    """The second has its own process ids, so that memory is shared within each and never between them."""
    with hosts(2) as machines, subprocess.Popen([*machines[1].apart, "sleep", "infinity"]) as keeper:
        try:
            for machine in machines if gigabits else []:
                shape = f"tc qdisc add dev job root tbf rate {gigabits}gbit burst 1mb latency 100ms"
                subprocess.run([*machine.enter, *shape.split()], check=True)
            children = Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children")
            first = wait_until(children.read_text, "the second machine").strip()
            wait_until(lambda: Path(f"/proc/{first}/comm").read_text() == "sleep\n", "its /proc")
            machines[1].enter = ["nsenter", f"--target={first}", "--pid", "--mount", "--net"]
            machines[1].enter += ["setpriv", "--pdeathsig=KILL"]  # Or killing nsenter would leave its child.
            yield machines
        finally:
            keeper.kill()


def bytes_on_the_link(machines):
    """In the direction that has had fewer."""
    shown = subprocess.check_output([*machines[0].enter, "ip", "-json", "-stats", "link", "show", "job"])
    return min(counts["bytes"] for counts in json.loads(shown)[0]["stats64"].values())


def start_daemons(job, workers, machines):
    if not machines:
        return job.listening(f"--workers={workers}")
    listen = ["--listen", f"{machines[0].address}:7000"]
    job.listening(f"--workers={workers}", "--shards=2", *listen, "--threads=1", under=machines[0].enter)
    job.shard(1, "--threads=1", under=machines[1].enter).says("shard 1")


class Race:
    """One size of job. Every run's parameters must agree with the first's."""

    def __init__(self, parameters, workers, machines=None):
        self.parameters, self.workers, self.machines, self.reference = parameters, workers, machines, None

    def run(self, trainer, halves=False):
        settings = {"trainer": trainer, "parameters": self.parameters, "steps": WARM_UP + TIMED}
        before = self.machines and bytes_on_the_link(self.machines)
        with scratch_job(config(halves, trainer == "workers")) as job:
            if trainer not in PEERS:
                start_daemons(job, self.workers, self.machines)
            ranks = run_ranks(
                job, "boundary_rank.py", settings | {"optimizer": OPTIMIZER}, self.workers, self.machines
            )
            answers = [answer(rank) for rank in ranks]
        if self.machines:
            least = settings["steps"] * self.parameters * (2 if halves else 4)
            assert bytes_on_the_link(self.machines) - before >= least, f"{trainer} went round the link"
        for one in answers:
            self.check(trainer, np.array(one["change"]), halves)
        starts, ends = (np.array([one[key] for one in answers]) for key in ("starts", "ends"))
        return 1000 * statistics.median((ends.max(0) - starts.min(0))[WARM_UP:])

    def check(self, trainer, change, halves):
        self.reference = change if self.reference is None else self.reference
        distance = np.linalg.norm(change - self.reference) / np.linalg.norm(self.reference)
        assert distance < (2**-8 if halves else 1e-4), f"{trainer} is {distance:.1e} from the first run"

    def bare(self):
        threads = len(os.sched_getaffinity(0))
        command = [PROGRAMS / "bare", self.parameters, self.workers, threads, WARM_UP + TIMED]
        times = subprocess.check_output([str(word) for word in command]).split()
        return statistics.median(float(ms) for ms in times[WARM_UP:])

    def contenders(self, trainers):
        return {trainer: functools.partial(self.run, trainer) for trainer in trainers}


def one_host(quick):
    for size, workers in [(25, 2), (25, 4), (124, 2), (124, 4)][: 2 if quick else None]:
        race, work = Race(size * MILLION, workers), f"Boundary, {size}M, {workers} workers"
        ms = in_turn(race.contenders([*PEERS, "dsparam"]) | {"bare": race.bare}, quick)
        for peer, aim in zip(PEERS, (4, 3, 10), strict=True):
            yield Row(work, ms["dsparam"], PEERS[peer], ms[peer], "ms", at_least=aim)
        yield Row(work, ms["dsparam"], "a bare loop", ms["bare"], "ms", at_most=1.25)


def on_workers(quick):
    for size, workers in [(25, 2), (25, 4), (124, 2), (124, 4)][: 2 if quick else None]:
        ms = in_turn(Race(size * MILLION, workers).contenders(["all_reduce", "workers"]), quick)
        work = f"Boundary, {size}M, {workers} workers that make the update"
        yield Row(work, ms["workers"], PEERS["all_reduce"], ms["all_reduce"], "ms", at_least=1.5)


def two_hosts(quick, gigabits=None):
    peers = ["all_reduce"] if gigabits else list(PEERS)
    for size in [25, 124][: 1 if quick or gigabits else None]:
        work = f"Boundary, {size}M, two hosts" + (f" at {gigabits} Gbit/s" if gigabits else "")
        with two_machines(gigabits) as machines:
            race = Race(size * MILLION, 2, machines)
            halves = {"halves": functools.partial(race.run, "dsparam", halves=True)}
            ms = in_turn(race.contenders([*peers, "dsparam"]) | halves, quick)
        aims = (None, None) if gigabits else (1.2, 2)
        for peer in peers:
            yield Row(work, ms["dsparam"], PEERS[peer], ms[peer], "ms", aims[0] if peer == peers[0] else None)
        yield Row(f"{work}, bf16 both ways", ms["halves"], PEERS[peers[0]], ms[peers[0]], "ms", aims[1])


def slow_link(quick):
    """The link sets the pace here, as on a cluster. Without a limit, the processor's copying does."""
    return two_hosts(quick, gigabits=1)
