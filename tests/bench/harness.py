"""What the cases share: throwaway jobs, taking turns, and the rows of the table."""

import contextlib
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rig import Job

HERE = Path(__file__).resolve().parent
ROUNDS = 3


@contextlib.contextmanager
def scratch_job(config):
    """Its files are in memory, so that writing back a checkpoint cannot disturb the next run."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
        job = Job(Path(home) / "run", config)
        try:
            yield job
        except BaseException:
            for process in job.processes[:8]:
                print(f"--- {process.stem.name}\n{process.log[-2000:]}", file=sys.stderr)
            raise
        finally:
            for process in job.processes:
                process.kill()
                process.wait()


def run_ranks(job, script, settings, count, hosts=None, env=None):
    """Starts `script` as torchrun would. Returns the processes, of which each host has as many."""
    local_size = count // len(hosts) if hosts else count
    common = {
        "WORLD_SIZE": str(count),
        "LOCAL_SIZE": str(local_size),  # On one host, DeepSpeed reduces through shared memory.
        "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": "job" if hosts else "lo",
        "DSPARAM_JOB_DIR": str(job.dir),
    }
    return [
        job.start(
            sys.executable,
            HERE / script,
            json.dumps(settings),
            under=hosts[rank // local_size].enter if hosts else (),
            env=common
            | {"RANK": str(rank), "LOCAL_RANK": str(rank % local_size)}
            | (env(rank) if env else {}),
        )
        for rank in range(count)
    ]


def answer(process):
    """The JSON on its last line."""
    process.wait(1200)
    return json.loads(process.exits(0).out.splitlines()[-1])


def in_turn(contenders, quick):
    """Runs each function once a round, so that a machine that drifts is fair to all. Returns the median of
    each one's figures."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(1 if quick else ROUNDS)]
    return {name: np.median([one[name] for one in rounds], axis=0) for name in contenders}


@dataclass
class Row:
    work: str
    ours: float
    peer: str
    theirs: float
    unit: str
    at_least: float | None = None  # A speed-up: of a rate, ours over theirs; of a cost, theirs over ours.
    at_most: float | None = None  # Ours over theirs.

    def __str__(self):
        is_cost = self.unit in ("ms", "s", "MB") and not self.at_most
        ratio = self.theirs / self.ours if is_cost else self.ours / self.theirs
        digits = 3 if self.unit == "nats" else 1
        if self.at_most:
            aim = f"at most {self.at_most:g}" + ("" if ratio <= self.at_most else ", **missed**")
        elif self.at_least:
            aim = f"{self.at_least:g}" + ("" if ratio >= self.at_least else ", **missed**")
        else:
            aim = ""
        ours, theirs = (
            f"{value:,.{0 if value >= 20 else digits}f} {self.unit}" for value in (self.ours, self.theirs)
        )
        return f"| {self.work} | {ours} | {self.peer} | {theirs} | {ratio:.{max(digits, 2)}f} | {aim} |"
