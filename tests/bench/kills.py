"""Useful work while a random process is killed every ten seconds: dsrun with replicas, torchrun with restarts
and checkpoints, and torchft. Each is compared with its own calm run."""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import paper
from harness import HERE, Row, in_turn, scratch_job
from rig import wait_until

WORKERS, KILLS, PERIOD_S, WARM_UP = 4, 6, 10, 6
OPTIMIZER = {"lr": 1e-3, "weight_decay": 0.01}
SETTINGS = {
    "optimizer": OPTIMIZER,
    "workers": WORKERS,
    "batch": 2048,
    "micro_batch": 32,
    "ms_per_sample": 0.75,
}
CONFIG = {
    "train_batch_size": SETTINGS["batch"],
    "gradient_clipping": 0,
    "optimizer": {"type": "AdamW", "params": OPTIMIZER},
    "dsparam": {"epochs": paper.FOREVER, "shuffle": False},
}
TOOLS = Path(sys.executable).parent
LIGHTHOUSE = "127.0.0.1:29510"


def script(job, trainer, **more):
    return [HERE / "kills_rank.py", json.dumps(SETTINGS | {"trainer": trainer, "home": str(job.home)} | more)]


def measure(progress, kill, process_count, dice):
    """`progress()` lists the time and the samples so far of each step. Returns the speeds while it is calm,
    and while each process in turn is killed. The machine's speed drifts by about as much as the kills cost,
    so it is calm for as long as they last, half before them and half after."""
    wait_until(lambda: time.sleep(0.1) or len(progress()) > WARM_UP, "the first steps")

    def speed_during(victims):
        (began_s, before), ended_s = progress()[-1], time.monotonic()
        for victim in victims:
            time.sleep(dice.random() * 0.4)  # So that it may fall anywhere in a step.
            if victim is not None:
                kill(victim)
            time.sleep((ended_s := ended_s + PERIOD_S) - time.monotonic())
        last_s, after = wait_until(lambda: progress()[-1][0] > ended_s and progress()[-1], "another step")
        return (after - before) / (last_s - began_s)

    victims = [victim % process_count for victim in range(KILLS)]
    calm = [None] * (KILLS // 2)
    before, hit, after = map(speed_during, (calm, dice.sample(victims, KILLS), calm))
    return (before + after) / 2, hit


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def noted_progress(job):
    return sorted(
        {line["samples"]: (line["time"], line["samples"]) for line in lines(job.home / "progress")}.values()
    )


def ours(dice, losses):
    with scratch_job(CONFIG) as job:
        options = (f"--workers={WORKERS}", "--replicas=2", "--", sys.executable)
        dsrun, path = job.dsrun(*options, *script(job, "dsparam")), job.dir / "steps.jsonl"
        wall_s = time.time() - time.monotonic()

        def progress():
            written_s, count = path.stat().st_mtime - wall_s if path.exists() else 0, len(lines(path))
            return [(written_s, count * SETTINGS["batch"])] * count

        def kill(victim):
            status = job.status()
            named = {worker["name"]: worker["pid"] for worker in status["workers"]}
            pids = [named[f"worker-{i}"] for i in range(WORKERS)] + [one["pid"] for one in status["daemons"]]
            job.kill(pids[victim])

        speeds = measure(progress, kill, WORKERS + 2, dice)
        job.dsctl("stop").exits(0)
        assert "resuming after" not in dsrun.exits(0).log
        losses["dsparam"] = [step["loss"] for step in job.steps]
        return speeds


def torchrun(dice, losses):
    """Its agent is spared, since the job would end with it."""
    with scratch_job({}) as job:
        options = (f"--nproc-per-node={WORKERS}", "--max-restarts=100", "--master-addr=127.0.0.1")
        agent = job.start(
            TOOLS / "torchrun", *options, *script(job, "torchrun"), env={"GLOO_SOCKET_IFNAME": "lo"}
        )

        def ranks():
            tasks = Path(f"/proc/{agent.pid}/task").glob("*/children")
            pids = sorted(int(pid) for task in tasks for pid in task.read_text().split())
            return len(pids) == WORKERS and pids

        try:
            speeds = measure(
                lambda: noted_progress(job), lambda i: job.kill(wait_until(ranks, "ranks")[i]), WORKERS, dice
            )
        finally:
            agent.terminate()
            agent.wait()
        losses["torchrun"] = {line["samples"]: line["loss"] for line in lines(job.home / "progress")}
        return speeds


def torchft(dice):
    """Whatever is killed is started again at once."""
    with scratch_job({}) as job:

        def start(index):
            if index == WORKERS:
                options = ("--min_replicas=1", "--join_timeout_ms=1000", "--quorum_tick_ms=10")
                return job.start(
                    TOOLS / "torchft_lighthouse",
                    f"--bind={LIGHTHOUSE}",
                    "--heartbeat_timeout_ms=500",
                    *options,
                )
            words = script(job, "torchft", rank=index, lighthouse=f"http://{LIGHTHOUSE}")
            return job.start(sys.executable, *words, env={"GLOO_SOCKET_IFNAME": "lo"})

        def kill(victim):
            processes[victim].kill()
            processes[victim].wait()
            for index, process in enumerate(processes):
                processes[index] = process if process.poll() is None else start(index)

        processes = [start(index) for index in range(WORKERS + 1)]
        wait_until(lambda: len(noted_progress(job)) > 2 * WARM_UP, "every replica to have joined")
        return measure(lambda: noted_progress(job), kill, WORKERS + 1, dice)


def against_restarts(quick):
    dice, losses = random.Random(0), {}
    speeds = in_turn(
        {
            "dsparam": lambda: ours(dice, losses),
            "torchrun": lambda: torchrun(dice, losses),
            "torchft": lambda: torchft(dice),
        },
        quick,
    )
    theirs = {samples // SETTINGS["batch"] - 1: loss for samples, loss in losses["torchrun"].items()}
    np.testing.assert_allclose([losses["dsparam"][step] for step in theirs], list(theirs.values()), rtol=1e-3)
    work, (calm, hit) = "Four PyTorch workers, a random process killed every 10 s", speeds["dsparam"]
    yield Row(work, hit, "the calm run", calm, "samples/s", 0.95)
    for peer, name in (("torchrun", "torchrun, with restarts and checkpoints"), ("torchft", "torchft")):
        calm, theirs = speeds[peer]
        yield Row(work, hit, f"{name} ({theirs / calm:.0%} of its calm run)", theirs, "samples/s", 1)
