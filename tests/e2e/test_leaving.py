"""Workers that leave on purpose, run out of memory, or are brought down by a sample."""

import os
import re
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paper
import pytest
from rig import wait_until
from scripted import DONE, VALIDATION, Failure, Worker, constant, sgd


@pytest.mark.parametrize("how", ["dsctl", "sigterm"])
def test_a_drained_worker_exits_0_and_the_job_goes_on(make_job, how):
    job = make_job(paper.endless())
    daemon = job.listening("--workers=2")
    leaver, stayer = job.worker("--name=leaver"), job.worker()
    leaver.says("joined with")
    job.goes_on()
    if how == "dsctl":
        job.dsctl("drain", "nobody").fails(1, "named 'nobody'")
        job.dsctl("drain", "leaver").exits(0)
    else:
        leaver.terminate()
    assert "drained" in leaver.exits(0).log
    job.goes_on()
    job.dsctl("stop").exits(0)
    stayer.exits(0)
    assert "warning" not in daemon.exits(0).log
    paper.check(job)


def test_a_drained_stream_leaves_only_once_what_it_had_read_is_committed(make_job):
    job = make_job(paper.config(dsparam={"max_steps": None}, train_batch_size=None))
    daemon = job.listening()
    worker = job.worker("--name=w", "--stream=-", "--micro-batch=2", stdin=subprocess.PIPE)
    with worker.stdin:
        worker.stdin.write(b"a\nbb\nccc\n")
        worker.stdin.flush()
        job.status_when(lambda status: status["step"] == 1)
        job.dsctl("drain", "w").exits(0)
        worker.exits(0)
    job.dsctl("stop").exits(0)
    assert "lost" not in daemon.exits(0).log
    assert [step["tokens"] for step in job.steps] == [3, 3]


def test_out_of_memory_drops_the_partial_gradient_and_shrinks_that_worker_alone(make_job):
    job = make_job(sgd(32, 6))
    daemon = job.daemon("--workers=2")
    small, large = (
        Worker(job, name).declare({"p": 1}).join([3] * 99, max_tokens=48) for name in ("small", "large")
    )

    def run_small():
        while batch := small.next():
            if len(batch[1]) > 2:
                small.gradient["p"] += 1000
                small.out_of_memory()
            else:
                small.report(*constant(small, *batch))

    def run_large(worker, step, samples):
        if step == 2:  # It must not finish the job before the other has found its size.
            job.status_when(
                lambda s: any(w["name"] == "small" and w["max_tokens"] < 48 for w in s["workers"])
            )
        return constant(worker, step, samples)

    with small, large, ThreadPoolExecutor() as pool:
        done = pool.submit(run_small)
        large.run(run_large)
        if failure := done.exception():  # The job may end while it is joining again.
            assert "already ended" in str(failure)
    assert "worker small has left: it ran out of memory" in daemon.exits(0).log
    assert daemon.log.count("worker large joined") == 1
    assert job.weights["p"].tolist() == [-6]


def test_a_worker_shrinks_until_its_batches_fit(make_job):
    job, sizes = make_job(sgd(16, 2)), []
    job.daemon()
    with Worker(job).declare({"p": 1}).join([5] * 32) as worker:
        while batch := worker.next():
            sizes.append(len(batch[1]))
            if len(batch[1]) > 5:
                worker.out_of_memory()
            else:
                worker.report(*constant(worker, *batch))
        assert worker.params["p"].tolist() == [-2]
    assert sizes == [16, 8] + [4] * 8


def test_a_sample_that_brings_down_every_worker_ends_the_job_with_its_id(make_job):
    job = make_job(sgd(8, 9))
    daemon = job.daemon()
    for _ in range(4):
        with Worker(job).declare({"p": 1}).join([1] * 99, micro_batch=4) as worker:
            while 13 not in (batch := worker.next())[1]:
                worker.report(*constant(worker, *batch))
    daemon.fails(1, "sample 13 has brought down")
    assert job.checkpoints[-1] == 1


@pytest.mark.parametrize("fault", [Worker.close, Worker.out_of_memory])
def test_so_does_a_validation_sample(make_job, fault):
    job = make_job(sgd(2, 9, eval_every=1))
    daemon = job.listening()

    def meet_the_sample_again_and_again():
        worker = Worker(job).declare({"p": 1}).join([1] * 99, {"held out": [1] * 8})
        for _ in range(100):
            while 5 not in worker.next()[1] or worker.batch.kind != VALIDATION:
                worker.report(1)
            fault(worker)
            if not worker.handle:
                worker = Worker(job).declare({"p": 1}).join([1] * 99, {"held out": [1] * 8})

    with pytest.raises(Failure):
        meet_the_sample_again_and_again()
    daemon.fails(1, "validation sample 5 has brought down")


def test_so_does_one_that_never_fits_in_memory(make_job):
    def train(worker):
        while batch := worker.next():
            if 5 in batch[1]:
                worker.out_of_memory()
            else:
                worker.report(*constant(worker, *batch))

    job = make_job(sgd(8))
    job.daemon()
    with Worker(job).declare({"p": 1}).join([1] * 8) as worker, pytest.raises(Failure, match="sample 5 has"):
        train(worker)


def holdings(pid):
    """Open descriptors, mapped shared segments, and private memory in kB."""
    process = Path(f"/proc/{pid}")
    memory = re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())
    return (
        len(list((process / "fd").iterdir())),
        len(re.findall("/dev/shm|/memfd:", (process / "maps").read_text())),
        int(memory[1]),
    )


@pytest.fixture
def in_memory():
    """While a busy disk keeps the head waiting, lines of its log queue up, and would pass for a leak."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)


@pytest.mark.heavy
@pytest.mark.long
def test_nothing_leaks_over_10000_steps_and_1000_joins(in_memory, make_job, monkeypatch, record_property):
    job = make_job(sgd(1, paper.FOREVER), in_memory / "job")
    daemon = job.listening()

    def come_and_go(times):
        for count in range(times):
            monkeypatch.setenv("DSPARAM_DATA_PATH", ("auto", "messages")[count % 2])
            with Worker(job).declare({"p": 1000}).join([1] * 100) as worker:
                for _ in range(11):
                    worker.report(*constant(worker, *worker.next()))
        job.status_when(lambda status: not status["workers"])
        return holdings(daemon.pid), holdings(os.getpid())

    # The head keeps the last megabyte of its log until that is synced, so it grows at first.
    with Worker(job).declare({"p": 1000}).join([1] * 100) as worker:
        while (batch := worker.next())[0] < 8000:
            worker.report(*constant(worker, *batch))
    before, after = come_and_go(50), come_and_go(1000)
    assert job.status()["step"] >= 18_000
    record_property("daemon_and_worker", (before, after))
    for (files, segments, memory), (files_after, segments_after, memory_after) in zip(
        before, after, strict=True
    ):
        assert (
            files_after <= files + 2 and segments_after <= segments
        )  # A socket or two may still be closing.
        assert memory_after < memory + 1000


def test_a_worker_may_ask_for_its_own_drain(make_job):
    job = make_job(sgd(2))
    # With these, glibc overwrites all memory that is freed, so that any later use of it crashes.
    daemon = job.listening(env={"GLIBC_TUNABLES": "glibc.malloc.perturb=85:glibc.malloc.tcache_count=0"})
    with Worker(job, "me").declare({"p": 1}).join([1] * 2) as worker:
        worker.next()
        with pytest.raises(Failure, match="it was drained"):
            worker.request(cmd="drain", worker="me")
    assert job.status()["workers"] == []
    with Worker(job).declare({"p": 1}).join([1] * 2) as worker:
        assert worker.run(constant).params["p"].tolist() == [-1]
    daemon.exits(0)


def test_a_remote_worker_that_is_between_two_tries_hears_that_the_job_has_ended(make_job):
    """A worker tries twice a second, so a head on a known port stays for its first second at least."""

    def hears_of_the_end():
        job = make_job(sgd(1))
        with socket.create_server(("127.0.0.1", 0)) as free:
            server = f"127.0.0.1:{free.getsockname()[1]}"
        started = time.monotonic()
        daemon = job.listening("--listen", server)
        job.dsctl("stop").exits(0)
        with pytest.raises(Failure) as failure:
            Worker(job, server=server, timeout_s=0.01)
        in_time = time.monotonic() < started + 1
        daemon.exits(0)
        assert failure.value.code == DONE or not in_time, failure.value
        return failure.value.code == DONE

    wait_until(hears_of_the_end, "a try within the head's first second")
