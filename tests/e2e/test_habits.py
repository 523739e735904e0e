"""The table of habits. With the update on the workers each is right, and otherwise it is right or loud."""

import os
import re
import signal

import dsparam
import pytest
import torch
from habits import BATCH, EPOCHS, HABITS, MICRO, STEPS, Plain, distance, state_of
from rig import wait_until
from safetensors.torch import load_file

pytestmark = pytest.mark.heavy

# The bodies in which the first worker dies, a late one is awaited, the second leaves, and the late one stops.
KILL, JOIN, DRAIN, STOP = 2, 7, 8, 10


class Disturbed:
    """An engine whose worker plays its part in the job's troubles, unknown to the script."""

    def __init__(self, engine, connection, role):
        self.engine, self.connection, self.role, self.bodies = engine, connection, role, []

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def backward(self, loss, **options):
        self.engine.backward(loss, **options)
        if self.role == "victim" and self.bodies[-1] == KILL:
            os.kill(os.getpid(), signal.SIGKILL)

    def has_newcomer(self):
        return any(
            "waiting for the training state" in w["detail"] for w in self.connection.status()["joining"]
        )

    def steps(self, dataset):
        for step in self.engine.steps(dataset):
            self.bodies.append(step.number)
            yield step
            if self.role == "victim" and step.number == KILL:  # It has had no share.
                os.kill(os.getpid(), signal.SIGKILL)
            if self.role == "survivor" and step.number == JOIN:
                wait_until(self.has_newcomer, "the late worker")
            if self.role == "survivor" and step.number == DRAIN:
                self.engine.drain()
            if self.role == "late" and step.number == STOP:
                wait_until(lambda: self.engine.is_main, "the survivor to leave")
                self.engine.stop()


def use(device):
    if device != "cpu":
        torch.set_default_device(device)
        torch.backends.cudnn.allow_tf32 = False


def work(job_dir, name, device, update, role):
    use(device)
    script, engines = HABITS[name], []

    def start(*args):
        connection = dsparam.Connection(job_dir, name=role)
        options = {key: value for key, value in script.options.items() if key != "config"}
        options |= {"update": update, "batch_size": BATCH, "epochs": EPOCHS, "micro_batch": MICRO}
        engines.append(
            Disturbed(dsparam.initialize(*args, connection=connection, **options), connection, role)
        )
        (job_dir.parent / f"{role}.started").touch()
        return engines[0]

    result = state_of(script(start))
    engines[0].finish()
    torch.save((result, engines[0].bodies), job_dir.parent / f"{role}.pt")


def refer(home, name, device):
    use(device)
    engines = []
    result = state_of(HABITS[name](lambda *args: engines.append(Plain(*args)) or engines[0]))
    torch.save((result, engines[0].first), home / "plain.pt")


def result_of(job, role):
    return torch.load(job.home / f"{role}.pt", map_location="cpu")


def train_with_troubles(job, name, device):
    """Returns the workers that end the job."""
    head = job.listening("--workers=2", f"--device={device}")
    victim = job.fork(work, job.dir, name, device, "workers", "victim")  # It is the main worker.
    wait_until(lambda: (job.home / "victim.started").exists() or victim.poll(), "the victim")
    survivor = job.fork(work, job.dir, name, device, "workers", "survivor")
    victim.exits(-signal.SIGKILL)
    job.status_when(lambda status: status["step"] > JOIN or survivor.poll())
    late = job.fork(work, job.dir, name, device, "workers", "late")
    for process in (survivor, late, head):
        process.exits(0)
    assert result_of(job, "survivor")[1][: DRAIN + 1] == list(range(DRAIN + 1))
    assert result_of(job, "late")[1] == list(range(JOIN + 1, STOP + 1))

    daemons = job.sharded(2)
    for process in [job.fork(work, job.dir, name, device, "workers", "resumed"), *daemons]:
        process.exits(0)
    assert result_of(job, "resumed")[1] == list(range(STOP + 1, STEPS))
    assert "drifted" not in head.log
    return ["resumed"]


def train_calmly(job, name, device):
    """Returns the workers that end the job, or none if they have said the habit's words."""
    head, words = job.listening("--workers=2", f"--device={device}"), HABITS[name].daemons
    workers = [job.fork(work, job.dir, name, device, "daemons", role) for role in "ab"]
    if words:
        wait_until(
            lambda: (
                any(re.search(words, w.log) for w in workers) or all(w.poll() is not None for w in workers)
            ),
            "a loud worker",
        )
        assert any(re.search(words, worker.log) for worker in workers)
        return []
    for process in (*workers, head):
        process.exits(0)
    assert result_of(job, "a")[1] == result_of(job, "b")[1] == list(range(STEPS))
    return ["a", "b"]


@pytest.mark.sample("cuda-leftover_grad_scaler-workers", "cuda-channels_last-daemons")
@pytest.mark.parametrize("update", ["workers", "daemons"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * name.startswith("compile")) for name in HABITS]
)
def test_a_habit_does_what_it_does_in_one_process(make_job, name, update, device):
    script = HABITS[name]
    ours = {"shuffle": False, "compare_every": 1} | script.options.get("config", {})
    job = make_job({"gradient_clipping": 0, "dsparam": ours})
    roles = (train_with_troubles if update == "workers" else train_calmly)(job, name, device)
    if not roles:
        return
    job.fork(refer, job.home, name, device).exits(0)
    want, first = result_of(job, "plain")
    export = load_file(job.dir / "model/model.safetensors")
    assert [step["step"] for step in job.steps] == list(range(1, STEPS + 1))
    assert export.keys() == first.keys()
    for got in [export, *(result_of(job, role)[0] for role in roles)]:
        assert distance(got, want, first) < script.tolerance
