"""dsparam.whole_micro_batches: every micro-batch has the one size, or the job says why it cannot."""

import json
import time

import dsparam
import paper
import pytest
import torch

KEY = "dsparam.whole_micro_batches"
WHOLE = {"whole_micro_batches": True}


def start(job_dir, **options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    offer = {"train_batch_size": 96, "dsparam": WHOLE}
    return dsparam.initialize(model, optimizer, job_dir=job_dir, micro_batch=16, offer=offer, **options)


def print_sizes(job_dir, seconds_per_sample):
    engine, sizes = start(job_dir), []
    for indices in engine.batches(96 * 10 + 21):
        engine.backward(engine(torch.randn(len(indices), 4)).square().mean(), weight=len(indices))
        time.sleep(seconds_per_sample * len(indices))
        sizes.append(len(indices))
        engine.step()
    print(sizes, flush=True)


def test_unequal_workers_get_whole_micro_batches_and_the_faster_gets_more(make_job):
    job = make_job({})
    daemon = job.listening("--workers=2")
    workers = [job.fork(print_sizes, job.dir, seconds) for seconds in (0.0005, 0.0017)]
    fast, slow = (json.loads(worker.exits(0).out) for worker in workers)
    assert sorted(fast + slow) == [5] + [16] * 61 and len(fast) > len(slow) > 0
    assert "no batch size" not in daemon.exits(0).log


def test_what_would_give_other_sizes_is_refused_and_the_job_goes_on(make_job):
    job = make_job(paper.endless(**WHOLE))
    job.listening()
    job.worker("--micro-batch=3").fails(2, KEY, "train_batch_size is 16 and micro_batch is 3")
    job.worker("--micro-batch=4", "--max-tokens=3").fails(1, KEY, "room for 4 samples")
    job.worker("--micro-batch=4", "--name=w")
    job.goes_on()
    job.worker("--micro-batch=8").fails(1, KEY, "the job's, 4, but this one's is 8")
    job.worker("--micro-batch=4", "--max-tokens=3").fails(1, KEY, "max_tokens is 3")
    job.dsctl("set", "quota", "18").fails(2, KEY, "is 18 and micro_batch is 4")
    job.dsctl("set", "workers.w.micro_batch", "2").fails(2, KEY)
    job.dsctl("set", "quota", "20").exits(0)
    job.goes_on()


def test_a_quota_that_is_to_come_is_refused_at_once(make_job):
    job = make_job(paper.config(dsparam=WHOLE | {"batch_schedule": [[10, 18]]}))
    job.listening()
    job.worker("--micro-batch=4").fails(2, KEY, "batch_schedule", "is 18")

    job = make_job(paper.endless())
    daemon, _ = job.listening(), job.worker()
    job.goes_on()
    job.dsctl("set", "quota", "18").exits(0)
    job.dsctl("stop").exits(0)
    daemon.exits(0)
    job.listening(f"--set={KEY}=true")
    job.worker("--micro-batch=4").fails(2, KEY, "an operator has set is 18")


def test_groups_and_halving_after_running_out_of_memory_are_refused(make_job):
    job = make_job({})
    job.listening()
    engine = start(job.dir)
    with pytest.raises(ValueError, match="whole_micro_batches"):
        engine.batches(96, groups=[0, 1] * 48)

    def run_out_of_memory():
        for indices in engine.batches(96):
            assert len(indices) == 16
            with engine.survive_out_of_memory():
                raise MemoryError
            engine.step()

    with pytest.raises(dsparam.DsparamError, match=r"whole_micro_batches.*run out of memory"):
        run_out_of_memory()


def test_the_only_worker_of_its_own_update_cannot_make_a_smaller_size_the_jobs(make_job):
    job, model = make_job({"dsparam": {"worker_timeout_s": 2}}), torch.nn.Linear(1, 1)
    job.listening()
    options = {"batch_size": 4, "micro_batch": 2, "whole_micro_batches": True, "update": "workers"}
    engine = dsparam.initialize(model, job_dir=job.dir, **options)

    def run_out_of_memory():
        for step in engine.steps(range(12), [1] * 11 + [9]):
            for batch in step:
                assert len(batch) == 2
                with engine.survive_out_of_memory():
                    if step.number == 1:
                        raise MemoryError
                    engine.backward(model(torch.ones(1)).sum())
            model.zero_grad()

    with engine, pytest.raises(dsparam.DsparamError, match=r"whole_micro_batches.*run out of memory"):
        run_out_of_memory()
