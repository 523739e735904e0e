"""The Python engine with DeepSpeed's loop: any iterable, any sizes, no len()."""

import copy
import sys
import threading

import dsparam
import pytest
import torch
from scripted import sgd, together
from torch import nn


def counter(size=1, start=0):
    """A row of the identity, as a sample, has a gradient of 1 in its own parameter."""
    model = nn.Linear(size, 1, bias=False)
    nn.init.constant_(model.weight, start)
    return model


def loop(engine, batches):
    for batch in batches:
        engine.backward(engine(batch).mean())
        engine.step()
        if engine.done:
            break
    engine.finish()


def test_streams_of_5_2_and_0_batches_apply_each_once_and_end_alike(make_job):
    job, rows = make_job(sgd(None, None)), torch.eye(7)
    daemon = job.daemon("--workers=3")
    engines = [dsparam.initialize(counter(7), job_dir=job.dir) for _ in range(3)]
    streams = [[row[None] for row in rows[:5]], [row[None].expand(3, -1) for row in rows[5:]], []]
    together([(loop, engine, iter(stream)) for engine, stream in zip(engines, streams, strict=True)])
    daemon.exits(0)
    assert [step["samples"] for step in job.steps] == [4, 4, 1, 1, 1]
    assert all(engine.weight.tolist() == [[-0.25, -0.25, -1, -1, -1, -0.75, -0.75]] for engine in engines)


def test_equal_batches_that_divide_the_quota_fill_it_exactly(make_job):
    job = make_job(sgd(8, 30, boundary="samples"))
    daemon = job.daemon("--workers=3")
    together(
        [
            (loop, dsparam.initialize(counter(), job_dir=job.dir), iter(lambda: torch.ones(4, 1), None))
            for _ in range(3)
        ]
    )
    daemon.exits(0)
    assert [step["samples"] for step in job.steps] == [8] * 30


def test_step_returns_with_the_new_parameters_at_a_boundary(make_job):
    job, seen = (
        make_job(sgd(None, 2) | {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 3}),
        [],
    )
    job.daemon()
    engine = dsparam.initialize(counter(), job_dir=job.dir)
    while not engine.done:
        engine.backward(engine.weight.sum())
        engine.step()
        seen.append((engine.global_steps, engine.weight.item(), engine.is_gradient_accumulation_boundary()))
    assert seen == [(0, 0, False), (1, -1, True), (1, -1, False), (2, -2, True)]
    assert [step["samples"] for step in job.steps] == [6, 6]


def test_a_worker_that_is_blocked_in_its_iterator_stalls_nobody_and_goes_on_from_new_parameters(make_job):
    job, release, used = make_job(sgd(None, None, stream_timeout_s=0.3)), threading.Event(), []
    daemon = job.daemon("--workers=2")
    blocked, busy = (dsparam.initialize(counter(), job_dir=job.dir) for _ in range(2))
    blocked.module.register_forward_hook(lambda _, __, output: used.append(output.item()))

    def slowly():
        yield torch.ones(1, 1)
        release.wait()
        yield torch.ones(1, 1)

    def quickly():
        yield from [torch.ones(1, 1)] * 5
        release.set()

    together([(loop, blocked, slowly()), (loop, busy, quickly())])
    assert "lost" not in daemon.exits(0).log
    assert sum(step["samples"] for step in job.steps) == 7 and used[0] == 0 and used[1] <= -4


def test_a_loss_from_other_parameters_than_the_jobs_is_refused(make_job):
    job = make_job(sgd(None, None))
    job.daemon()
    with dsparam.initialize(counter(), job_dir=job.dir) as first:
        first.register_state("rows", Rows())
        with (
            dsparam.initialize(counter(start=5), job_dir=job.dir) as late,
            pytest.raises(dsparam.DsparamError, match="stream=True"),
        ):
            late.backward(late.weight.sum())
        with dsparam.initialize(counter(start=5), job_dir=job.dir, stream=True) as late:
            assert late.weight.item() == 0


class Rows:
    """It reads one ahead, as a loader would, and counts only what it has handed out."""

    def __init__(self):
        self.position, self.read = 0, []

    def __iter__(self):
        ahead = None
        for index in range(self.position, 9):
            self.read.append(index)
            if ahead is not None:
                self.position += 1
                yield ahead
            ahead = torch.eye(9)[index][None]
        if ahead is not None:
            self.position += 1
            yield ahead

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_a_stream_with_a_state_dict_resumes_and_rewinds_with_nothing_skipped_or_repeated(make_job):
    job = make_job(sgd(None, 3, checkpoint_every=2))
    daemon, rows = job.daemon(), Rows()
    engine = dsparam.initialize(counter(9), job_dir=job.dir)
    engine.register_state("rows", rows)
    loop(engine, rows)
    daemon.exits(0)
    assert rows.read == [0, 1, 2, 3]

    daemon, rows = job.listening("--set=dsparam.max_steps=99"), Rows()
    engine = dsparam.initialize(counter(9), job_dir=job.dir)
    engine.register_state("rows", rows)
    for batch in engine.stream(rows):
        if engine.global_steps == 5 and "step 3" in daemon.log:
            job.status_when(lambda status: status["checkpoint"] == 4)
            daemon.kill()
            daemon.wait()
            daemon = job.listening("--set=dsparam.max_steps=99")
        engine.backward(engine(batch).mean())
        engine.step()
    assert rows.read == [3, 4, 5, 6, 4, 5, 6, 7, 8]
    assert engine.finished and engine.weight.tolist() == [[-1] * 9]


@pytest.mark.heavy
def test_a_script_without_finish_loses_no_batch(make_job):
    job = make_job(sgd(None, None) | {"gradient_accumulation_steps": 2})
    script = """
import dsparam, torch
engine = dsparam.initialize(torch.nn.Linear(1, 1))
for _ in range(3):
    engine.backward(engine(torch.ones(2, 1)).mean())
    engine.step()
"""
    job.dsrun("--", sys.executable, "-c", script).exits(0)
    assert [step["samples"] for step in job.steps] == [4, 2]


def test_passes_of_a_stream_with_copies_of_the_model_and_two_losses_a_batch(make_job):
    job = make_job(sgd(None, None, epochs=3))
    job.daemon()
    engine = dsparam.initialize(counter(), job_dir=job.dir)
    for _ in engine.epochs():
        for batch in engine.stream([torch.ones(2, 1)] * 2):
            output = engine(batch).mean()
            engine.backward(output, retain_graph=True)
            engine.backward(output * 2)
            engine.step()
            copy.deepcopy(engine.module)(batch)
    engine.finish()
    assert [step["samples"] for step in job.steps] == [2] * 6 and engine.weight.item() == -18


def test_a_second_forward_pass_before_a_step_brings_samples_of_its_own(make_job):
    job, rows = make_job(sgd(None, None)), torch.eye(2)
    job.daemon()
    engine = dsparam.initialize(counter(2), job_dir=job.dir)
    engine.backward(engine(rows[:1]).mean())
    engine.backward(engine(rows[1:].expand(3, -1)).mean())
    engine.finish()
    assert [step["samples"] for step in job.steps] == [4] and engine.weight.tolist() == [[-0.25, -0.75]]


def test_a_stream_that_runs_out_of_memory_loses_that_batch_alone(make_job):
    job = make_job(sgd(None, None))
    job.daemon()
    engine = dsparam.initialize(counter(3), job_dir=job.dir)
    for index, row in enumerate(torch.eye(3)):
        with engine.survive_out_of_memory():
            loss = engine(row[None]).mean()
            if index == 1:
                raise MemoryError
            engine.backward(loss)
            engine.step()
    engine.finish()
    assert engine.weight.tolist() == [[-1, 0, -1]]
