"""Checkpoints: a job that is interrupted, killed or continued arrives where an undisturbed one would."""

import json
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import paper
import pytest
from rig import ROOT
from safetensors.numpy import load_file
from scripted import VALIDATION, Worker, constant, sgd


def state_of(job, step):
    directory = job.dir / f"checkpoints/step-{step}"
    manifest = json.loads((directory / "manifest.json").read_text())
    vectors = load_file(directory / "vectors.safetensors")
    return {name: vector.tobytes() for name, vector in vectors.items()}, manifest


def without_times(job):
    return [{key: value for key, value in step.items() if "seconds" not in key} for step in job.steps]


def test_a_job_in_three_parts_is_bit_for_bit_one_job(make_job, tmp_path):
    data, _ = paper.uneven_data(tmp_path, 96)
    config = paper.config(
        300_001,
        dsparam={
            "data": data | {"validation": data["train"]},
            "eval_every": 3,
            "ema_decay": 0.9,
            "group_by_length": True,
        },
        optimizer={"type": "AdamW", "params": {"lr": 0.01}},
        scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
        fp16={"enabled": True, "initial_scale_power": 2, "loss_scale_window": 4},
    )
    whole, parts = make_job(config).train([]), make_job(config)
    for steps in (6, 9, 20):  # An epoch's very end, then inside the second.
        parts.dsrun("--set", f"dsparam.max_steps={steps}", "--max-tokens=2048").exits(0)

    assert [step | {"workers": 0} for step in without_times(parts)] == [
        step | {"workers": 0} for step in without_times(whole)
    ]
    assert parts.scores == whole.scores and parts.checkpoints == [9, 20]
    (vectors, manifest), (want_vectors, want_manifest) = state_of(parts, 20), state_of(whole, 20)
    assert set(vectors) == {"parameters", "moment1", "moment2", "average"}
    assert vectors == want_vectors and manifest | {"widest_cap": 0} == want_manifest | {"widest_cap": 0}
    subprocess.run(
        ["b2sum", "--check", "--quiet", "B2SUMS"], cwd=parts.dir / "checkpoints/step-20", check=True
    )


def test_another_worker_count_keeps_the_batch_size_and_the_samples(make_job):
    config = paper.config(model={"samples": 50}, train_batch_size=None, train_micro_batch_size_per_gpu=4)
    whole, parts = make_job(config).train([], []), make_job(config)
    parts.dsrun("--workers=2", "--set=dsparam.max_steps=9").exits(0)
    parts.dsrun("--workers=5").exits(0)
    assert parts.sample_ids == whole.sample_ids
    paper.check(parts)


def test_a_finished_job_trains_nothing_and_needs_no_worker(make_job):
    job = make_job(paper.config()).train([])
    before = {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}
    for start in (job.daemon, job.dsrun, job.worker, lambda: job.dsctl("wait")):
        start().exits(0)
    assert before == {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}


def test_checkpoints_come_by_steps_by_time_and_on_request(make_job):
    assert make_job(paper.config(dsparam={"checkpoint_every": 3, "keep_checkpoints": 4})).train(
        []
    ).checkpoints == [12, 15, 18, 20]

    job = make_job(paper.endless(checkpoint_every_s=0.05))
    job.listening()
    job.dsctl("checkpoint").fails(1, "nothing to save")
    job.worker()
    job.status_when(lambda status: (status["checkpoint"] or 0) > 0)

    job = make_job(paper.endless())
    job.listening()
    job.worker()
    job.goes_on()
    step = job.status()["step"]
    saved = json.loads(job.dsctl("checkpoint", "--json").exits(0).out)["checkpoint"]
    assert saved >= step and job.checkpoints == [0, saved]


@pytest.mark.parametrize("everyone", [False, True])
def test_sigterm_saves_the_last_committed_step_and_exits_75(make_job, everyone):
    job = make_job(paper.endless())
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    for process in [daemon, worker][: 1 + everyone]:
        process.terminate()
    daemon.exits(75)
    if everyone:
        worker.exits(0)
    assert job.checkpoints[-1] == len(job.steps)
    assert "interrupted by SIGTERM" in job.dsctl("status").exits(0).out
    worker = job.worker() if everyone else worker
    job.daemon("--set", f"dsparam.max_steps={len(job.steps) + 5}").exits(0)
    worker.exits(0)
    paper.check(job)


@pytest.mark.parametrize("name", ["vectors.safetensors", "workers.safetensors", "manifest.json", "B2SUMS"])
def test_a_damaged_checkpoint_is_named_and_kept_and_the_one_before_is_used(make_job, name):
    job = make_job(paper.config(dsparam={"checkpoint_every": 8})).train([])

    def damage(step):
        path = job.dir / f"checkpoints/step-{step}/{name}"
        content = bytearray(path.read_bytes())
        content[len(content) // 3] ^= 1
        path.write_bytes(content)

    damage(20)
    log = job.dsrun("--set=dsparam.max_steps=30").exits(0).log
    assert "step-20 is damaged" in log and "resuming after step 16" in log
    assert (job.dir / "model.step-20/model.safetensors").exists()
    assert len(job.steps) == 30 and len(list(job.dir.glob("checkpoints/step-20.damaged*/B2SUMS"))) == 1
    paper.check(job)

    damage(30)
    damage(24)
    job.dsrun("--set=dsparam.max_steps=40").fails(1, "step-24 is damaged", "none before it")
    assert len(job.steps) == 30 and job.checkpoints == [24, 30]


@pytest.mark.parametrize(
    "change, status, message",
    [
        ("dsparam.model.parameters=999", 1, "'weight' [1000] in the job and 'weight' [999]"),
        ("dsparam.model.samples=999", 1, "it has 999 samples, not 100000"),
        ("dsparam.seed=1", 2, "dsparam.seed is 1, but the job's checkpoint was made with 0"),
        (
            "optimizer={type: Lion}",
            2,
            'optimizer.type is "lion", but the job\'s checkpoint was made with "sgd"',
        ),
    ],
)
def test_resuming_with_another_model_or_order_is_refused_and_loses_nothing(make_job, change, status, message):
    job = make_job(paper.config()).train([])
    job.dsrun("--set=dsparam.max_steps=30", "--set", change).fails(status, message)
    job.dsrun("--set=dsparam.max_steps=30").exits(0)
    paper.check(job)


def test_a_stream_goes_on_after_a_rollback_and_the_gap_is_logged(make_job):
    job = make_job(sgd(None, None, checkpoint_every=2, eval_every=1))
    daemons = [job.listening()]

    def stream():
        yield from [[1]] * 3
        job.status_when(lambda status: status["step"] == 3 and status["checkpoint"] == 2)
        daemons[0].kill()
        daemons[0].wait()
        daemons.append(job.listening())
        yield from [[1]] * 2

    def compute(worker, step, samples):
        return (1,) if worker.batch.kind == VALIDATION else constant(worker, step, samples)

    with Worker(job).declare({"p": 1}).join(stream=True, validation={"v": [1]}) as worker:
        assert worker.run_stream(stream(), compute).params["p"].tolist() == [-4]
    assert "streams cannot be rewound" in daemons[1].exits(0).log
    assert [step["step"] for step in job.steps] == [score["step"] for score in job.scores] == [1, 2, 3, 4]


@pytest.mark.parametrize("number", [1, 3])
def test_a_job_directory_of_each_format_still_resumes(make_job, number):
    """Formats 2 and 4 are in test_update_on_workers.py and test_local_steps.py."""
    job = make_job(paper.config(7))
    shutil.copytree(ROOT / f"tests/fixtures/checkpoint-{number}", job.dir)
    assert "resuming after step 3" in job.dsrun().exits(0).log
    assert len(job.steps) == 20
    paper.check(job)


def test_a_stream_that_is_waiting_for_data_finds_the_next_head(make_job):
    job = make_job(paper.config(dsparam={"max_steps": None, "checkpoint_every": 1}, train_batch_size=None))
    daemon = job.listening()
    worker = job.worker("--stream=-", "--micro-batch=1", stdin=subprocess.PIPE)
    with worker.stdin:
        worker.stdin.write(b"a\nb\n")
        worker.stdin.flush()
        job.status_when(lambda status: status["checkpoint"])
        daemon.kill()
        daemon.wait()
        job.listening()
        job.status_when(lambda status: status["state"] == "running")
        job.dsctl("stop").exits(0)
        worker.exits(0)


@pytest.mark.parametrize("change", ["dsparam.max_stpes=30", "dsparam.seed=1"])
def test_a_run_that_is_refused_leaves_a_finished_job_finished(make_job, change):
    job = make_job(paper.config()).train([])
    job.daemon("--set=dsparam.max_steps=30", "--set", change).exits(2)
    assert "already finished" in job.daemon().exits(0).log


def test_a_resumed_job_that_is_stopped_before_anyone_joins_exports_its_checkpoint(make_job):
    job = make_job(paper.config(dsparam={"ema_decay": 0.5})).train([])
    (job.dir / "model/model.safetensors").unlink()
    job.listening("--shards=2", "--set=dsparam.max_steps=30", "--set=dsparam.ema_decay=0")
    job.dsctl("stop").exits(0)
    assert not (job.dir / "model/ema").exists()
    paper.check(job)


def test_a_slow_checkpoint_evicts_nobody(make_job):
    """A FIFO in place of eval.jsonl holds up the daemon's disk, and so the checkpoint behind it."""
    job = make_job(sgd(1, 3, lease_timeout_s=2, checkpoint_every=1, eval_every=1))
    daemon = job.listening()
    os.mkfifo(job.dir / "eval.jsonl")

    def compute(worker, step, samples):
        if worker.batch.kind == VALIDATION:
            job.status_when(lambda status: status["checkpoint"] >= 1)
            return (1,)
        return constant(worker, step, samples)

    with (
        Worker(job).declare({"p": 1}).join([1] * 3, validation={"v": [1]}) as worker,
        ThreadPoolExecutor() as pool,
    ):
        done = pool.submit(worker.run, compute)
        job.status_when(lambda status: status["detail"] == "saving a checkpoint" and status["step"] == 2)
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert job.status()["detail"] == "saving a checkpoint"
        with open(job.dir / "eval.jsonl"):
            assert done.result().params["p"] == -3
    assert "warning" not in daemon.exits(0).log


def test_a_long_evaluation_evicts_nobody(make_job):
    job = make_job(sgd(1, 3, worker_timeout_s=1, lease_timeout_s=5, eval_every=1))
    daemon = job.listening()

    def compute(worker, step, samples):
        if worker.batch.kind == VALIDATION:
            time.sleep(2 * (step == 1))
            return (1,)
        return constant(worker, step, samples)

    with Worker(job).declare({"p": 1}).join([1] * 3, validation={"v": [1]}) as worker:
        assert worker.run(compute).params["p"] == -3
    assert "lost" not in daemon.exits(0).log


def test_the_first_worker_of_a_resumed_job_never_pulls_a_checkpoint_that_is_half_read(make_job):
    job, model = make_job(sgd(1)), {"p": 20_000_000}
    daemon = job.listening()
    with Worker(job).declare(model).join([1] * 2) as worker:
        worker.run(constant)
    daemon.exits(0)
    job.listening("--set=dsparam.max_steps=2")
    with Worker(job).declare(model).join([1] * 2) as worker:
        worker.hold()
        assert (worker.params["p"] == -1).all()


def test_a_job_may_be_run_again_as_soon_as_it_has_been_stopped(make_job):
    """The first head is still there, for the sake of the worker that it has just lost."""
    job = make_job(sgd(1, 2))
    first = job.listening()
    with Worker(job).declare({"p": 1}).join([1] * 2) as worker:
        worker.next()
        assert worker.next_after_reporting()[0] == 2
    job.status_when(lambda status: not status["workers"])
    assert job.ask({"cmd": "stop"})[0]["step"] == 1
    second = job.listening()
    first.exits(0)
    with Worker(job).declare({"p": 1}).join([1] * 2) as worker:
        worker.run(constant)
    second.exits(0)
    assert len(job.steps) == 2
