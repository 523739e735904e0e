"""engine.steps() with streams, in both places of the update, and the mistakes that it refuses."""

import copy
import json
import os
import random
import re
import signal
import time

import dsparam
import numpy as np
import pytest
import torch
from fit import Gate, bodies, check, config, make_model, start
from habits import data, mlp, mse
from rig import wait_until

both = pytest.mark.parametrize("update", ["workers", "daemons"])


class Halves:
    """Each of two workers has half of every step, and can say where it is."""

    def __init__(self, engine, steps=6):
        self.half, self.steps, self.position = engine.worker_index, steps, 0

    def __iter__(self):
        while self.position < self.steps:
            self.position += 1
            at = 8 * self.position - 8 + 4 * self.half
            yield data()[at : at + 4]

    def state_dict(self):
        return self.position

    def load_state_dict(self, position):
        self.position = position


def streamed(**ours):
    return {"gradient_clipping": 0, "dsparam": {"boundary": "micro_steps", **ours}}


WHOLE_STEPS = [range(at, at + 8) for at in range(0, 48, 8)]


def evaluate_slowly(engine, step):
    if step.number == 2 and engine.is_main:
        time.sleep(1.5)  # This is the work that is being waited for.


@both
@pytest.mark.parametrize("where", ["before", "after"])
def test_streams_wait_while_the_main_worker_evaluates(make_job, update, where):
    job = make_job(streamed(stream_timeout_s=0.5))
    workers = [start(job, name, update=update, source=Halves, **{where: evaluate_slowly}) for name in "ab"]
    for process in (job.daemon("--workers=2"), *workers):
        process.exits(0)
    for worker in workers:
        assert list(map(json.loads, worker.out.splitlines())) == [[n, False, {"rows": 8}] for n in range(6)]
    check(job, 6, "a", "b", sample_ids=WHOLE_STEPS)


def run_the_model(engine):
    for inputs, targets in Halves(engine):
        yield inputs, targets + 0 * engine.module(inputs).detach()


@both
@pytest.mark.parametrize("source", [run_the_model, Halves])
def test_a_stream_that_runs_the_model_is_told_that_it_is_read_ahead(make_job, update, source):
    job = make_job(streamed())
    job.daemon()
    log = start(job, "a", update=update, source=source).exits(0).log
    assert log.count("the stream runs the model") == (source is run_the_model)


def unequal_streams(engine):
    return Halves(engine, steps=2 if engine.worker_index else 5)


@both
def test_a_worker_whose_stream_has_ended_still_runs_every_body(make_job, update):
    job = make_job(streamed())
    workers = [start(job, name, update=update, source=unequal_streams) for name in "ab"]
    for process in (job.daemon("--workers=2"), *workers):
        process.exits(0)
    assert [len(worker.out.splitlines()) for worker in workers] == [5, 5]
    check(job, 5, "a", "b", sample_ids=[ids[: 8 if ids[0] < 16 else 4] for ids in WHOLE_STEPS[:5]])


@pytest.mark.parametrize("where", ["inside", "after"])
def test_streams_go_on_from_where_they_were_when_the_daemon_is_killed(make_job, where):
    job = make_job(streamed(checkpoint_every=0))
    head, gate = job.listening("--workers=2"), Gate(job, 3)
    workers = [start(job, name, source=Halves, **{where: gate}) for name in "ab"]
    gate.wait()
    wait_until(lambda: all(2 + (where == "after") in bodies(w) for w in workers), "both workers' updates")
    head.kill()
    head.wait()
    head = job.listening()
    gate.open()
    for process in (*workers, head):
        process.exits(0)
    check(job, 6, "a", "b", sample_ids=WHOLE_STEPS)


def die_in_step_2(_engine, step):
    if step.number == 2:
        os.kill(os.getpid(), signal.SIGKILL)


@both
def test_metrics_count_only_the_micro_batches_that_were_committed(make_job, update):
    job = make_job(config(5))
    doomed = start(job, "doomed", update=update, inside=die_in_step_2, before=die_late)
    for process in (job.daemon("--workers=2"), worker := start(job, "a", update=update)):
        process.exits(0)
    doomed.exits(-signal.SIGKILL)
    assert [step["metrics"] for step in job.steps] == [{"rows": 8}] * 5
    assert [json.loads(line)[2] for line in worker.out.splitlines()] == [{"rows": 8}] * 5
    check(job, 5, "a")


def die_late(_engine, step):
    """A worker may have had no share in step 2."""
    if step.number == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def overflow_in_step_1(job_dir):
    model = mlp()
    engine = dsparam.initialize(model, update="workers", job_dir=job_dir)
    for step in engine.steps(data(), num_workers=1):
        for batch in step:
            engine.backward(mse(model, batch) * (torch.inf if step.number == 1 else 1))
        print(step.skipped, [p.grad is None for p in model.parameters()].count(True))
        model.zero_grad()


def test_a_step_that_overflows_is_skipped_and_has_no_gradients(make_job):
    job = make_job(config(3) | {"fp16": {"enabled": True, "initial_scale_power": 4}})
    job.listening()
    assert job.fork(overflow_in_step_1, job.dir).exits(0).out.splitlines() == ["False 0", "True 4", "False 0"]


def print_gradient_norms(job_dir):
    model = mlp()
    engine = dsparam.initialize(model, update="workers", job_dir=job_dir)
    for step in engine.steps(data()):
        for batch in step:
            engine.backward(mse(model, batch))
        print(float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm()))
        model.zero_grad()


@pytest.mark.parametrize(
    "keys", [{}, {"gradient_clipping": 0.5}, {"fp16": {"enabled": True, "loss_scale": 64}}]
)
def test_the_gradient_is_unscaled_and_is_clipped_only_if_the_config_says_so(make_job, keys):
    job = make_job({"train_batch_size": 48} | keys)
    job.listening()
    model = mlp()
    mse(model, data()[:]).backward()
    norm = float(torch.cat([p.grad.flatten() for p in model.parameters()]).norm())
    assert norm > 1
    got = float(job.fork(print_gradient_norms, job.dir).exits(0).out)
    assert got == pytest.approx(keys.get("gradient_clipping", norm), rel=1e-5)


# Mistakes.


def train_wrongly(job_dir, mistake):
    model, outsider = mlp(), torch.ones((), requires_grad=True)
    model[0].requires_grad_(mistake != "unfreezes inside")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    others = {
        "has another optimizer": torch.optim.Adam(model[2].parameters()),
        "trains an outsider": torch.optim.Adam([outsider]),
    }
    if mistake == "has another scheduler":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    engine = dsparam.initialize(model, optimizer, update="workers", job_dir=job_dir, micro_batch=2)
    if mistake == "has a flat loop":
        engine.loader(data())
    for step in [*engine.steps(data())] if mistake == "skips the inner loop" else engine.steps(data()):
        if mistake == "adds a layer":
            model.append(torch.nn.Linear(2, 2))
        if mistake == "adds a penalty first":
            model[0].weight.square().sum().backward()
        if mistake == "reads the last gradient" and step.number > 0:
            model[0].weight.grad.norm()
        for batch in step:
            if mistake == "calls backward before the engine's":
                mse(model, batch).backward()
            model[0].requires_grad_()
            loss = mse(model, batch) * outsider
            loss.backward() if mistake == "calls backward itself" else engine.backward(loss)
            if mistake == "calls backward after the engine's":
                mse(model, batch).backward()
            if mistake == "masks inside" and model[0].weight.grad is not None:
                model[0].weight.grad[::2] = 0
            if mistake == "steps inside":
                optimizer.step()
            if mistake == "clips inside":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            if mistake == "clears between losses":
                model[2].zero_grad()
                engine.backward(mse(model, batch))
            if mistake == "leaves the inner loop":
                break
        if mistake == "steps the engine":
            engine.step()
        if mistake == "sets the rate":
            engine.set_lr(0.1)
        others.get(mistake, optimizer).step()
        if mistake == "has a closure":
            optimizer.step(lambda: engine.backward(mse(model, data()[:])))
        if mistake not in ("never clears", "reads the last gradient"):
            model.zero_grad()
    if mistake == "loops again":
        next(engine.steps(data()))


@pytest.mark.parametrize(
    "mistake, words",
    [
        ("has a flat loop", r"the loop is `for step in engine.steps"),
        ("skips the inner loop", "must run every step's inner loop"),
        ("leaves the inner loop", "after the inner loop has run to its end"),
        ("steps inside", r"SGD.step\(\) comes after the inner loop"),
        ("clips inside", "0.weight.grad is in the step's sum.*clip, mask or log the gradient after"),
        ("masks inside", "0.weight.grad is in the step's sum"),
        (
            "calls backward after the engine's",
            r"grad is in the step's sum.*Give every loss to engine.backward",
        ),
        (
            "calls backward before the engine's",
            r"0.weight has a gradient from a backward\(\) that is not the",
        ),
        ("adds a penalty first", r"0.weight has a gradient from a backward\(\) that is not the engine's"),
        ("reads the last gradient", "0.weight.grad lasts only to the end of its step's body"),
        ("has a closure", "cannot ask for another through a closure"),
        ("clears between losses", r"zero_grad\(\) cannot take 2.weight's gradient back"),
        ("calls backward itself", r"call engine.backward\(loss\)"),
        ("steps the engine", "calls its optimizer's step"),
        ("sets the rate", "set it in optimizer.param_groups"),
        ("never clears", "0.weight.grad was not cleared"),
        ("unfreezes inside", "0.weight has been unfrozen inside the inner loop"),
        ("adds a layer", "3.bias has been added"),
        ("has another optimizer", "Adam steps the model, but a worker that joins"),
        ("has another scheduler", "SGD has a scheduler that"),
        ("trains an outsider", r"Adam has a parameter of shape \[\] that is not the model's"),
        ("loops again", "give epochs="),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(make_job, mistake, words):
    job = make_job(config(3))
    job.listening()
    assert re.search(words, job.fork(train_wrongly, job.dir, mistake).exits(1).log.splitlines()[-1])


def leave_an_epoch(job_dir, update, where):
    model, optimizer = make_model()
    engine = dsparam.initialize(model, optimizer, update=update, job_dir=job_dir)
    for _ in engine.epochs():
        for step in engine.steps(data()):
            if (step.number, where) == (1, "before"):
                break
            for batch in step:
                engine.backward(mse(model, batch))
            model.zero_grad()
            if (step.number, where) == (1, "after"):
                break


@both
@pytest.mark.parametrize("where", ["before", "after"])
def test_an_epoch_cannot_be_cut_short(make_job, update, where):
    job = make_job(config(12))
    job.listening()
    assert "has left epoch 0 early" in job.fork(leave_an_epoch, job.dir, update, where).exits(1).log


def decay_after_each_epoch(job_dir, epochs):
    model, optimizer = make_model()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"update": "workers", "batch_size": 24, "epochs": epochs}
    engine = dsparam.initialize(model, optimizer, scheduler, job_dir=job_dir, **options)
    for epoch in engine.epochs():
        optimizer.param_groups[0]["weight_decay"] = epoch
        for step in engine.steps(data()):
            for batch in step:
                engine.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            print(step.number, optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"])
        scheduler.step()
    engine.finish()


def test_a_job_that_is_extended_first_runs_the_code_between_its_epochs(make_job):
    job = make_job({})
    for epochs in (2, 3):
        head = job.listening("--workers=2")
        workers = [job.fork(decay_after_each_epoch, job.dir, epochs) for _ in range(2)]
        head.exits(0)
    bodies = [worker.exits(0).out.splitlines() for worker in workers]
    assert ["4 0.0025 2", "5 0.0025 2"] in bodies and {*bodies[0], *bodies[1]} == {"4 0.0025 2", "5 0.0025 2"}
    assert any("gives epoch 2 twice, first with no steps" in worker.log for worker in workers)


# Pitfalls.


def step_into(job_dir, update, pitfall):
    model = mlp(seed=os.getpid() if pitfall in ("copies an unseeded model", "is unseeded") else 0)
    model.insert(1, torch.nn.BatchNorm1d(6))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"update": update, "micro_batch": 4, "whole_micro_batches": True}
    engine = dsparam.initialize(model, optimizer, job_dir=job_dir, **options)
    best = None if pitfall == "is unseeded" else copy.deepcopy(model.state_dict())
    if pitfall == "has a hook":
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    scale = torch.ones((), requires_grad=True)
    other = torch.optim.SGD([scale], 1e-3)
    for step in engine.steps(data()):
        for batch in step:
            if pitfall == "has a slow main worker" and engine.is_main:
                time.sleep(0.5)
            if pitfall == "writes inside":
                torch.nn.functional.embedding(torch.tensor([0]), model[0].weight, max_norm=0.1)
            engine.backward(mse(model, batch) * scale)
        if pitfall == "leaves before the update" and step.number == 1:
            break
        if pitfall == "learns a tensor":
            other.step()
        optimizer.step()
        optimizer.zero_grad()
    if pitfall == "restores the best":
        model.load_state_dict(best)
    engine.finish()


@pytest.mark.parametrize(
    "update, pitfall, words",
    [
        ("workers", "is unseeded", None),
        ("daemons", "is unseeded", None),
        ("workers", "copies an unseeded model", "still has a copy of its own 0.weight"),
        ("daemons", "copies an unseeded model", "still has a copy of its own 0.weight"),
        ("workers", "has a hook", "a hook on 0.weight sees the gradient of one micro-batch's summed loss"),
        ("workers", "has a slow main worker", "buffers such as 1.running_mean are out of date"),
        ("workers", "writes inside", "0.weight has been written to in the inner loop"),
        ("workers", "leaves before the update", "has left step 1 without stepping an optimizer"),
        ("workers", "restores the best", "0.weight has been written to since the last step"),
        ("daemons", "restores the best", "0.weight has been written to since the last step"),
        ("daemons", "learns a tensor", "SGD steps a tensor of shape [] outside the model"),
    ],
)
def test_what_may_not_be_right_gets_one_warning(make_job, update, pitfall, words):
    job = make_job(config(40 if "slow" in pitfall else 4))
    job.listening("--workers=2")
    workers = [job.fork(step_into, job.dir, update, pitfall) for _ in range(2)]
    logs = [worker.exits(0).log for worker in workers]
    assert max(log.count(words or "warning") for log in logs) == bool(words)


def print_draws(job_dir):
    model = mlp()
    engine = dsparam.initialize(model, update="workers", job_dir=job_dir)
    draws = []
    for step in engine.steps(data()):
        draws.append(float(torch.rand(())))
        for batch in step:
            draws += [float(torch.rand(())), random.random(), np.random.rand()]
            engine.backward(mse(model, batch))
        model.zero_grad()
    print(json.dumps(draws))


def test_workers_that_are_seeded_alike_share_only_the_draws_of_the_outer_body(make_job):
    job = make_job(config(1))
    job.listening("--workers=2")
    workers = [job.fork(print_draws, job.dir) for _ in range(2)]
    first, second = (json.loads(worker.exits(0).out) for worker in workers)
    assert len(first) > 1 < len(second) and len({*first, *second}) == len(first) + len(second) - 1
    assert first[0] == second[0]
