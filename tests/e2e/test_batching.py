"""Steps of changing shape: schedules, curricula, grouping, oversize samples and validation."""

import os
import threading
import time

import numpy as np
import paper
import pytest
from rig import ROOT, wait_until
from scripted import VALIDATION, Failure, Worker, constant, run_together, sgd


def test_240000_samples_on_8_workers_make_938_steps_of_256(make_job):
    for drop_last, sizes in ((False, [256] * 937 + [128]), (True, [256] * 937)):
        keys = {"max_steps": None, "drop_last": drop_last}
        config = paper.config(
            16, {"samples": 240_000}, keys, train_batch_size=None, train_micro_batch_size_per_gpu=32
        )
        assert [step["samples"] for step in make_job(config).train(*[[]] * 8).steps] == sizes


def test_a_batch_schedule_changes_the_quota_at_its_steps(make_job):
    schedule = [{"step": 3, "quota": 4}, {"step": 5, "quota": 40}]
    job = make_job(paper.config(dsparam={"max_steps": 6, "batch_schedule": schedule})).train(
        [], ["--micro-batch=3"]
    )
    assert [step["samples"] for step in job.steps] == [16, 16, 4, 4, 40, 40]
    paper.check(job)


def test_the_rate_at_each_step_is_the_same_for_any_workers_and_accumulation(make_job):
    scheduler = {
        "type": "WarmupDecayLR",
        "params": {"warmup_num_steps": 5, "total_num_steps": 20, "warmup_type": "linear", "warmup_max_lr": 1},
    }
    want = [0, 0, 0.2, 0.4, 0.6, 0.8] + [1 - i / 15 for i in range(14)]
    for workers, accumulation in ((1, 1), (2, 4), (4, 2)):
        config = paper.config(scheduler=scheduler, gradient_accumulation_steps=accumulation)
        assert [step["lr"] for step in make_job(config).train(*[[]] * workers).steps] == pytest.approx(want)


def test_a_curriculum_cuts_samples_and_a_token_budget_then_holds_more_of_them(make_job):
    curriculum = {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": 8,
        "max_difficulty": 32,
        "schedule_type": "fixed_discrete",
        "schedule_config": {"difficulty": [8, 16, 32], "max_step": [1, 2]},
    }
    seen = set()

    def compute(worker, step, samples):
        seen.add((step, worker.batch.max_length))
        return constant(worker, step, samples)

    job = make_job(sgd(None, 4, train_batch_tokens=64) | {"curriculum_learning": curriculum})
    daemon = job.daemon()
    with Worker(job).declare({"p": 1}).join([100] * 50, max_tokens=32) as worker:
        worker.run(compute)
    daemon.exits(0)
    assert seen == {(1, 8), (2, 16), (3, 32), (4, 32)}
    assert [(step["difficulty"], step["samples"], step["tokens"]) for step in job.steps] == [
        (8, 8, 64),
        (16, 4, 64),
        (32, 2, 64),
        (32, 2, 64),
    ]


def test_group_by_length_cuts_the_padding_and_keeps_every_sample_on_any_cluster(make_job, tmp_path):
    data, lengths = paper.uneven_data(tmp_path, 2000)

    def run(grouped, workers):
        return make_job(
            paper.config(dsparam={"data": data, "max_steps": None, "group_by_length": grouped})
        ).train(*[[]] * workers)

    def padding(job):
        return 1 - lengths.sum() / sum(len(ids) * lengths[ids].max() for ids in job.sample_ids)

    plain, grouped = run(False, 1), run(True, 3)
    assert grouped.sample_ids == run(True, 1).sample_ids
    assert sorted(i for ids in grouped.sample_ids for i in ids) == list(range(2000))
    assert padding(grouped) < 0.05 and padding(plain) > 0.4
    paper.check(grouped, lengths)


@pytest.mark.parametrize("batch", [3, None], ids=["samples", "micro_steps"])
@pytest.mark.parametrize(
    "caps, oversize, trained", [([8, 9], "error", [0, 1, 2]), ([8], "skip", [0, 2]), ([8], "error", None)]
)
def test_a_sample_over_the_cap_is_held_by_another_or_skipped_or_named(
    make_job, tmp_path, batch, caps, oversize, trained
):
    (tmp_path / "data.txt").write_text("xxx\nxxxxxxxxx\nxxxxxxxx\n")
    keys = {"data": {"train": "../data.txt"}, "max_steps": None, "oversize": oversize, "shuffle": False}
    job = make_job(paper.config(dsparam=keys, train_batch_size=batch))
    run = job.dsrun("--max-tokens", ",".join(map(str, caps)))
    if not trained:
        run.fails(2, "sample 1 has length 9", "more than 8")
        return
    assert ("1 skipped in all" in run.exits(0).log) == (oversize == "skip")
    assert sorted(i for ids in job.sample_ids for i in ids) == trained
    assert sum(step.get("oversize", 0) for step in job.steps) == 3 - len(trained)
    paper.check(job, np.array([3, 9, 8]))


@pytest.mark.parametrize("path", ["auto", "messages"])
def test_validation_scores_each_sample_once_under_its_steps_parameters(make_job, path):
    def compute(worker, step, samples):
        if worker.batch.kind != VALIDATION:
            return constant(worker, step, samples)
        assert worker.params["p"][0] == -step
        return len(samples), sum(samples) * step, None, sum(i % 2 for i in samples)

    sets = {"small": [1] * 4, 'l"arge': [2, 9] * 50}
    job = make_job(sgd(4, 5, eval_every=2))
    daemon = job.daemon("--workers=2", "--data-path", path)
    workers = [Worker(job).declare({"p": 1}).join([1] * 9, sets, max_tokens=cap) for cap in (3, 20)]
    run_together(workers, compute)
    daemon.exits(0)
    for worker in workers:
        worker.close()
    assert job.weights["p"].tolist() == [-5]
    assert job.scores == [
        {
            "step": step,
            "set": name,
            "samples": count,
            "oversize": 0,
            "weight": count,
            "loss": mean * step,
            "accuracy": 0.5,
        }
        for step in (2, 4, 5)
        for name, count, mean in (("small", 4, 1.5), ('l"arge', 100, 53.5))
    ]


def test_eval_every_without_validation_data_is_an_error(make_job):
    job = make_job(sgd(1, eval_every=1))
    daemon = job.daemon()
    with Worker(job).declare({"p": 1}) as worker, pytest.raises(Failure, match="no validation data"):
        worker.join([1])
    daemon.fails(2, "dsparam.eval_every")


def test_data_past_the_limits_is_refused_at_once(make_job):
    job = make_job(sgd(1))
    job.daemon()
    with Worker(job) as worker:
        with pytest.raises(Failure, match="1 to 65536 tensors, not 65537"):
            worker.declare({str(i): 1 for i in range(65537)})
        worker.declare({"p": 1})
        with pytest.raises(Failure, match="sample 0 has length 1000000001"):
            worker.join([10**9 + 1])
        with pytest.raises(Failure, match="1 to 2000000000 samples, not 2000000001"):
            worker.join(np.empty(2 * 10**9 + 1, np.uint32))
    job.daemon("--workers=4097").fails(2, "from 1 to 4096")


@pytest.mark.heavy
@pytest.mark.long
def test_100_million_samples_take_4_bytes_each_and_never_stall_status(make_job, record_property):
    count, quota, delays, stop = 100_000_000, 1_000_000, [], threading.Event()
    job = make_job(sgd(quota, 4, shuffle=True))
    daemon = job.listening()

    stalls = []

    def loop_seconds():
        """How long the event loop has run, which other processes' load does not change."""
        with open(f"/proc/{daemon.pid}/task/{daemon.pid}/stat") as stat:
            return int(stat.read().rsplit(")", 1)[1].split()[11]) / os.sysconf("SC_CLK_TCK")

    def keep_asking():
        while not stop.is_set():
            started, busy = time.monotonic(), loop_seconds()
            job.status()
            delays.append(time.monotonic() - started)
            stalls.append(loop_seconds() - busy)
            stop.wait(0.002)

    with Worker(job).declare({"p": 1}) as worker:
        lengths, ids = np.random.default_rng(0).integers(1, 2000, count, np.uint32), []
        asker = threading.Thread(target=keep_asking)
        asker.start()
        worker.join(lengths, micro_batch=20_000)
        while (batch := worker.next())[0] < 4:
            ids.append(np.array(batch[1]))
            worker.report(1)
        stop.set()
        asker.join()
        with open(f"/proc/{daemon.pid}/status") as status:
            peak = 1024 * int(next(line for line in status if line.startswith("VmHWM")).split()[1])

    ids = np.concatenate(ids)
    wait_until(lambda: len(job.steps) == 3, "the log")
    assert len(np.unique(ids)) == 3 * quota and ids.max() > 0.999 * count
    assert sum(step["tokens"] for step in job.steps) == lengths[ids].sum(dtype=np.int64)
    record_property("peak_mb", peak >> 20)
    record_property("slowest_status_ms", 1000 * max(delays))
    assert peak < 4 * count + 200 * quota
    assert max(stalls) < 0.5  # Not a matter of speed: shuffling this many on the loop would take seconds.


def test_a_deepspeed_file_trains_as_it_is_and_its_ignored_keys_are_listed(make_job):
    job = make_job((ROOT / "examples/plan.json").read_text())
    model = "dsparam.model={type: synthetic, parameters: 10, samples: 100}"
    log = job.dsrun("--workers=2", "--set", model).exits(0).log
    assert "zero_optimization.stage, zero_optimization.overlap_comm" in log
    assert [step["samples"] for step in job.steps] == [64, 36]


def test_validation_samples_that_are_skipped_are_counted(make_job):
    job = make_job(sgd(1, eval_every=1, oversize="skip"))
    daemon = job.daemon()
    with Worker(job).declare({"p": 1}).join([1], {"v": [1, 9, 9]}, max_tokens=8) as worker:
        worker.run(lambda _worker, _step, samples: (len(samples),))
    assert "2 samples of v are longer" in daemon.exits(0).log
    assert [(score["samples"], score["oversize"]) for score in job.scores] == [(1, 2)]
