"""Usage: dsrun -- python3 gpu_check_kills.py PARAMETERS KILLS

Starts one worker after another on a GPU, and has each die in a step's boundary, while the daemons read its
gradient or write its parameters. Each death adds a line to the file `kills`, and the job stops after KILLS.

The gradients are whole numbers, so the right parameters are known to the bit. Every worker checks all of its
own after every step, and fails if one differs. It needs nothing but torch and NumPy.
"""

import fcntl
import os
import random
import signal
import sys
import time
from pathlib import Path

import dsparam.engine
import torch
import torch._dynamo  # An optimizer would otherwise import it in each worker.

BATCH, SAMPLES, PERIOD = 16, 4_000_000, 250
KILLS = Path("kills")


def slope_of(sample):
    """It is never zero, and those of a period add up to zero."""
    return 2 * (sample % PERIOD) - (PERIOD - 1)


def check(weights, pattern, steps):
    total = sum(map(slope_of, range(steps * BATCH % PERIOD)))
    if wrong := int((weights != pattern * (-total / BATCH)).sum()):
        sys.exit(f"gpu-check: {wrong} parameters are wrong after step {steps}")


def count_kills():
    return len(KILLS.read_text().splitlines())


class Timer:
    """Kills the worker at a random moment between its last report of a step and that step's end. The kernel
    does that, since SIGALRM has no handler, so it comes on time and nothing is cleaned up."""

    def __init__(self):
        self._turn = KILLS.open()
        self._step_s = self._boundary_s = self._reported = None
        self._ended = time.monotonic()

    def _has_turn(self):
        """One worker at a time has it, until it dies."""
        try:
            fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def before_last_report(self):
        """It lets the others finish, so that the boundary begins with its report. The first is only timed."""
        if self._step_s is None or not self._has_turn():
            return
        time.sleep(min(self._step_s, 0.2))
        self._reported = time.monotonic()
        if self._boundary_s:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, self._boundary_s))

    def cancel(self):
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._reported = None

    def after_step(self):
        now, reported = time.monotonic(), self._reported
        self.cancel()
        if reported:
            self._boundary_s = now - reported
        else:
            self._step_s = now - self._ended
        self._ended = now


def work(parameters, kills):
    pattern = torch.arange(parameters, device="cuda").remainder(7).float() + 1
    model = torch.nn.ParameterList([torch.zeros_like(pattern)])
    optimizer = torch.optim.SGD(model.parameters(), 1)
    engine = dsparam.initialize(model, optimizer, batch_size=BATCH, micro_batch=1)
    timer = Timer()
    for step in engine.steps(range(SAMPLES)):
        for sample in step:
            timer.cancel()
            engine.backward(model[0].dot(pattern) * slope_of(int(sample)))
            is_last = all(lease.step > step.number + 1 for lease in engine._worker.upcoming())
            if is_last and count_kills() < kills:
                timer.before_last_report()
        timer.after_step()
        if not step.skipped:
            check(model[0], pattern, step.number + 1)
        if count_kills() >= kills:
            break
    engine.finish()
    if engine.finished:
        check(model[0], pattern, engine.global_steps)
        print(f"gpu-check: exact after {engine.global_steps} steps", file=sys.stderr)


def main(parameters, kills):
    """This process never uses the GPU, so its children can, and they need not import anything."""
    KILLS.touch()
    while worker := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
        if status != -signal.SIGALRM:
            sys.exit(status != 0)
        with KILLS.open("a") as file:
            print(worker, file=file)
    work(parameters, kills)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
