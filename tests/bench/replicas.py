"""What a second copy of each shard costs, and how soon a job goes on after a daemon is killed."""

import contextlib
import time

import paper
from fleet import rate
from harness import Row, in_turn, scratch_job
from hosts import hosts

PARAMETERS, WARM_UP, TIMED, SAMPLE = 25_000_000, 3, 10, 128


def config(ms_per_token, **ours):
    """Each of two workers has one micro-batch in a step."""
    model, ours = {"ms_per_token": ms_per_token}, ours | {"max_tokens": 8 * SAMPLE, "checkpoint_every_s": 0}
    return paper.config(PARAMETERS, model, ours) | {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3}}}


@contextlib.contextmanager
def two_of_each(job, host_count):
    """Starts two shards and two workers. Gives the functions that start each daemon, and the daemons."""
    with hosts(host_count) as machines:
        under = [machines[i].apart if host_count > 1 else machines[0].enter for i in (0, -1)]
        head = ("--shards=2", "--workers=2", f"--listen={machines[0].address}:7000")
        starts = [lambda: job.listening(*head, under=under[0]), lambda: job.shard(1, under=under[1])]
        daemons = [start() for start in starts]
        for place in under:
            job.worker(under=place)
        yield starts, daemons


def cost(quick):
    losses = []

    def run(replicas, host_count):
        with (
            scratch_job(config(0.85, replicas=replicas, max_steps=WARM_UP + TIMED)) as job,
            two_of_each(job, host_count) as (_, daemons),
        ):
            daemons[0].exits(0)
            losses.append([step["loss"] for step in job.steps])
            paper.np.testing.assert_allclose(losses[-1], losses[0], rtol=1e-5)
            return rate(job.steps[WARM_UP:], "tokens")

    for where, count in (("one host", 1), ("two hosts", 2)):
        rates = in_turn({replicas: lambda r=replicas, c=count: run(r, c) for replicas in (1, 2)}, quick)
        work = f"Two copies of each shard, 25M, steps of a second, {where}"
        yield Row(work, rates[2], "one copy", rates[1], "tokens/s", 0.9)


def failover(quick):
    """The clock stops at the first step that is trained after the kill, and not at one that is only
    recovered."""

    def run():
        times_ms = []
        with (
            scratch_job(config(0.01, replicas=2, max_steps=paper.FOREVER)) as job,
            two_of_each(job, 1) as (starts, daemons),
        ):
            for victim in (1, 0):
                job.goes_on()
                job.status_when(lambda status: not status["single_copy"])
                started = time.monotonic()
                daemons[victim].kill()
                if victim == 0:
                    daemons[0].wait()
                    daemons[0] = starts[0]()
                daemons[0].says("from the daemons' copies")
                step = int(daemons[0].log.partition("going on after step ")[2].partition(",")[0])
                job.status_when(lambda status, step=step: status["step"] > step)
                times_ms.append(1000 * (time.monotonic() - started))
                if victim == 1:
                    daemons[1] = starts[1]()
            assert "resuming after" not in daemons[0].log
        return times_ms

    times_ms = in_turn({"dsparam": run}, quick)["dsparam"]
    for whose, ms in zip(
        ("a shard's daemon, not replaced", "the head, started again"), times_ms, strict=True
    ):
        yield Row(f"From a kill to the next commit, 25M: {whose}", ms, "the aim", 2000, "ms", at_most=1)
