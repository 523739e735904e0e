"""Other versions of UCX, and a job that is killed again and again under one."""

import functools
import itertools
import random
import re
import subprocess
from pathlib import Path

import paper
from rig import ROOT, lacking, wait_until

MESSAGES = {"DSPARAM_DATA_PATH": "messages"}
PARAMETERS = 2_000_003  # More chunks than may be on the way at once.


@functools.cache
def ucx(version):
    """The environment of a process that is to load it."""
    done = subprocess.run([ROOT / "tests/conda-ucx", version], capture_output=True, text=True)
    if done.returncode:
        lacking(f"UCX {version}: {done.stderr}")
    return {"LD_LIBRARY_PATH": done.stdout.strip()}


def has_loaded(pid, version):
    """Whether all the parts of UCX in that process are of that version."""
    paths = set(re.findall(r"/\S*/libuc[pmst]\.so\S*", Path(f"/proc/{pid}/maps").read_text()))
    return len(paths) == 4 and {str(Path(path).parent) for path in paths} == set(ucx(version).values())


def kill_config():
    return paper.config(PARAMETERS, dsparam={"max_steps": paper.FOREVER, "checkpoint_every": 4})


def survives_kills(job, head, worker, versions, worker_kills=40, head_kills=10):
    """`head` and `worker` each start a process, which must load its one of `versions` and use messages.
    `worker` is given a new name each time, so that the head does not make it back off. A process that dies
    before its turn fails the test."""
    dice, names = random.Random(0), (f"w{i}" for i in itertools.count())
    processes = [head(), worker(next(names)), worker(next(names))]

    def when(condition):
        def holds():
            assert [p.poll() for p in processes] == [None] * 3, "a survivor has died"
            try:
                status = job.status()
            except (OSError, ValueError):  # The head is dying, which the next round reports.
                return None
            return status if condition(status) else None

        return wait_until(holds, "a status")

    def settle():
        pids = {p.pid for p in processes[1:]}
        step = when(lambda status: {w["pid"] for w in status["workers"]} == pids)["step"]
        status = when(lambda status: status["step"] > step + 1)
        assert {w["data_path"] for w in status["workers"]} == {"messages"}
        assert has_loaded(processes[0].pid, versions[0])
        assert all(has_loaded(pid, versions[1]) for pid in pids)

    victims = [0] * head_kills + [dice.randint(1, 2) for _ in range(worker_kills)]
    dice.shuffle(victims)
    for victim in victims:
        settle()
        if dice.random() < 0.5:  # With all reported, they are pushing. Otherwise they are pulling.
            when(lambda status: status["progress"] == status["quota"])
        processes[victim].kill()
        processes[victim].wait()
        processes[victim] = worker(next(names)) if victim else head()
    settle()
    job.dsctl("stop").exits(0)
    for process in processes:
        process.exits(0)
    paper.check(job)
