"""From gradients that are ready on every worker to new parameters, and clear gradients, on every worker."""

import functools
import os
import statistics
import subprocess

import numpy as np
from cluster import limit, start_daemons, two_machines
from harness import Row, answer, in_turn, run_ranks, scratch_job
from rig import PROGRAMS

MILLION = 10**6
WARM_UP, TIMED = 3, 7
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.01}
PEERS = {"all_reduce": "all-reduce", "sharded": "sharded by hand", "deepspeed": "DeepSpeed ZeRO-1"}
BF16_PEERS = {"all_reduce_bf16": "all-reduce in bf16", "swap_bf16": "the same by hand"}
OURS = ("dsparam", "workers")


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


def peers_at(size):
    """DeepSpeed is so far behind on a CPU that it would take most of the time at the larger size."""
    return [peer for peer in PEERS if peer != "deepspeed" or size == 25]


class Race:
    """One size of job. Every run's parameters must agree with the first's."""

    def __init__(self, parameters, workers, machines=None, timed=TIMED):
        self.parameters, self.workers, self.machines, self.timed = parameters, workers, machines, timed
        self.reference = None

    def measure(self, trainer, halves=False):
        """Returns a step's milliseconds, and the megabytes that it puts on the link in both directions."""
        settings = {"trainer": trainer, "parameters": self.parameters, "steps": WARM_UP + self.timed}
        with scratch_job(config(halves, trainer == "workers")) as job:
            if trainer in OURS:
                start_daemons(job, self.workers, self.machines)
            settings |= {"optimizer": OPTIMIZER, "home": str(job.home)}
            ranks = run_ranks(job, "boundary_rank.py", settings, self.workers, self.machines)
            answers = [answer(rank) for rank in ranks]
        for one in answers:
            self.check(trainer, np.array(one["change"]), halves)
        starts, ends = (np.array([one[key] for one in answers]) for key in ("starts", "ends"))
        counters = np.array(answers[0]["link"])
        each_way = (counters[-1] - counters[WARM_UP - 1]) / self.timed
        if self.machines:
            assert each_way.min() >= self.parameters * (2 if halves else 4), f"{trainer} went round the link"
        return 1000 * statistics.median((ends.max(0) - starts.min(0))[WARM_UP:]), each_way.sum() / MILLION

    def run(self, trainer, halves=False):
        return self.measure(trainer, halves)[0]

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
        ms = in_turn(race.contenders([*peers_at(size), "dsparam"]) | {"bare": race.bare}, quick)
        for peer, aim in zip(peers_at(size), (5, 4, 10), strict=False):
            yield Row(work, ms["dsparam"], PEERS[peer], ms[peer], "ms", at_least=aim)
        yield Row(work, ms["dsparam"], "a bare loop", ms["bare"], "ms", at_most=1.25)


def on_workers(quick):
    for size, workers in [(25, 2), (25, 4), (124, 2), (124, 4)][: 2 if quick else None]:
        ms = in_turn(Race(size * MILLION, workers).contenders(["all_reduce", "workers"]), quick)
        work = f"Boundary, {size}M, {workers} workers that make the update"
        yield Row(work, ms["workers"], PEERS["all_reduce"], ms["all_reduce"], "ms", at_least=1.5)


def two_hosts(quick, gigabits=None):
    bf16_peers = ["all_reduce_bf16"] if gigabits else list(BF16_PEERS)
    for size in [25, 124][: 1 if quick or gigabits else None]:
        peers = ["all_reduce"] if gigabits else peers_at(size)
        work = f"Boundary, {size}M, two hosts" + (f" at {gigabits} Gbit/s" if gigabits else "")
        with two_machines() as machines:
            if gigabits:
                limit(machines, gigabits * 1e9)
            race = Race(size * MILLION, 2, machines)
            halves = {
                (trainer, "bf16"): functools.partial(race.run, trainer, halves=True)
                for trainer in [*bf16_peers, "dsparam"]
            }
            ms = in_turn(race.contenders([*peers, "dsparam"]) | halves, quick)
        aim = None if gigabits else 1.2
        for peer in peers:
            yield Row(work, ms["dsparam"], PEERS[peer], ms[peer], "ms", aim if peer == peers[0] else None)
        work, ours = f"{work}, bf16 both ways", ms["dsparam", "bf16"]
        for peer in bf16_peers:
            yield Row(
                work, ours, BF16_PEERS[peer], ms[peer, "bf16"], "ms", aim if peer == bf16_peers[0] else None
            )


def slow_link(quick):
    """The link sets the pace here, as on a cluster. Without a limit, the processor's copying does."""
    return two_hosts(quick, gigabits=1)


def nodes(quick):
    with two_machines() as machines:
        limit(machines, 1e9)
        race = Race(25 * MILLION, 8, machines, timed=3)
        trainers = ("all_reduce", "two_levels", "dsparam")
        figures = in_turn({one: functools.partial(race.measure, one) for one in trainers}, quick)
    (ring_ms, _), (by_hand_ms, by_hand_mb), (ms, mb) = figures.values()
    work = "25M, two hosts of 4 workers"
    yield Row(
        f"Bytes on the link in a step, {work}", mb, "all-reduce of node sums", by_hand_mb, "MB", at_most=1.05
    )
    yield Row(f"Boundary, {work} at 1 Gbit/s", ms, "all-reduce", ring_ms, "ms", at_least=1.5)
    yield Row(
        f"Boundary, {work} at 1 Gbit/s", ms, "two-level all-reduce by hand", by_hand_ms, "ms", at_least=1
    )
