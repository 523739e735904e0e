"""A script for the tests of engine.steps(), and what plain PyTorch makes of it."""

import json
import os

import dsparam
import torch
from habits import data, distance, mlp, mse
from rig import wait_until
from safetensors.torch import load_file
from torch.utils.data import default_collate

BATCH = 8


def config(steps, **ours):
    return {
        "train_batch_size": BATCH,
        "gradient_clipping": 0,
        "dsparam": {"max_steps": steps, "log_samples": True, **ours},
    }


def make_model(ballast=0):
    """The ballast has a gradient, and gives the training state several pieces."""
    model = mlp()
    if ballast:
        model.ballast = torch.nn.Parameter(torch.randn(ballast))
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def loss_of(model, batch):
    return mse(model, batch) + (model.ballast.square().sum() / 1000 if hasattr(model, "ballast") else 0)


def nothing(*_):
    pass


def work(job_dir, name, after=nothing, before=nothing, inside=nothing, ballast=0, source=None, **options):
    """The three functions get the engine and the step. It prints a line for each body that it runs."""
    model, optimizer = make_model(ballast)
    options = {"update": "workers", "micro_batch": 2} | options
    engine = dsparam.initialize(model, optimizer, job_dir=job_dir, name=name, **options)
    for step in engine.steps(source(engine) if source else data()):
        if before(engine, step) == "break":
            break
        for batch in step:
            engine.backward(loss_of(model, batch), metrics={"rows": len(batch[0])})
            inside(engine, step)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps([step.number, step.skipped, step.metrics]), flush=True)
        if after(engine, step) == "break":
            break
    engine.finish()
    torch.save(model.state_dict(), job_dir.parent / f"{name}.pt")


def _work_with(job_dir, name, environment, options):
    os.environ.update(environment)
    work(job_dir, name, **options)


def start(job, name, env=None, **options):
    return job.fork(_work_with, job.dir, name, env or {}, options)


def bodies(worker):
    """The numbers of the steps whose updates it has made."""
    return [number for number, skipped, _ in map(json.loads, worker.out.splitlines()) if not skipped]


class Gate:
    """Keeps a worker at a step until the test opens it."""

    def __init__(self, job, number, name=""):
        self.home, self.number, self.name = job.home, number, f"{number}{name}"

    def __call__(self, _engine, step):
        if step.number == self.number:
            (self.home / f"reached-{self.name}").touch()
            wait_until((self.home / f"open-{self.name}").exists, "the gate")

    def wait(self):
        wait_until((self.home / f"reached-{self.name}").exists, "a worker at the gate")

    def open(self):
        (self.home / f"open-{self.name}").touch()


def check(job, steps, *names, ballast=0, sample_ids=None, tolerance=1e-4):
    """The export, and the models of those workers, are plain PyTorch's on the samples of each step."""
    assert [step["step"] for step in job.steps] == list(range(1, steps + 1))
    model, optimizer = make_model(ballast)
    first, dataset = {name: t.clone() for name, t in model.state_dict().items()}, data()
    for ids in sample_ids or job.sample_ids:
        loss_of(model, default_collate([dataset[i] for i in ids])).backward()
        optimizer.step()
        optimizer.zero_grad()
    results = [torch.load(job.home / f"{name}.pt") for name in names]
    for got in [load_file(job.dir / "model/model.safetensors"), *results]:
        assert got.keys() == first.keys() and distance(got, model.state_dict(), first) < tolerance


def in_order(steps):
    """The samples of each step of a job that does not shuffle."""
    return [range(at % 48, at % 48 + BATCH) for at in range(0, steps * BATCH, BATCH)]
