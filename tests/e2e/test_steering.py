"""Pausing a job, and changing its quota, rate and caps, while it runs."""

import json
import os
import signal
import time

import dsparam
import paper
import pytest
import toy
from rig import wait_until
from scripted import Failure, Worker, constant, sgd


def changes(job):
    return [json.loads(line) for line in (job.dir / "changes.jsonl").read_text().splitlines()]


def steer(job, *words):
    return json.loads(job.dsctl("--json", *words).exits(0).out)


def test_a_pause_outlasts_every_timeout_and_a_restart_but_not_a_stop(make_job):
    job = make_job(paper.endless(lease_timeout_s=2, checkpoint_every=0))
    daemon = job.listening("--workers=2")
    workers = [job.worker("--name", name, "--micro-batch=2") for name in "ab"]
    job.goes_on()
    status, started = steer(job, "pause"), time.monotonic()
    step = status["step"]
    assert status["state"] == "paused" and "paused" in job.dsctl().exits(0).out
    assert job.dsctl("checkpoint").exits(0).out == f"Step {step} is saved.\n"
    job.status_when(lambda _: time.monotonic() > started + 2.5)
    assert job.status()["step"] == step and "lost" not in daemon.log
    job.dsctl("resume").exits(0)
    job.goes_on()
    assert wait_until(lambda: job.steps[step:], "the journal")[0]["seconds"] < 2.5

    step = steer(job, "pause")["step"]
    workers[1].terminate()
    workers[1].exits(0)
    daemon.terminate()
    daemon.exits(75)
    daemon = job.listening()
    assert job.status_when(lambda status: status["state"] == "paused")["step"] == step
    job.dsctl("stop").exits(0)
    for process in (daemon, workers[0]):
        process.exits(0)
    assert len(job.steps) == step
    for words in (["pause"], ["drain", "a"]):
        job.dsctl(*words).fails(1, "no job is running")

    paper.check(job.train([], daemon=[f"--set=dsparam.max_steps={step + 2}"]))
    assert len(job.steps) == step + 2


def test_streams_are_paused_and_take_a_new_quota(make_job):
    job = make_job(sgd(2, steps=3, stream_timeout_s=0.1) | {"train_micro_batch_size_per_gpu": 1})
    job.listening()
    assert steer(job, "pause")["state"] == "waiting"
    with Worker(job, "w").declare({"p": 1}).join(stream=True) as worker:
        job.status_when(lambda status: status["state"] == "paused")
        assert steer(job, "set", "gradient_accumulation_steps", "3")["from_step"] == 1
        job.dsctl("set", "workers.w.max_tokens", "1").fails(2, "cuts its own micro-batches")
        job.dsctl("resume").exits(0)
        worker.run_stream([[0]] * 9, constant)
    assert [step["micro_steps"] for step in job.steps] == [3, 3, 3]


def test_changes_hold_from_their_steps_even_after_going_back_to_a_checkpoint(make_job):
    job = make_job(sgd(4, steps=8, checkpoint_every=0))
    daemon = job.listening()
    with Worker(job, "a.b").declare({"p": 1}).join([1] * 100, micro_batch=4) as worker:
        for _ in range(2):
            worker.report(*constant(worker, *worker.next()))
        assert worker.next()[0] == 3  # And step 4 is planned.
        assert steer(job, "set", "lr", ".5")["from_step"] == 3
        assert job.dsctl("set", "train_batch_size", "6").exits(0).out == "That holds from step 5 on.\n"
        steer(job, "set", "workers.a.b.micro_batch", "2")
        for _ in range(5):
            worker.report(*constant(worker, 0, range(worker.batch.sample_count)))
            worker.next()
        assert steer(job, "set", "quota", "null")["from_step"] == 7
        wait_until(lambda: len(changes(job)) == 4 and len(job.steps) == 5, "the journal")
        assert [step["micro_steps"] for step in job.steps] == [1, 1, 1, 1, 3]
        daemon.kill()
    assert "optimizer.params.lr is 0.5 from step 3 on" in daemon.log
    assert changes(job)[1:3] == [
        {"step": 5, "key": "train_batch_size", "value": 6},
        {"step": 5, "key": "workers.a.b.micro_batch", "value": 2},
    ]

    daemon.wait()
    with (job.dir / "changes.jsonl").open("a") as torn:
        torn.write('{"step":9,"ke')
    job.listening().says("resuming after step 0")
    with Worker(job, "a.b").declare({"p": 1}).join([1] * 100, micro_batch=4) as worker:
        worker.run(constant)
    assert [step["lr"] for step in job.steps] == [1, 1] + [0.5] * 6
    assert [step["samples"] for step in job.steps] == [4, 4, 4, 4, 6, 6, 4, 4]
    assert [step["micro_steps"] for step in job.steps][4:] == [3, 3, 2, 2]
    assert job.weights["p"].tolist() == [-5]


def test_a_scheduler_that_the_main_worker_steps_goes_on_from_an_operator_s_rate(make_job):
    """As its successor's would, or a resumed job's."""
    job, model = make_job(toy.config(max_steps=5)), toy.Model()
    daemon = job.daemon()
    engine = dsparam.initialize(model, optimizer := toy.sgd(model), job_dir=job.dir)

    @engine.on_step
    def halve(record):
        optimizer.param_groups[0]["lr"] /= 2
        if rate := {1: "0.5", 3: "null"}.get(record["step"]):
            steer(job, "set", "lr", rate)

    for tokens in engine.loader(toy.DATA, collate_fn=toy.collate):
        engine.backward(engine(tokens))
        engine.step()
    daemon.exits(0)
    assert [step["lr"] for step in job.steps] == [0.1, 0.5, 0.25, 0.1, 0.05]


def test_a_change_survives_a_rollback(make_job):
    job = make_job(paper.endless(checkpoint_every=0))
    _, shard = job.sharded(2)
    job.worker()
    job.goes_on()
    first = steer(job, "set", "quota", "5")["from_step"]
    shard.send_signal(signal.SIGKILL)
    job.status_when(lambda status: status["step"] == 0)
    job.shard(1)
    job.status_when(lambda status: status["step"] > first)
    job.dsctl("stop").exits(0)
    assert job.steps[first - 1]["samples"] <= 5 and job.steps[0]["samples"] == 16
    assert max(step["samples"] for step in job.steps[first - 1 :]) == 5
    paper.check(job)


def test_a_bad_change_is_refused_and_changes_nothing(make_job):
    job = make_job(sgd(4, drop_last=True))
    job.listening()
    job.dsctl("set", "lr", "1").fails(1, "until a worker has supplied the model")
    with Worker(job, "w").declare({"p": 1}).join([3] * 8, max_tokens=6) as worker:
        worker.next()
        for key, value, cause in [
            ("dsparam.seed", "1", "'dsparam.seed' cannot be set"),
            ("lr", "fast", "a rate of 0 or more"),
            ("lr", "nan", "a rate of 0 or more"),
            ("lr", "[1, 2]", "(there are 1)"),
            ("quota", "0", "from 1 to 16777216"),
            ("quota", "2.5", "a whole number"),
            ("quota", "9", "an epoch has only 8 samples"),
            ("dsparam.train_batch_tokens", "9", "its quota is train_batch_size"),
            ("workers.v\n.max_tokens", "3", "no worker named 'v\\x0a'"),
            ("workers.w.max_tokens", "7", "room for 6"),
            ("workers.w.max_tokens", "2", "a sample of length 3"),
        ]:
            job.dsctl("set", key, value).fails(2, cause)
        job.dsctl("set", "lr").fails(2, "set needs KEY VALUE")
        assert not (job.dir / "changes.jsonl").exists()
        assert steer(job, "set", "workers.w.max_tokens", "3")["workers"][0]["max_tokens"] == 3


@pytest.mark.parametrize("line, cause", [("{oops", "string or '}' expected"), ("{}", 'needs a "step"')])
def test_a_spoilt_list_of_changes_is_named(make_job, line, cause):
    job = make_job(paper.config()).train([])
    (job.dir / "changes.jsonl").write_text('{"step":1,"key":"lr","value":1}\n' + line + "\n")
    job.daemon("--set=dsparam.max_steps=21").fails(2, "changes.jsonl:2: ", cause)
    assert len(job.steps) == 20 and line in (job.dir / "changes.jsonl").read_text()


def test_a_checkpoint_and_a_stop_in_one_write_both_take_effect(make_job):
    job = make_job(paper.endless(checkpoint_every=0))
    daemon = job.listening()
    job.worker()
    job.goes_on()
    step = steer(job, "pause")["step"]
    saved, stopped, after = job.ask({"cmd": "checkpoint"}, {"cmd": "stop"}, {"cmd": "status"})
    assert (saved["state"], saved["checkpoint"]) == ("paused", step)
    assert (stopped["state"], stopped["step"]) == (after["state"], after["step"]) == ("finished", step)
    daemon.exits(0)
    paper.check(job)


def test_a_change_is_acknowledged_only_once_it_is_written(make_job):
    job = make_job(paper.endless())
    daemon = job.listening()
    job.worker()
    job.goes_on()
    (job.dir / "changes.jsonl").mkdir()
    job.dsctl("set", "lr", "0.05").fails(1, "a restart would lose it", "changes.jsonl")
    for _ in range(2):  # The job is paused already when it is asked again.
        job.dsctl("pause").fails(1, "a restart would lose it", "changes.jsonl")
    (job.dir / "changes.jsonl").rmdir()
    steer(job, "pause")
    daemon.kill()
    daemon.wait()
    assert [change["value"] for change in changes(job)] == [0.05, True]


def test_a_change_is_not_kept_waiting_by_the_other_files(make_job):
    """A FIFO in place of eval.jsonl blocks the queue that checkpoints are on."""
    job = make_job(sgd(1, 3, eval_every=1))
    job.listening()
    os.mkfifo(job.dir / "eval.jsonl")
    with Worker(job).declare({"p": 1}).join([1] * 3, validation={"v": [1]}) as worker:
        while worker.next()[0] < 3:
            worker.report(1)
        steer(job, "set", "lr", "0.25")
        assert [change["value"] for change in changes(job)] == [0.25]


def test_a_client_that_hangs_up_at_once_has_all_its_changes_made(make_job):
    job = make_job(paper.endless())
    job.listening()
    job.worker()
    job.goes_on()
    with job.control() as client:
        client.sendall(b'{"cmd":"pause"}\n{"cmd":"set","key":"lr","value":0.05}\n{"cmd":"resume"}\n')
    job.status_when(lambda status: status["rates"] == [0.05] and not status["paused"])


def test_any_number_of_requests_may_follow_a_change_in_one_write(make_job):
    job = make_job(sgd(1))
    job.listening()
    paused, *later = job.ask({"cmd": "pause"}, *[{"cmd": "ping"}] * 10000)
    assert paused["paused"] and later == [{}] * 10000


def test_changes_outlive_a_head_that_had_no_checkpoint_yet(make_job):
    job = make_job(sgd(1))
    daemon = job.listening("--workers=2")
    steer(job, "pause")
    with Worker(job).declare({"p": 1}).join([1]):
        wait_until(lambda: "1 of 2" in job.status()["detail"], "the model")
        steer(job, "set", "lr", "0.25")
        daemon.kill()
        daemon.wait()
    assert job.checkpoints == []
    job.listening()
    assert job.status()["paused"]
    steer(job, "resume")
    with Worker(job).declare({"p": 1}).join([1]) as worker:
        assert worker.run(constant).params["p"].tolist() == [-0.25]


def test_the_changes_to_a_job_that_failed_with_nothing_saved_do_not_bind_the_next(make_job):
    job = make_job(sgd(1, eval_every=1))
    daemon = job.listening()
    steer(job, "pause")
    with pytest.raises(Failure, match="no validation data"), Worker(job) as worker:
        worker.declare({"p": 1}).join([1])
    daemon.exits(2)
    job.listening()
    assert not job.status()["paused"]
