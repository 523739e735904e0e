"""Whole steps of a GPT-2 on two hosts, over a link on which a step's transfer takes two backward passes."""

import functools

from cluster import limit, two_machines
from harness import Row, answer, in_turn, run_ranks, scratch_job
from text import KEEP_HEAP, SAME_BLAS, SMALL, WARM_UP, course

LENGTH, SHARE, TIMED = 64, 8, 8
MODEL = SMALL | {"n_layer": 8, "n_embd": 256, "n_positions": LENGTH}
BATCHING = {"train_batch_size": 2 * SHARE, "max_tokens": 2 * SHARE * LENGTH}
BUCKETS_MB = [0.5, 1, 2, 4, 25]


def try_out(one, machines, trainer, steps, **settings):
    """Runs a rank on each host for a few steps, and returns the first one's answer."""
    ids = [list(range(2 * SHARE))] * steps
    with scratch_job({}) as job:
        settings |= one.settings | {"trainer": trainer, "steps": ids}
        ranks = run_ranks(job, "text_rank.py", settings, 2, machines, lambda _: SAME_BLAS | KEEP_HEAP)
        first, _ = map(answer, ranks)
        return first


def against_ddp(quick):
    with two_machines() as machines, course(MODEL, LENGTH, BATCHING, WARM_UP + TIMED, shortest=LENGTH) as one:
        backward = try_out(one, machines, "backward", 12)
        for halves, precision, peer in ((False, "fp32", "DDP"), (True, "bf16 both ways", "DDP, bf16 hook")):
            rate = (16 if halves else 32) * backward["parameters"] / (2 * backward["seconds"])
            limit(machines, rate)
            bucket_mb = try_out(one, machines, "best_bucket", 5, halves=halves, buckets_mb=BUCKETS_MB)
            run = functools.partial(one.python, machines=machines, halves=halves, bucket_mb=bucket_mb)
            rates = in_turn({name: functools.partial(run, name) for name in ("dsparam", "ddp")}, quick)
            work = f"GPT-2 through the engine, two hosts at {rate / 1e6:.0f} Mbit/s, {precision}"
            yield Row(
                work, rates["dsparam"], f"{peer}, buckets of {bucket_mb} MB", rates["ddp"], "tokens/s", 1
            )
