"""libdsparam's contract, and the weighting rules, with gradients that the test chooses."""

import ctypes
import math
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scripted
from rig import BUILD, PREFIX, ROOT
from scripted import Failure, Worker, constant, run_together, sgd


@pytest.mark.parametrize(
    "targets, means, want",
    [([1, 3], [4, 0], 1), ([3, 1], [0, 4], 1), ([1, 99], [100, 0], 1), ([0, 2], [math.nan, 1], 1)],
)
@pytest.mark.parametrize("count", [1, 2])
def test_micro_batches_count_by_their_targets(make_job, targets, means, want, count):
    def compute(worker, _step, samples):
        weight, mean = targets[samples[0]], means[samples[0]]
        if weight:
            worker.gradient["p"] += weight * mean
        return weight, weight * mean

    job = make_job(sgd(2))
    daemon = job.daemon("--workers", count)
    workers = [Worker(job).declare({"p": 3}).join([1, 1], micro_batch=1) for _ in range(count)]
    run_together(workers, compute)
    daemon.exits(0)
    for worker in workers:
        assert worker.params["p"].tolist() == job.weights["p"].tolist() == [-want] * 3
        worker.close()
    assert [(step["loss"], step["samples"], step["micro_steps"]) for step in job.steps] == [(want, 2, 2)]


def test_a_step_without_targets_or_with_an_infinity_changes_nothing(make_job):
    def compute(worker, step, _samples):
        assert not worker.gradient["p"].any()
        worker.gradient["p"][:] = [[0, 0], [1, math.inf], [1, 1]][step - 1]
        return (0 if step == 1 else 1,)

    config = sgd(1, 3, {"weight_decay": 0.5, "momentum": 0.9})
    config["scheduler"] = {
        "type": "LRRangeTest",
        "params": {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 1},
    }
    job = make_job(config)
    daemon = job.daemon()
    with Worker(job).declare({"p": 2}, start=4).join([1] * 3) as worker:
        worker.run(compute)
    assert "step 1 is skipped: none of its samples has a target" in daemon.exits(0).log
    assert [(step["skipped"], step["lr"], step["grad_norm"] is None) for step in job.steps] == [
        (True, 1, False),
        (True, 1, True),
        (False, 1, False),
    ]
    assert job.weights["p"].tolist() == [4 - (1 + 0.5 * 4)] * 2


def test_gradients_that_are_always_nan_fail_the_job_and_name_the_worker(make_job):
    def compute(worker, step, _samples):
        worker.gradient["p"] += 1 if step == 1 else math.nan
        return 1, 0

    job = make_job(sgd(1, 1000))
    daemon = job.daemon()
    with (
        Worker(job, "faulty").declare({"p": 1}).join([1]) as worker,
        pytest.raises(Failure, match="the job has failed"),
    ):
        worker.run(compute)
    daemon.fails(1, "not been finite for 25 steps", "faulty")
    job.dsctl("wait").fails(1, "not been finite")
    assert job.weights["p"].tolist() == [-1]


def test_an_unused_tensor_sits_the_step_out_as_in_torch(make_job):
    import torch

    def compute(worker, step, _samples):
        used = {"always", "odd"} if step % 2 else {"always"}
        for name in used:
            worker.gradient[name] += step
        return 1, 0, used

    groups = [{}, {"lr": 0.3, "betas": [0.5, 0.6]}]
    job = make_job(sgd(1, 6) | {"optimizer": {"type": "AdamW", "params": {"lr": 0.1, "weight_decay": 0.2}}})
    daemon = job.daemon()
    with Worker(job).declare({"always": 5, "odd": 20}, groups, start=1).join([1]) as worker:
        worker.run(compute)
    daemon.exits(0)

    always, odd = torch.ones(5), torch.ones(20)
    optimizer = torch.optim.AdamW(
        [{"params": [always]}, {"params": [odd]} | groups[1]], lr=0.1, weight_decay=0.2
    )
    for step in range(1, 7):
        always.grad, odd.grad = (
            torch.full((5,), step + 0.0),
            torch.full((20,), step + 0.0) if step % 2 else None,
        )
        optimizer.step()
    np.testing.assert_allclose(job.weights["always"], always, atol=1e-6)
    np.testing.assert_allclose(job.weights["odd"], odd, atol=1e-6)


def test_the_first_worker_completes_the_config_and_gives_the_initial_values(make_job):
    job = make_job(sgd("auto", params={"lr": "auto"}))
    daemon = job.daemon("--workers=2")
    offer = {"train_batch_size": 4, "optimizer": {"params": {"lr": 0.25}}}
    with (
        Worker(job).declare({"p": 1}, offer=offer, start=7).join([1] * 9) as first,
        Worker(job).declare({"p": 1}, start=-1).join([1] * 9) as second,
    ):
        run_together([first, second], constant)
        assert first.params["p"].tolist() == second.params["p"].tolist() == [6.75]
    daemon.exits(0)
    assert job.steps[0]["samples"] == 4


@pytest.mark.parametrize("path", ["auto", "messages"])
def test_a_worker_waiting_for_new_parameters_redoes_lost_work_with_the_old(make_job, path):
    seen = []

    def compute(worker, step, samples):
        seen.append((step, samples, worker.params["p"][0].item()))
        return constant(worker, step, samples)

    job = make_job(sgd(2, 2))
    daemon = job.daemon("--workers=2", "--data-path", path)
    survivor, quitter = (
        Worker(job, name).declare({"p": 1}).join([1] * 4, micro_batch=1) for name in ("survivor", "quitter")
    )
    with survivor, ThreadPoolExecutor() as pool:
        done = pool.submit(survivor.run, compute)
        assert quitter.next() == (1, [1])
        quitter.gradient["p"] += 1000
        job.status_when(lambda status: status["waiting_for"] == ["quitter"] and status["progress"] == 1)
        quitter.close()
        done.result()
    daemon.exits(0)
    assert seen == [(1, [0], 0), (1, [1], 0), (2, [2], -1), (2, [3], -1)]
    assert job.weights["p"].tolist() == [-2]


def test_a_busy_worker_is_alive_but_one_that_makes_no_progress_is_evicted(make_job):
    job = make_job(sgd(1, 2, worker_timeout_s=1, lease_timeout_s=3))
    daemon = job.daemon()
    with Worker(job, "stuck").declare({"p": 1}).join([1]) as worker:
        worker.next()
        started = time.monotonic()
        daemon.says("lost worker stuck: evicted, because it made no progress")
        assert time.monotonic() - started > 2
        assert job.status()["state"] == "waiting" and "no worker is left" in job.status()["detail"]
        worker.gradient["p"] += 1000
        worker.report(1)
        assert worker.run(constant).params["p"].tolist() == [-2]


def test_a_padded_worker_pays_for_its_longest_sample(make_job):
    lengths, batches = [10, 1, 1, 1, 9, 1, 1, 1], []
    job = make_job(sgd(8))
    job.daemon()
    with Worker(job).declare({"p": 1}).join(lengths, max_tokens=20, padded=True) as worker:
        worker.run(lambda _worker, _step, samples: batches.append(samples) or (1,))
    assert batches == [[0, 4], [1, 2, 3, 5, 6, 7]]


def test_a_bad_argument_or_a_call_out_of_turn_changes_nothing(make_job):
    job = make_job(sgd(1))
    job.daemon()

    def refused(move, text):
        with pytest.raises(Failure, match=text) as caught:
            move()
        assert caught.value.code == scripted.INPUT

    with Worker(job) as worker:
        refused(lambda: worker.join([1]), "after declaring")
        refused(lambda: worker.declare({"": 1}), "no name for a tensor")
        refused(
            lambda: scripted.call(
                scripted.lib.dsp_worker_declare, worker.handle, ctypes.byref(scripted.Model())
            ),
            "`size`",
        )
        worker.declare({"p": 1})
        refused(worker.next, "after joining")
        refused(lambda: worker.join([1, 0]), "sample 1 has length 0")
        worker.join([1])
        refused(lambda: worker.report(1), "after each")
        worker.next()
        refused(worker.next, "after reporting")
        refused(lambda: worker.report(-1), "not -1")
        worker.report(*constant(worker, 1, [0]))
        assert worker.next() is None and worker.next() is None
        assert worker.params["p"].tolist() == [-1]


def test_a_worker_whose_daemon_is_gone_fails_by_its_deadline_and_names_the_address(make_job):
    job = make_job(sgd(1, reconnect_timeout_s=0.3))
    daemon = job.listening()
    with Worker(job).declare({"p": 1}).join([1]) as worker:
        worker.next()
        daemon.kill()
        daemon.wait()
        with pytest.raises(Failure, match=f"the head at {job.endpoint}"):
            worker.next_after_reporting()
    with pytest.raises(Failure, match=f"after 0.2 s: the head at {job.endpoint}: connection refused"):
        Worker(job, timeout_s=0.2)


@pytest.mark.parametrize("path", ["auto", "messages"])
def test_if_the_founder_is_lost_the_next_worker_founds_the_job(make_job, path):
    job = make_job(sgd(1))
    daemon = job.listening("--data-path", path)
    # It must be caught in the act, so it is given more lengths than it can send in a second.
    script = (
        "import sys, pathlib, types, numpy, scripted;"
        "job = types.SimpleNamespace(dir=pathlib.Path(sys.argv[1]));"
        "scripted.Worker(job).declare({'other': 3_000_000}).join(numpy.ones(200_000_000, 'uint32')); input()"
    )
    env = {"DSPARAM_BUILD": str(BUILD)}
    founder = job.start(
        sys.executable, "-c", script, job.dir, env=env, cwd=ROOT / "tests/e2e", stdin=subprocess.PIPE
    )
    daemon.says("joined from")
    founder.kill()
    founder.communicate()
    with Worker(job).declare({"p": 2}, start=5).join([1]) as worker:
        assert worker.run(constant).params["p"].tolist() == [4, 4]
    assert daemon.exits(0).log.count("the job has") == 1


def test_a_worker_is_never_told_done_without_the_final_parameters(make_job):
    job = make_job(sgd(1))
    daemon = job.daemon()
    with Worker(job).declare({"p": 1}).join([1]) as worker:
        worker.report(*constant(worker, *worker.next()))
        job.dsctl("wait").exits(0)
        assert job.status()["waiting_for"] == ["worker-0"]
        daemon.terminate()
        daemon.exits(0)
        with pytest.raises(Failure, match="already ended") as caught:
            worker.next()
    assert caught.value.code == scripted.RELEASED


@pytest.mark.heavy
def test_making_large_buffers_is_not_silence(make_job):
    job = make_job(sgd(1, worker_timeout_s=0.5))
    job.daemon()
    with Worker(job).declare({"p": 150_000_000}).join([1]) as worker:
        assert worker.next() == (1, [0])


@pytest.mark.heavy
def test_the_example_builds_with_pkg_config_and_trains_under_dsrun(make_job):
    job = make_job((ROOT / "examples/line_fit.json").read_text())
    env = os.environ | {"PKG_CONFIG_PATH": str(PREFIX / "lib/pkgconfig")}
    flags = shlex.split(
        subprocess.check_output(["pkg-config", "--cflags", "--libs", "dsparam"], env=env, text=True)
    )
    program = job.home / "line_fit"
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Werror", ROOT / "examples/line_fit.c", *flags, "-o", program],
        check=True,
    )
    run = job.dsrun("--workers=2", "--", program, env={"LD_LIBRARY_PATH": str(PREFIX / "lib")}).exits(0)
    assert run.out.splitlines() == ["y = 3.000 x -2.000"] * 2


@pytest.mark.heavy
def test_the_library_exports_its_header_and_neither_exits_nor_prints_short_of_a_panic():
    def symbols(option):
        lines = subprocess.check_output(["nm", "-D", option, PREFIX / "lib/libdsparam.so"], text=True)
        return {line.split()[-1].split("@")[0] for line in lines.splitlines()}

    header = (PREFIX / "include/dsparam.h").read_text()
    assert "dsp_worker_next" in symbols("--defined-only")
    assert all(f"{name}(" in header for name in symbols("--defined-only"))
    assert not symbols("--undefined-only") & {
        "exit",
        "_exit",
        "stdout",
        "stderr",
        "printf",
        "puts",
        "perror",
        "signal",
        "sigaction",
    }


def test_asking_whether_a_batch_is_ready_leaves_the_parameters_alone(make_job):
    job = make_job(sgd(2))
    job.listening("--workers=2")
    with Worker(job, "a").declare({"p": 1}) as a, Worker(job, "b").declare({"p": 1}) as b:
        for worker in (a, b):
            worker.join([1] * 2, micro_batch=1)
        batches = [worker.next() for worker in (a, b)]
        a.report(*constant(a, *batches[0]))
        job.status_when(lambda status: status["waiting_for"] == ["b"])
        assert not a.is_ready()
        b.report(*constant(b, *batches[1]))
        assert b.next() is None and b.params["p"].tolist() == [-1]
        assert a.params["p"].tolist() == [0]
        assert a.next() is None and a.params["p"].tolist() == [-1]


def test_entering_an_epoch_that_is_past_gives_its_end_and_does_not_hang_the_job(make_job):
    job = make_job(sgd(2, steps=6))
    job.listening()
    with Worker(job, watches=True).declare({"p": 1}).join([1] * 8, micro_batch=2) as worker:
        while (batch := worker.next())[0] < 5 or not batch[1]:  # A record has no samples.
            if batch[1]:
                worker.report(*constant(worker, *batch))
        worker.enter_epoch(0)
        worker.report(*constant(worker, *batch))
        assert worker.next() == (4, []) and worker.batch.kind == scripted.EPOCH_END
        worker.enter_epoch(1)
        while batch := worker.next():
            if batch[1]:
                worker.report(*constant(worker, *batch))
        assert worker.params["p"].tolist() == [-6]


def test_a_main_worker_that_was_evicted_from_a_job_that_has_ended_is_not_the_main_one(make_job):
    job = make_job(sgd(4, steps=2, lease_timeout_s=1))
    daemon = job.listening()
    with Worker(job, watches=True).declare({"p": 1}).join([1] * 8, micro_batch=2) as late:
        assert late.next() and late.standing.main
        with Worker(job, watches=True).declare({"p": 1}).join([1] * 8, micro_batch=2) as successor:
            while batch := successor.next():
                if batch[1]:
                    successor.report(*constant(successor, *batch))
            assert successor.standing.main
        daemon.exits(0)
        with pytest.raises(Failure, match="ended"):
            late.next_after_reporting()
        assert not late.standing.main
