"""Four PyTorch workers, of which one is slow, against the sum of the speeds that they have by themselves."""

import json

import numpy as np
from harness import Row, answer, in_turn, run_ranks, scratch_job

WARM_UP, TIMED = 8, 30
SLOWDOWNS = [1, 1, 1, 4]
WORKERS = len(SLOWDOWNS)
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.01}
# A step of about 200 ms is eight micro-batches for each fast worker, and two for the slow one.
SETTINGS = {
    "optimizer": OPTIMIZER,
    "micro_batch": 32,
    "batch": 832,
    "ms_per_sample": 0.75,
    "slowdowns": SLOWDOWNS,
}
CONFIG = {
    "train_batch_size": SETTINGS["batch"],
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": OPTIMIZER},
    "dsparam": {"max_steps": WARM_UP + TIMED, "log_samples": True},
}


def run(job, trainer, count=WORKERS):
    settings = SETTINGS | {"trainer": trainer, "home": str(job.home)}
    return [answer(rank) for rank in run_ranks(job, "unequal_rank.py", settings, count)]


def alone():
    with scratch_job({}) as job:
        return sum(run(job, "alone"))


def together():
    with scratch_job(CONFIG) as job:
        job.listening(f"--workers={WORKERS}")
        run(job, "dsparam")
        job.processes[0].exits(0)
        (job.home / "samples.json").write_text(json.dumps(job.sample_ids))
        (expected,) = run(job, "replay", 1)
        np.testing.assert_allclose([step["loss"] for step in job.steps], expected, rtol=1e-4)
        steps = job.steps[WARM_UP:]
        return sum(step["samples"] for step in steps) / sum(step["seconds"] for step in steps)


def against_their_sum(quick):
    rates = in_turn({"dsparam": together, "alone": alone}, quick)
    work = "Four PyTorch workers through the engine, one 4x slower"
    yield Row(
        work, rates["dsparam"], "the sum of their speeds in a plain loop", rates["alone"], "samples/s", 0.98
    )
