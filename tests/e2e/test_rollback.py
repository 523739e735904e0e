"""What operators and streams do around the loss of a shard."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import paper
import pytest
from rig import PROGRAMS, wait_until
from scripted import Failure, Worker, constant, sgd


def roll_back(job, head, shard):
    shard.kill()
    head.says("resuming after")
    return job.shard(1)


@pytest.mark.parametrize("how, status", [("dsctl", 1), (signal.SIGINT, 75)])
def test_a_job_that_ends_with_a_frozen_shard_exports_its_checkpoint(make_job, how, status):
    job = make_job(sgd(1, 9, worker_timeout_s=1, checkpoint_every=2))
    head, shard = job.sharded(2)
    with Worker(job).declare({"p": 99}).join([1] * 9) as worker:
        while (batch := worker.next())[0] < 4:
            worker.report(*constant(worker, *batch))
        job.status_when(lambda s: s["checkpoint"] == 2 and s["waiting_for"] == ["worker-0"])
        shard.send_signal(signal.SIGSTOP)
        job.dsctl("stop") if how == "dsctl" else head.send_signal(how)
        head.exits(status)
    assert len(job.steps) == 2 and job.weights["p"].tolist() == [-2] * 99


def test_a_shard_that_is_told_to_leave_stays_while_its_step_cannot_be_saved(make_job):
    job = make_job(paper.endless())
    (head, shard), _ = job.sharded(2), job.worker()
    job.goes_on()
    shutil.rmtree(job.dir / "checkpoints")
    (job.dir / "checkpoints").write_text("in the way")
    shard.terminate()
    head.says("was not saved")
    job.goes_on()
    step = job.status()["step"]
    (job.dir / "checkpoints").unlink()
    shard.exits(75)
    assert job.status_when(lambda s: s["state"] == "waiting")["checkpoint"] >= step
    assert job.status()["checkpoint_error"] is None


def test_a_rollback_before_the_first_step_keeps_the_quorum_and_a_waiting_worker_can_be_drained(make_job):
    job = make_job(paper.config())
    (head, shard), worker = job.sharded(2, "--workers=2"), job.worker("--name=w")
    job.status_when(lambda status: status["detail"] == "1 of 2 workers have joined")
    shard.terminate()
    shard.exits(75)
    worker.says("joining the job again")
    while job.dsctl("drain", "w").wait() != 0:
        assert head.poll() is None
    worker.exits(0)
    job.shard(1)
    job.worker()
    job.status_when(lambda status: status["detail"] == "1 of 2 workers have joined")


def test_a_job_that_a_rollback_has_left_with_nothing_fails(make_job):
    job = make_job(sgd(None, None))
    head, shard = job.sharded(2)
    with Worker(job).declare({"p": 99}).join(stream=True) as worker:
        worker.claim(1)
        worker.next()
        worker.report(1)
        job.status_when(lambda status: status["step"] == 1)
        roll_back(job, head, shard)
        worker.end_stream()
        with pytest.raises(Failure, match="went back to step 0"):
            worker.next()
    head.exits(1)


def test_a_stream_that_has_ended_does_not_end_the_job_by_being_back_first(make_job):
    job = make_job(sgd(None, None, checkpoint_every=1, stream_timeout_s=600))
    head, shard = job.sharded(2)
    long, short = (Worker(job).declare({"p": 99}).join(stream=True) for _ in range(2))
    with long, short, ThreadPoolExecutor() as pool:
        short.end_stream()
        done = pool.submit(short.next)
        long.claim(1)
        long.report(*constant(long, long.next()[0], [0]))
        job.status_when(lambda status: status["checkpoint"] == 1)
        roll_back(job, head, shard)
        job.status_when(lambda status: status["detail"] == "waiting for the streams' data")
        assert long.run_stream([[0]], constant).params["p"].tolist() == [-2] * 99
        assert done.result() is None


def test_dsrun_replaces_a_frozen_shard(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    dsrun = job.dsrun("--shards=2")
    dsrun.says("dsrun: step")
    job.kill(job.status()["daemons"][1]["pid"], signal.SIGSTOP)
    dsrun.says("shard 1 was killed by signal 9; restart 1")
    job.goes_on()
    job.dsctl("stop").exits(0)
    dsrun.exits(0)


def test_dsrun_asks_to_be_run_again_when_all_get_sigterm_and_a_command_dies_of_it(make_job):
    job = make_job(paper.endless())
    dsrun = job.dsrun("--shards=2", "--", "sh", "-c", '"$0" --device=cpu; true', PROGRAMS / "dsworker")
    dsrun.says("dsrun: step")
    status = job.status()
    wrapper = os.getpgid(status["workers"][0]["pid"])
    job.kill(status["pid"], signal.SIGSTOP)  # So that the command's death is seen first.
    dsrun.terminate()
    job.kill(wrapper, signal.SIGTERM)
    wait_until(lambda: not os.path.exists(f"/proc/{wrapper}"), "dsrun to reap it")
    job.kill(status["pid"], signal.SIGCONT)
    dsrun.exits(75)
