"""Two healthy workers, with and without a bad one beside them."""

import contextlib
import time

import faulty
from harness import Row, in_turn, scratch_job
from hosts import hosts

PADDING = "--padding=4000000"
MICROSECONDS = 4000  # For each sample, so that a step takes the healthy workers 200 ms.
TIMEOUT_S = 5


def add_none(stack, job, host):
    return lambda status: True


def add_firewalled(stack, job, host):
    stack.enter_context(host.firewalled())
    faulty.worker(job, "bad", PADDING, microseconds=MICROSECONDS, under=host.apart)
    return lambda status: "bad" in status["faults"]


def add_crash_looping(stack, job, host):
    """It dies at the end of its first micro-batch, which is when that costs most."""
    args = (PADDING, f"--microseconds={MICROSECONDS}", "--fault=abort")
    stack.enter_context(faulty.restarted(job, "bad", *args, under=host.enter))
    return lambda status: "bad" in status["faults"]


def add_slow(stack, job, host):
    host.limit("100mbit")
    faulty.worker(job, "bad", PADDING, microseconds=MICROSECONDS, under=host.apart)
    return lambda status: len(status["workers"]) == 3


def speed(add_bad_worker, seconds):
    """In samples a second, from the first deadline after the bad worker has made itself known."""
    with (
        hosts(2) as (home, away),
        scratch_job(faulty.config(worker_timeout_s=TIMEOUT_S)) as job,
        contextlib.ExitStack() as stack,
    ):
        head = job.listening("--listen", f"{home.address}:0", "--workers=2", under=home.enter)
        for name in ("a", "b"):
            faulty.worker(job, name, PADDING, microseconds=MICROSECONDS, under=home.enter)
        job.goes_on()
        added_s = time.monotonic()
        job.status_when(add_bad_worker(stack, job, away))
        time.sleep(max(added_s + TIMEOUT_S - time.monotonic(), 0))
        first = job.status()["step"]
        time.sleep(seconds)
        last = job.status()["step"]
        faulty.stop_and_check(job, head)
        steps = job.steps[first:last]
        return sum(step["samples"] for step in steps) / sum(step["seconds"] for step in steps)


def beside(quick):
    kinds = {
        "none": add_none,
        "firewalled": add_firewalled,
        "crash-looping": add_crash_looping,
        "on a link of 100 Mbit/s": add_slow,
    }
    seconds = 20 if quick else 30
    speeds = in_turn({kind: lambda add=add: speed(add, seconds) for kind, add in kinds.items()}, quick)
    calm = speeds.pop("none")
    for kind, ours in speeds.items():
        yield Row(f"Two workers, beside one that is {kind}", ours, "the two alone", calm, "samples/s", 0.95)
