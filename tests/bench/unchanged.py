"""One unchanged Trainer script under dsrun and under torchrun, each worker on a core of its own."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from harness import HERE, Row, in_turn, scratch_job
from rig import fortunes, wait_until

WARM_UP, STEPS, SAMPLES, LONGEST = 4, 20, 64, 128
SCRIPT = HERE / "trainer_script.py"


def find_workers(job, launcher):
    """Returns their ids, the main one's first."""
    children = [
        int(pid)
        for path in Path(f"/proc/{launcher.pid}/task").glob("*/children")
        for pid in path.read_text().split()
    ]
    main = int((job.home / "times").read_text().split()[1])
    (other,) = (
        pid for pid in children if pid != main and str(SCRIPT) in Path(f"/proc/{pid}/cmdline").read_text()
    )
    return main, other


def pin(pid, core):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), {core})


def slow_down(pid, launcher):
    """Lets it run for a third of the time, until the launcher has ended."""
    with contextlib.suppress(ProcessLookupError):
        handle, due = os.pidfd_open(pid), time.monotonic()
        while launcher.poll() is None:
            for number, seconds in ((signal.SIGSTOP, 0.02), (signal.SIGCONT, 0.01)):
                signal.pidfd_send_signal(handle, number)
                due += seconds
                time.sleep(max(due - time.monotonic(), 0))


def read_times(job):
    path = job.home / "times"
    return [float(line.split()[0]) for line in path.read_text().splitlines()] if path.exists() else []


def run(launcher, trouble=None):
    """Returns the samples a second and each step's loss, or None if the run has failed."""
    with scratch_job({}) as job:
        (job.home / "records.json").write_text(json.dumps([list(record[:LONGEST]) for record in fortunes()]))
        words, env = [SCRIPT, job.home, WARM_UP + STEPS], {"DSPARAM_PYTHON": sys.executable}
        if launcher == "dsrun":
            process = job.start("dsrun", "--job-dir", job.dir, "--workers=2", "--device=cpu", *words, env=env)
        else:
            options = ["--nproc-per-node=2", "--master-addr=127.0.0.1"]
            process = job.start(
                Path(sys.executable).with_name("torchrun"), *options, *words, env={"GLOO_SOCKET_IFNAME": "lo"}
            )
        wait_until(lambda: read_times(job), "the first step")
        workers, cores = find_workers(job, process), sorted(os.sched_getaffinity(0))
        for pid, core in zip(workers, cores, strict=False):
            pin(pid, core)
        if trouble in ("slow", "slow main"):
            slow_down(workers[trouble == "slow"], process)
        if trouble == "killed":
            wait_until(lambda: len(read_times(job)) >= WARM_UP + 2, "a few steps")
            job.kill(workers[1])
        # A rank of torchrun's now and then aborts as it exits, with all its work done.
        has_failed = process.wait(1200) != 0
        if has_failed and (launcher == "dsrun" or len(read_times(job)) < WARM_UP + STEPS):
            assert trouble == "killed", process.log
            return None
        times, history = (
            read_times(job),
            json.loads((job.home / "out/trainer_state.json").read_text())["log_history"],
        )
        return SAMPLES * STEPS / (times[-1] - times[-1 - STEPS]), [
            one["loss"] for one in history if "loss" in one
        ]


def against_torchrun(quick):
    losses = []

    def speed(*args):
        rate, curve = run(*args)
        losses.append(curve)
        assert np.allclose(curve, losses[0], rtol=1e-3, atol=0)
        return rate

    cases = [(launcher, trouble) for trouble in (None, "slow") for launcher in ("torchrun", "dsrun")]
    speeds = in_turn(
        {
            case: lambda case=case: speed(*case)
            for case in [*cases, ("dsrun", "slow main"), ("dsrun", "killed")]
        },
        quick,
    )
    assert run("torchrun", "killed") is None
    for work, trouble, theirs, aim in (
        ("2 equal workers", None, None, 1),
        ("one of 2 workers 3x slower", "slow", "slow", 1.8),
        ("the main one of 2 workers 3x slower", "slow main", "slow", None),
    ):
        work = f"An unchanged Trainer script, {work}"
        yield Row(
            work, speeds["dsrun", trouble], "torchrun", speeds["torchrun", theirs], "samples/s", at_least=aim
        )
    work = "The same, one of 2 killed and restarted, where torchrun dies"
    yield Row(work, speeds["dsrun", "killed"], "the calm run", speeds["dsrun", None], "samples/s")
