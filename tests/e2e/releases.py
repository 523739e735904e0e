"""What the tests need of the first release, whose files are frozen in tests/fixtures/release-1.

As a script, this makes that directory's stopped job with the build that DSPARAM_BUILD names. The README there
has the command.
"""

import ctypes as c
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import scripted
from rig import PATIENCE_S, ROOT, Job

RELEASE = ROOT / "tests/fixtures/release-1"
RECORD = 3

CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.01}},
    "train_batch_size": 8,
    "tensorboard": {"enabled": True},
    "dsparam": {
        "reproducible": True,
        "max_tokens": 12,
        "max_steps": 14,
        "log_samples": True,
        "ema_decay": 0.9,
        "eval_every": 2,
    },
}
CHANGES = {3: ("lr", "0.05"), 6: ("quota", "5")}  # The new quota begins only after the stop.
STOP_STEP = 7  # This is inside the second epoch.
PORTABLE = {"DSPARAM_SIMD": "portable"}  # Other levels round differently, and not every processor has them.


def example_dirs(*names):
    """The directories to run a Python example from, given its name and those of the examples that it imports:
    the first release's, and today's too if any of those files differs."""
    released, current = RELEASE / "examples/python", ROOT / "examples/python"

    def contents(directory):
        return {path.name: path.read_bytes() for name in names for path in directory.glob(f"{name}.*")}

    return [released] if contents(released) == contents(current) else [released, current]


class MainWorker(scripted.Worker):
    def __init__(self, job):
        fields = {"log": c.c_void_p, "log_context": c.c_void_p, "watches": c.c_bool}
        kind = scripted.struct(**dict(scripted.Options._fields_) | fields)
        options = scripted.sized(
            kind, job_dir=bytes(job.dir), name=b"only", connect_timeout_s=PATIENCE_S, watches=True
        )
        self.handle = c.c_void_p()
        scripted.call(scripted.lib.dsp_worker_connect, options, c.byref(self.handle))


def train(job, on_record):
    """Runs the job on one worker until it ends, and returns that worker's user state. The gradient uses only
    arithmetic that every machine rounds alike."""
    daemon = job.daemon(env=PORTABLE)
    with MainWorker(job).declare({"a": 5, "b": 3}, groups=[{}, {"weight_decay": 0}]) as worker:
        worker.set_state("scale", np.float32([0.5]), buffer="F32")
        worker.set_state("samples", np.int64(0))
        worker.set_state("micro_batches", np.int64(0), own=True)
        worker.join([1 + i % 4 for i in range(36)], validation={"held_out": [1, 2]})
        counts = {name: worker.get_state(name, np.int64)[0] for name in ("samples", "micro_batches")}
        while batch := worker.next():
            step, samples = batch
            if worker.batch.kind == RECORD:
                on_record(step)
                continue
            loss = 0.0
            for sample in samples:
                for name, values in worker.params.items():
                    misses = values - np.float32((sample + np.arange(len(values))) % 7 / 4)
                    loss += sum(miss * miss for miss in misses.tolist())
                    if worker.batch.kind == scripted.LEASED:
                        worker.gradient[name] += 2 * misses
            if worker.batch.kind == scripted.LEASED:
                counts["samples"] += len(samples)
                counts["micro_batches"] += 1
                worker.set_state("samples", counts["samples"])
                worker.set_state("micro_batches", counts["micro_batches"], own=True)
            worker.report(len(samples), loss)
    daemon.exits(0)
    return {name: int(count) for name, count in counts.items()}


def outcome(job, user_state):
    """All that a finished job has to show, but for its timings."""
    exports = ("model/model.safetensors", "model/ema/model.safetensors")
    return {
        "sha256": {name: hashlib.sha256((job.dir / name).read_bytes()).hexdigest() for name in exports},
        "user_state": user_state,
        "steps": [{key: value for key, value in step.items() if "seconds" not in key} for step in job.steps],
        "scores": [{key: score[key] for key in ("step", "loss")} for score in job.scores],
    }


def make_fixture(destination, scratch):
    def run(job, stop_step):
        def operate(step):
            if step in CHANGES:
                job.dsctl("set", *CHANGES[step]).exits(0)
            if step == stop_step:
                job.dsctl("stop").exits(0)

        try:
            return train(job, operate)
        finally:
            job.close()

    whole, stopped = Job(scratch / "whole", CONFIG), Job(scratch / "stopped", CONFIG)
    (destination / "undisturbed.json").write_text(json.dumps(outcome(whole, run(whole, None))) + "\n")
    run(stopped, STOP_STEP)
    shutil.copytree(stopped.dir, destination / "job", ignore=shutil.ignore_patterns("job.key"))
    (destination / "config.json").write_text(json.dumps(CONFIG, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make_fixture(Path(sys.argv[1]), Path(scratch))
