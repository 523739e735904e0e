"""A model over several daemons: one decision for all, and a rollback when any is lost."""

import json
import re
import signal
from pathlib import Path

import numpy as np
import paper
import pytest
from safetensors.numpy import load_file
from scripted import Worker, constant, sgd


@pytest.mark.parametrize(
    "paths", [("auto", "auto"), ("messages", "messages"), ("auto", "messages")], ids="-".join
)
def test_three_shards_and_two_workers_equal_one_process(make_job, tmp_path, paths):
    data, lengths = paper.uneven_data(tmp_path)
    job = make_job(paper.config(paper.SEVERAL_CHUNKS, dsparam={"data": data}))
    for index, path in enumerate(paths, 1):
        job.shard(index, "--data-path", path)
    job.train(["--max-tokens=60"], ["--max-tokens=200"], daemon=["--shards=3", "--data-path", paths[0]])
    for process in job.processes:
        assert "warning" not in process.exits(0).log
    status = json.loads(job.dsctl("status", "--json").exits(0).out)
    want = {"auto-auto": "in_place", "messages-messages": "messages", "auto-messages": "mixed"}[
        "-".join(paths)
    ]
    assert [worker["data_path"] for worker in status["workers"]] == [want] * 2
    assert all(abs(daemon["values"] - paper.SEVERAL_CHUNKS / 3) < 32 for daemon in status["daemons"])
    paper.check(job, lengths)


def test_lamb_takes_its_norms_from_whole_tensors_and_clipping_from_the_whole_gradient(make_job):
    sizes, dice = {"a": 40, "b": 500, "c": 3}, np.random.default_rng(0)
    gradients = [
        {name: dice.normal(size=size) * np.arange(size) for name, size in sizes.items()} for _ in range(4)
    ]
    job = make_job(
        sgd(1, 4)
        | {
            "gradient_clipping": 1,
            "optimizer": {"type": "Lamb", "params": {"lr": 0.1, "bias_correction": False}},
        }
    )

    def compute(worker, step, _):
        for name in sizes:
            worker.gradient[name] += gradients[step - 1][name]
        return (1,)

    job.sharded(3)
    with Worker(job).declare(sizes, start=2).join([1] * 4) as worker:
        worker.run(compute)
    for name, got in job.weights.items():
        want, m, v = np.full(sizes[name], 2.0), 0, 0
        for step in gradients:
            g = step[name] / np.linalg.norm(np.concatenate(list(step.values())))
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            direction = m / (np.sqrt(v) + 1e-8)
            want -= 0.1 * np.linalg.norm(want) / np.linalg.norm(direction) * direction
        np.testing.assert_allclose(got, want, rtol=1e-5)


def saved(job, step):
    """Puts the parts together as docs/reliability.md says, and returns the vectors and the rest."""
    directory = job.dir / f"checkpoints/step-{step}"
    manifest = json.loads((directory / "manifest.json").read_text())
    cut = manifest.pop("parts")
    parts = [load_file(directory / f"vectors-{shard}.safetensors") for shard in range(cut["count"])]
    vectors = {
        name: b"".join(
            part[name][start : start + cut["stripe"]].tobytes()
            for start in range(0, len(first), cut["stripe"])
            for part in parts
        )
        for name, first in parts[0].items()
    }
    return vectors, manifest


def test_one_inf_in_one_shard_changes_no_shard_and_backs_off_once(make_job):
    job = make_job(
        sgd(1, 3, checkpoint_every=1, keep_checkpoints=9)
        | {
            "optimizer": {"type": "Adam"},
            "fp16": {"enabled": True, "initial_scale_power": 3, "hysteresis": 1},
        }
    )

    def compute(worker, step, samples):
        worker.gradient["p"][-1] = np.inf if step == 2 else 0
        return constant(worker, step, samples)

    job.sharded(3)
    with Worker(job).declare({"p": 99}).join([1] * 3) as worker:
        worker.run(compute)
    (before, manifest_before), (after, manifest) = saved(job, 1), saved(job, 2)
    assert before == after != saved(job, 3)[0] and manifest["tensors"] == manifest_before["tensors"]
    assert [(step["skipped"], step["loss_scale"]) for step in job.steps] == [
        (False, 8),
        (True, 8),
        (False, 4),
    ]


def test_seven_parameters_saved_by_two_shards_and_resumed_by_three_are_bit_identical(make_job):
    config = paper.config(7, dsparam={"ema_decay": 0.5}, optimizer={"type": "AdamW", "params": {"lr": 0.01}})
    whole, parts = make_job(config), make_job(config)
    whole.dsrun().exits(0)
    parts.dsrun("--shards=2", "--set=dsparam.max_steps=9").exits(0)
    parts.dsrun("--shards=3").exits(0)
    (vectors, manifest), single = saved(parts, 20), whole.dir / "checkpoints/step-20"
    assert vectors == {name: v.tobytes() for name, v in load_file(single / "vectors.safetensors").items()}
    assert manifest | {"format": 1} == json.loads((single / "manifest.json").read_text())
    for name in ("model/model.safetensors", "model/ema/model.safetensors"):
        assert (parts.dir / name).read_bytes() == (whole.dir / name).read_bytes()


def test_shards_that_a_tiny_model_has_no_use_for_hold_nothing(make_job):
    job = make_job(paper.config(20, dsparam={"reproducible": True, "max_tokens": 256}))
    job.dsrun("--shards=3", "--workers=2").exits(0)
    status = json.loads(job.dsctl("status", "--json").exits(0).out)
    assert [daemon["values"] for daemon in status["daemons"]] == [16, 16, 0]
    paper.check(job)


def test_a_worker_that_dies_between_two_shards_costs_only_its_samples(make_job):
    job = make_job(sgd(4))
    head, shard = job.sharded(2, "--workers=2", "--data-path=messages")
    first, second = (Worker(job, name).declare({"p": 99}).join([1] * 4, micro_batch=2) for name in "ab")
    with first, second:
        batches = first.next(), second.next()
        second.report(*constant(second, *batches[1]))
        job.status_when(lambda status: status["waiting_for"] == ["a"])
        shard.send_signal(signal.SIGSTOP)
        first.report(*constant(first, *batches[0]))
        job.status_when(lambda status: status["progress"] == 4)
        first.close()
        assert second.next() == batches[0]
        shard.send_signal(signal.SIGCONT)
        second.report(*constant(second, *batches[0]))
        assert second.next() is None
    head.exits(0)
    assert job.weights["p"].tolist() == [-1] * 99


def test_a_worker_that_dies_before_a_shard_has_mapped_it_harms_nobody(make_job):
    job = make_job(paper.config())
    head, shard = job.sharded(2)
    job.status_when(lambda status: len(status["daemons"]) == 2)
    shard.send_signal(signal.SIGSTOP)
    worker = job.worker()
    head.says("shard 0 of 2 holds")
    worker.kill()
    worker.wait()
    shard.send_signal(signal.SIGCONT)
    for process in (job.worker(), head, shard):
        process.exits(0)
    paper.check(job)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM], ids=lambda n: n.name)
def test_a_lost_shard_is_waited_for_by_name_and_workers_carry_on(make_job, number):
    job = make_job(paper.endless(worker_timeout_s=1))
    (head, shard), worker = job.sharded(2), job.worker()
    job.goes_on()
    waiting = job.dsctl("wait")
    shard.send_signal(number)
    status = job.status_when(
        lambda s: (
            s["detail"] == "shard 1 is silent"
            if number == signal.SIGSTOP
            else s["detail"] == "1 of 2 shards have joined" and s["step"] == s["checkpoint"]
        )
    )
    assert status["waiting_for"] == ["shard 1"]
    if number == signal.SIGTERM:  # It waits for a checkpoint, so no step is lost.
        assert status["step"] > 0 and "lost" not in head.log
        shard.exits(75)
    else:
        assert (status["step"] == 0) == (number == signal.SIGKILL)

    replacement = job.shard(1)
    head.says(f"(pid {replacement.pid})")
    job.goes_on()
    shard.send_signal(signal.SIGCONT)
    if number == signal.SIGSTOP:
        shard.says("shard 1 is taken")
    paper.ends_unharmed(job, head, replacement, worker, waiting)


def test_sigterm_to_everyone_saves_the_last_committed_step(make_job):
    job = make_job(paper.endless())
    daemons, worker = job.sharded(3), job.worker()
    job.goes_on()
    step = job.status()["step"]
    for process in [worker, *reversed(daemons)]:
        process.terminate()
    for daemon in daemons:
        daemon.exits(75)
    worker.exits(0)
    assert job.checkpoints[-1] == len(job.steps) >= step


def test_a_shard_that_the_job_cannot_use_is_told_why(make_job):
    job = make_job(paper.config())
    job.listening("--shards=2")
    job.shard(2).fails(2, "no shard 2", "--shards 2")
    job.shard(1, "--config", job.config).fails(2, "are for the head")
    job.shard(1, "--data-path=messages", env={"UCX_TCP_TX_SEG_SIZE": "4k"}).fails(1, "shard 1 has UCX", "4k")
    job.dsctl("stop").exits(0)
    assert "has ended" in job.shard(1).exits(0).log


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.heavy
def test_a_shard_takes_16_bytes_a_parameter_however_many_push(make_job, record_property):
    """Through a checkpoint and a rollback too, of which the head carries all."""
    owned = 12_000_000
    job = make_job(paper.endless(2 * owned) | {"optimizer": {"type": "Adam"}})
    head, shard = job.sharded(2, "--workers=6", "--data-path=messages")
    job.status_when(lambda status: len(status["daemons"]) == 2)
    idle = peak_bytes(head.pid)
    for _ in range(6):
        job.worker()
    job.goes_on()
    job.dsctl("checkpoint").exits(0)
    shard.kill()
    head.says("resuming after")
    shard = job.shard(1)
    job.goes_on()
    extra = [peak_bytes(daemon.pid) - idle - 16 * owned for daemon in (head, shard)]
    record_property("megabytes_over_16_per_parameter", [round(n / 1e6) for n in extra])
    assert max(extra) < 48e6
