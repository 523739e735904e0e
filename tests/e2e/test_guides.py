"""The README and the guides, followed to the letter: each of their blocks is run, in order."""

import hashlib
import json
import os
import re
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import slurm
import torch
from hosts import hosts
from rig import PROGRAMS, ROOT, wait_until

pytestmark = pytest.mark.heavy


class Reader:
    """Types a page's blocks into terminals in one folder, with dsparam and Python on the PATH."""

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
    table = reader.run().out
    assert sorted(re.findall(r"^(worker-\d) .*%", table, re.M)) == ["worker-0", "worker-1"]
    assert "SAMPLES/S" in table and "tokens" not in table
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
    assert [step["step"] for step in job.steps] == list(range(1, len(job.steps) + 1)) and len(
        job.steps
    ) > saved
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
        assert "revoked" in guest.exits(1).log and "Traceback" not in guest.log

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


def readme(read, index):
    """A reader who is at that block of the README. The first builds the wheel, so tests/wheel runs it."""
    reader = read("README.md")
    assert len(reader.blocks) == 4
    del reader.blocks[:index]
    return reader


def test_the_readmes_script(read):
    reader = readme(read, 1)
    (reader.job.home / "examples").symlink_to(ROOT / "examples")
    reader.run()
    assert (reader.job.home / "output/model.safetensors").exists()


def programs_but(hidden, folder):
    """A folder with links to all else that is on the PATH."""
    folder.mkdir()
    found = {path.name: path for place in reversed(os.get_exec_path()) for path in Path(place).glob("*")}
    for name in found.keys() - {hidden}:
        (folder / name).symlink_to(found[name])
    return folder


def test_the_demo(read):
    reader = read("README.md")
    reader.job.env["TMPDIR"] = str(reader.job.home)
    check_the_demo(reader.start("dsrun --demo"))


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_readmes_quick_start(read):
    reader = readme(read, 2)
    quick_start, tests = reader.take().splitlines()
    assert tests == "tests/run"  # That is what runs this.
    reader.job.env["PATH"] = str(programs_but("nvcc", reader.job.home / "bin"))
    check_the_demo(reader.start(quick_start, home=ROOT))


def check_the_demo(run):
    assert run.wait(580) == 0, run.log
    home = Path(re.search(r"fortunes, in (\S+)\.$", run.out, re.M)[1])

    steps = [json.loads(line) for line in (home / "disturbed/steps.jsonl").read_text().splitlines()]
    assert "doomed" not in steps[-1]["workers"] and "late" not in steps[0]["workers"]
    ran = sum((Counter(step["workers"]) for step in steps), Counter())
    assert ran["worker-0"] > ran["slow"] > 0 and ran["doomed"] > 0 and ran["late"] > 0
    assert "lost worker doomed" in (home / "disturbed.log").read_text()
    models = [(home / job / "model/model.safetensors").read_bytes() for job in ("alone", "disturbed")]
    assert [hashlib.sha256(model).hexdigest() for model in models] == re.findall(r"\b[0-9a-f]{64}\b", run.out)
    assert models[0] == models[1]

    held_out = [sample for sample in (home / "held-out.txt").read_bytes().split(b"%\n") if len(sample) > 2]
    loss = nats_per_byte(home / "disturbed/model", [sample.removesuffix(b"\n") for sample in held_out])
    assert len(held_out) > 700 and loss < 2.0
    assert abs(loss - float(re.search(r"([\d.]+) nats per byte", run.out)[1])) < 0.02

    known = set(re.findall(rb"[a-z]+", (home / "train.txt").read_bytes().lower()))
    words = re.findall(rb"[a-z]{2,}", run.out.split("writes:")[1].split("For a script")[0].lower().encode())
    assert sum(word in known for word in words) > 0.7 * len(words)
    shutil.rmtree(home)


@torch.no_grad()
def nats_per_byte(folder, samples):
    """By transformers' own GPT-2."""
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder)
    size = model.config.n_positions
    pieces = [list(text[at : at + size]) for text in samples for at in range(0, len(text) - 1, size - 1)]
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, pieces)), True, -100)
    return model(labels.clamp(min=0), labels=labels).loss.item()


def test_the_readmes_three_commands_from_a_csv_file_to_generated_text(read):
    reader = readme(read, 3)
    animals, towns = ("hen", "fox", "owl", "cat"), ("Rome", "Oslo", "Lima")
    rows = [f'{i},"The {animals[i % 4]} of {towns[i % 3]}, over."\r\n' for i in range(24)]
    (reader.job.home / "my.csv").write_text("id,text\r\n" + "".join(rows), encoding="utf-8-sig")
    assert len(reader.blocks[0][1].splitlines()) == 3
    run = reader.start()
    assert run.wait(280) == 0, run.log
    assert reader.job.steps[-1]["loss"] < reader.job.steps[0]["loss"] / 4
    assert re.search(r"'generated_text': 'The .* of .*, over\.'", run.out), run.out
