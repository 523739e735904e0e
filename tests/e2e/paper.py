"""The synthetic model, as one process would train it: docs/models.md has the formulas."""

import numpy as np
from rig import PATIENCE_S, wait_until

LR, MOMENTUM = 0.1, 0.5
SEVERAL_CHUNKS = 1_400_003
FOREVER = 10**9


def config(parameters=1000, model=None, dsparam=None, **top):
    """Plain SGD without clipping, since Adam and clipping would both hide a wrong constant factor."""
    return {
        "optimizer": {"type": "SGD", "params": {"lr": LR, "momentum": MOMENTUM}},
        "gradient_clipping": 0,
        "train_batch_size": 16,
        "dsparam": {
            "max_steps": 20,
            "log_samples": True,
            "model": {"type": "synthetic", "parameters": parameters} | (model or {}),
        }
        | (dsparam or {}),
    } | top


def endless(parameters=1000, **dsparam):
    return config(parameters, {"ms_per_token": 0.002}, {"max_steps": FOREVER} | dsparam)


def every_worker_in_every_step(parameters=1000, **dsparam):
    """However slow a worker is."""
    made = endless(parameters, boundary="micro_steps", **dsparam)
    del made["train_batch_size"]
    return made | {"gradient_accumulation_steps": 1, "train_micro_batch_size_per_gpu": 8}


def uneven_data(directory, count=300):
    """Returns the `data` section for samples of unequal length, and the lengths."""
    lengths = np.random.default_rng(0).integers(1, 60, count)
    (directory / "uneven.txt").write_text("".join("x" * length + "\n" for length in lengths))
    return {"train": str(directory / "uneven.txt")}, lengths


def check(job, lengths=None):
    """Replays the logged samples in double precision, and compares every loss and the final weights."""
    got = job.weights["weight"]
    period, repeats = np.unique(np.arange(got.size) % 251, return_counts=True)
    values, velocity = period / 128 - 1, 0
    assert [step["step"] for step in job.steps] == list(range(1, len(job.steps) + 1)) != []
    for step in job.steps:
        ids = np.array(step["sample_ids"])
        weights = np.full(len(ids), 128) if lengths is None else lengths[ids]
        misses = values - (ids % 61 / 64)[:, None]
        gradient = np.average(misses, axis=0, weights=weights)
        assert (step["samples"], step["tokens"], step["weight"]) == (len(ids), weights.sum(), weights.sum())
        np.testing.assert_allclose(
            step["loss"], np.average(misses**2 @ repeats / 2, weights=weights), rtol=1e-5
        )
        np.testing.assert_allclose(
            step["grad_norm"], np.sqrt(gradient**2 @ repeats), atol=1e-6 * got.size**0.5
        )
        velocity = MOMENTUM * velocity + gradient
        values = values - LR * velocity
    np.testing.assert_allclose(got, np.resize(values, got.size), atol=1e-6)


def ends_unharmed(job, *processes):
    """The job still commits steps, and when it is stopped, every process exits 0 and the model is right."""
    job.goes_on()

    def is_stopped():  # A stop is refused if one write takes worker_timeout_s, which many tests make short.
        stop = job.dsctl("stop")
        stop.wait(PATIENCE_S)
        return "has made no progress within" not in stop.log and stop.exits(0)

    wait_until(is_stopped, "a stop")
    for process in processes:
        process.exits(0)
    check(job)
