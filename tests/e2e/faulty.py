"""Jobs of faulty_worker.c, and the model that one healthy process would make of them."""

import contextlib
import threading

import numpy as np
from paper import FOREVER
from rig import BUILD, Process

PROGRAM = BUILD / "tests/e2e/faulty_worker"
POINTS, BATCH = 1000, 100
LR = 0.003  # So low that the fit is still under way, and one wrong step shows.


def config(steps=FOREVER, **dsparam):
    return {
        "train_batch_size": BATCH,
        "optimizer": {"type": "SGD", "params": {"lr": LR}},
        "gradient_clipping": 0,
        "dsparam": {"max_steps": steps, "log_samples": True, "shuffle": False} | dsparam,
    }


def worker(job, name, *args, microseconds=50, **options):
    return job.start(
        PROGRAM, "--job-dir", job.dir, "--name", name, f"--microseconds={microseconds}", *args, **options
    )


@contextlib.contextmanager
def restarted(job, name, *args, under=()):
    """A worker that is started again as soon as it dies."""
    argv = [*under, PROGRAM, "--job-dir", job.dir, "--name", name, "--microseconds=50", *args]
    lock, ended, lives = threading.Lock(), threading.Event(), [Process(argv, job.home / name)]

    def keep_starting():
        while lives[-1].wait() != 0:
            with lock:
                if ended.is_set():
                    return
                lives.append(Process(argv, job.home / name))

    thread = threading.Thread(target=keep_starting)
    thread.start()
    try:
        yield lives
    finally:
        with lock:
            ended.set()
            lives[-1].kill()
        thread.join()


def advances(job, steps):
    start = job.status()["step"]
    return job.status_when(lambda status: status["step"] >= start + steps)


def check(job):
    """Every step was applied, to the samples of a calm run, and gave what one process would."""
    assert (
        [step["step"] for step in job.steps if not step["skipped"]]
        == list(range(1, len(job.steps) + 1))
        != []
    )
    line = np.zeros(2)
    for number, step in enumerate(job.steps):
        ids = np.arange(BATCH) + number * BATCH % POINTS
        assert step["sample_ids"] == ids.tolist() and step["weight"] == BATCH
        inputs = np.stack([2 * ids / POINTS - 1, np.ones(BATCH)])
        misses = (line - [3, -2]) @ inputs
        np.testing.assert_allclose(step["loss"], np.mean(misses**2), rtol=1e-3, atol=1e-6)
        line -= LR * 2 * inputs @ misses / BATCH
    np.testing.assert_allclose([job.weights["slope"], job.weights["offset"]], line, atol=1e-4)


def stop_and_check(job, head):
    job.dsctl("stop").exits(0)
    head.exits(0)
    check(job)
