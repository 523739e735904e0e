"""The README and the guides, followed to the letter: each of their blocks is run, in order."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
import slurm
import torch
from hosts import hosts
from rig import PROGRAMS, ROOT, wait_until

pytestmark = pytest.mark.heavy


class Reader:
    """Types a page's blocks into terminals that are all in one folder, with dsparam and Python on the PATH."""

    def __init__(self, job, page):
        self.job = job
        self.blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
        job.env = job.env | {
            "PATH": f"{PROGRAMS}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "USER": "root",
        }

    def take(self, language="sh"):
        found, text = self.blocks.pop(0)
        assert found == language, text
        return text

    def start(self, text=None, on=None, home=None):
        """The next block, or `text`, in a terminal of its own."""
        options = {"under": on.enter if on else (), "cwd": home or self.job.home, "start_new_session": True}
        return self.job.start("/bin/bash", "-ec", text or self.take(), **options)

    def run(self, text=None, **place):
        return self.start(text, **place).exits(0)

    def trains_with(self, count):
        """Waits until so many workers are in the job, and each has done work."""

        def at_work(status):
            return [worker["micro_steps_total"] > 0 for worker in status["workers"]] == [True] * count

        wait_until((self.job.dir / "endpoint").exists, "the head")
        self.job.status_when(at_work)
        self.job.goes_on()


@pytest.fixture
def read(make_job):
    readers = []

    def open_page(page):
        readers.append(Reader(make_job({}), page))
        return readers[-1]

    yield open_page
    for process in (process for reader in readers for process in reader.job.processes):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def test_your_script_on_unlike_gpus(read):
    reader = read("docs/guides/script.md")
    job = reader.job
    reader.run()
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", reader.run().out)]
    assert losses[-1] < losses[0] and (job.home / "output/model.safetensors").exists()

    first = reader.start()
    reader.trains_with(2)
    assert re.findall(r"^(worker-\d) .*%", reader.run().out, re.M) in (["worker-0", "worker-1"], ["worker-1", "worker-0"])
    reader.run()
    reader.trains_with(1)
    added = reader.start()
    reader.trains_with(2)
    os.killpg(first.pid, signal.SIGINT)
    first.exits(75)
    saved = job.checkpoints[-1]

    resumed = reader.start()
    reader.trains_with(2)  # The worker that was added has waited for the job.
    reader.run()
    resumed.exits(0)
    added.exits(0)
    assert [step["step"] for step in job.steps] == list(range(1, len(job.steps) + 1)) and len(job.steps) > saved
    assert {step["samples"] for step in job.steps if not step["ends_epoch"]} == {32}
    assert reader.blocks == []


def test_a_second_machine(read, tmp_path):
    reader = read("docs/guides/second-machine.md")
    job, elsewhere = reader.job, tmp_path / "second"
    elsewhere.mkdir()
    for home in (job.home, elsewhere):
        (home / "train.py").write_bytes((ROOT / "examples/python/train.py").read_bytes())
    with hosts(2) as (first, second), second.firewalled():
        head = reader.start(on=first)
        wait_until((job.dir / "endpoint").exists, "the head")
        reader.run(reader.take().replace("first.example", first.address), on=first)
        (job.home / "invitation.txt").rename(elsewhere / "invitation.txt")
        guest = reader.start(on=second, home=elsewhere)
        reader.trains_with(2)
        assert re.search("SHARE.*TRANSFER.*^second/worker-0 ", reader.run(on=first).out, re.M | re.S)
        reader.run(on=first)
        head.exits(0)
        assert "revoked" in guest.exits(1).log

        reader.run(on=first)
        rounds = [json.loads(line) for line in (job.home / "slow/steps.jsonl").read_text().splitlines()]
        assert [line["step"] for line in rounds] == [20, 40, 60]
    assert reader.blocks == []


def test_slurm(read, tmp_path):
    reader = read("docs/guides/slurm.md")
    job = reader.job
    with slurm.cluster(tmp_path) as cluster:
        job.env["SLURM_CONF"], login = cluster.env["SLURM_CONF"], cluster.machines[0]

        def queue():
            return cluster.run("squeue", "--noheader", "--format=%j").split()

        reader.run()
        reader.run(on=login)
        reader.trains_with(2)
        assert "node1-worker-0" in reader.run(on=login).out
        reader.run(on=login)
        reader.trains_with(3)
        reader.run(on=login)
        slurm.poll(lambda: queue() == ["dsparam"], "the second job's end")
        reader.trains_with(2)
        reader.run(on=login)
        slurm.poll(lambda: queue() == [], "the job's end")
        assert "JobState=COMPLETED" in cluster.run("scontrol", "show", "job", "1")
    assert (job.home / "output/model.safetensors").exists() and reader.blocks == []


def test_your_own_loop(read):
    reader = read("docs/guides/own-loop.md")
    job = reader.job
    (job.home / "loop.py").write_text(reader.take("python"))
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", reader.run().out)]
    assert len(losses) == 8 and losses[-1] < losses[0] / 3
    saved = torch.load(job.home / "model.pt")
    assert all((saved[name].cpu().numpy() == value).all() for name, value in job.weights.items())
    assert [language for language, _ in reader.blocks] == ["diff"]  # test_port.py applies and runs it.
