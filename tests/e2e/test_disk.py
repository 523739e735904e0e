"""A head whose disk is full or hangs, or that has few descriptors, loses nothing and says so."""

import itertools
import json
import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import paper
import pytest
from rig import lacking, wait_until
from scripted import Worker, constant, sgd

KIB = 1024


class Disk:
    """A small tmpfs for the job's directory, mounted in a namespace of its own and reached through /proc."""

    def __init__(self, job, size, link=None):
        mount = 'mount -t tmpfs -o size="$1" none "$0" && echo ready >&2 && exec sleep infinity'
        (place := job.home / "disk").mkdir()
        self.holder = job.start("/bin/sh", "-c", mount, place, size, under=["unshare", "--mount"])
        wait_until(lambda: "ready" in self.holder.log or self.holder.poll() is not None, "the mount")
        if self.holder.poll() is not None:
            lacking("root, to mount a small disk")
        link = link or job.dir
        link.symlink_to(f"/proc/{self.holder.pid}/root{place}")
        self.filler = link / "filler"

    def fill(self, leaving=0):
        with open(self.filler, "ab", buffering=0) as filler:
            with pytest.raises(OSError, match="No space left"):
                filler.writelines(itertools.repeat(bytes(1 << 20)))
            filler.truncate(filler.tell() - leaving)

    def free(self):
        self.filler.unlink()


@pytest.fixture
def validated(tmp_path):
    """Settings for a score after each step, with samples of the length that paper.check() expects."""
    (data := tmp_path / "data.txt").write_text(("x" * 128 + "\n") * 16)
    return {"eval_every": 1, "epochs": paper.FOREVER, "data": {"train": str(data), "validation": str(data)}}


def disk_wait(status):
    return "".join(wait["what"] for wait in status["waits"] if wait["for"] == "disk")


def waits_for_disk(job, text, seconds=0):
    def has_waited(status):
        return any(text in wait["what"] and wait["seconds"] >= seconds for wait in status["waits"])

    return job.status_when(has_waited)


def start(make_job, config, size="8m"):
    job = make_job(config)
    disk = Disk(job, size)
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    return job, disk, daemon, worker


def finish(job, *processes):
    job.dsctl("stop").exits(0)
    for process in processes:
        process.exits(0)
    paper.check(job)


# The job's end.


@pytest.mark.parametrize(
    "room, missing", [(0, "was not saved"), (1000 * KIB, "was not exported")], ids=["checkpoint", "export"]
)
def test_the_last_step_waits_for_room(make_job, room, missing):
    """The checkpoint takes 800 kB, and the model 400 kB."""
    job = make_job(paper.config(100_000))
    disk, daemon = Disk(job, "8m"), job.listening()
    job.dsctl("pause").exits(0)
    worker = job.worker()
    job.status_when(lambda status: status["checkpoint"] == 0)
    disk.fill(room)
    job.dsctl("resume").exits(0)
    status = waits_for_disk(job, missing, seconds=1.5)
    assert status["step"] == 20 and status["detail"].startswith("waiting for the disk")
    job.dsctl("stop").fails(1, "keeps trying", missing, "No space left")
    disk.free()
    worker.exits(0)
    assert daemon.exits(0).log.count(missing) == daemon.log.count("cannot end until") == 1
    last = json.loads((job.dir / "status.json").read_text())
    assert (last["state"], last["checkpoint"], last["waits"]) == ("finished", 20, [])
    paper.check(job)


def test_a_script_s_stop_is_not_refused_but_waits_for_room(make_job):
    job = make_job(sgd(1, 9))
    disk, daemon = Disk(job, "8m"), job.listening()
    with Worker(job).declare({"p": 1}).join([1] * 9) as worker, ThreadPoolExecutor() as pool:
        while (batch := worker.next())[0] < 3:
            worker.report(*constant(worker, *batch))
        disk.fill()
        reply = pool.submit(worker.request, cmd="stop")
        try:
            waits_for_disk(job, "step 2 was not saved", seconds=1)
        finally:
            disk.free()
        assert reply.result()["state"] == "finished"
    daemon.exits(0)
    assert job.weights["p"].tolist() == [-2]


def test_the_last_status_is_waited_for_too(make_job):
    job = make_job(paper.config())
    daemon = job.listening()
    (job.dir / "status.json.tmp").mkdir()
    worker = job.worker()
    waits_for_disk(job, "status.json")
    assert worker.poll() is None
    (job.dir / "status.json.tmp").rmdir()
    worker.exits(0)
    assert daemon.exits(0).log.count("exported the model") == 1
    assert json.loads((job.dir / "status.json").read_text())["state"] == "finished"


def test_a_stop_is_refused_and_training_goes_on(make_job):
    job, disk, daemon, worker = start(make_job, paper.endless())
    disk.fill()
    job.dsctl("stop").fails(1, "was not stopped", "No space left")
    job.goes_on()
    assert not job.status()["stopped"]
    disk.free()
    finish(job, daemon, worker)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_waits_for_room_and_sigterm_again_does_not_end_that(make_job, number):
    job, disk, daemon, _ = start(make_job, paper.endless())
    disk.fill()
    daemon.send_signal(number)
    step = waits_for_disk(job, "was not saved")["step"]
    daemon.terminate()
    waits_for_disk(job, "was not saved", seconds=job.status()["waits"][-1]["seconds"] + 1.5)
    disk.free()
    daemon.exits(75)
    assert job.checkpoints[-1] == len(job.steps) == step
    job.listening().says(f"resuming after step {step}")
    finish(job)


def test_the_model_is_exported_if_only_that_fits_and_a_second_sigint_gives_up(make_job):
    job, disk, daemon, worker = start(make_job, paper.endless(100_000))
    job.dsctl("pause").exits(0)
    disk.fill(600 * KIB)
    daemon.send_signal(signal.SIGINT)
    daemon.says("send SIGINT twice")
    paper.check(job)
    daemon.send_signal(signal.SIGINT)
    for process in (daemon, worker):
        process.fails(1, "was not saved", "No space left")
    assert job.checkpoints == [0]


def test_a_shard_that_is_lost_while_the_end_waits_for_room_rolls_the_job_back(make_job):
    job = make_job(paper.config())
    disk, (head, shard) = Disk(job, "8m"), job.sharded(2)
    job.dsctl("pause").exits(0)
    worker = job.worker()
    job.status_when(lambda status: status["checkpoint"] == 0)
    disk.fill()
    job.dsctl("resume").exits(0)
    head.says("cannot end until")
    shard.kill()
    shard = job.shard(1)
    head.says("resuming after step 0")
    disk.free()
    for process in (head, shard, worker):
        process.exits(0)
    assert len(job.steps) == 20
    paper.check(job)


# Checkpoints on the way.


def test_nothing_is_committed_until_step_0_is_saved(make_job):
    job = make_job(paper.config())
    disk, daemon = Disk(job, "8m"), job.listening()
    disk.fill()
    worker = job.worker()
    assert waits_for_disk(job, "step 0 was not saved", seconds=1)["step"] == 0
    disk.free()
    worker.exits(0)
    daemon.exits(0)
    paper.check(job)


def test_a_checkpoint_that_failed_is_tried_again_and_displaces_all_but_the_newest(make_job):
    job, disk, daemon, worker = start(make_job, paper.endless(100_000, checkpoint_every=0))
    saved = [json.loads(job.dsctl("--json", "checkpoint").exits(0).out)["checkpoint"]]
    job.goes_on()
    saved += [json.loads(job.dsctl("--json", "checkpoint").exits(0).out)["checkpoint"]]
    job.goes_on()
    step = job.ask({"cmd": "pause"})[0]["step"]
    assert job.checkpoints == saved

    disk.fill(100 * KIB)  # There is room for two checkpoints, but not for three.
    job.dsctl("checkpoint").fails(1, "No space left")
    status = job.status_when(lambda status: status["checkpoint"] == step)
    assert (job.checkpoints, status["checkpoint_error"], status["waits"]) == ([saved[1], step], None, [])

    job.dsctl("resume").exits(0)
    job.goes_on()
    job.dsctl("pause").exits(0)
    for file in (job.dir / f"checkpoints/step-{saved[1]}").iterdir():
        file.unlink()
    (job.dir / f"checkpoints/step-{saved[1]}").rmdir()
    disk.fill(100 * KIB)  # There is room for only one.
    job.dsctl("checkpoint").fails(1, "No space left")
    assert job.checkpoints == [step]
    disk.free()
    finish(job, daemon, worker)


def with_hung_disk(make_job, config):
    """A FIFO in place of eval.jsonl holds up the disk's queue until it is read, as a stuck mount would."""
    job = make_job(config)
    daemon = job.listening()
    os.mkfifo(job.dir / "eval.jsonl")
    return job, daemon, job.worker()


def revive_disk(job):
    job.start("/bin/cat", job.dir / "eval.jsonl")


def test_a_disk_that_hangs_holds_up_commits_only_for_the_timeout(make_job, validated):
    job, daemon, worker = with_hung_disk(
        make_job, paper.endless(worker_timeout_s=1, checkpoint_every=1, **validated)
    )
    status = waits_for_disk(job, "no progress within dsparam.worker_timeout_s")
    job.status_when(lambda later: later["step"] > status["step"] + 20)
    job.dsctl("checkpoint").fails(1, "no progress")
    job.dsctl("stop").fails(1, "was not stopped", "no progress")
    job.goes_on()
    assert job.status()["checkpoint"] == status["checkpoint"] and daemon.log.count("no progress") == 1
    revive_disk(job)
    job.status_when(lambda later: later["checkpoint"] > status["step"] and not disk_wait(later))
    finish(job, daemon, worker)


def test_a_second_sigint_ends_a_head_whose_disk_hangs(make_job, validated):
    job, daemon, _ = with_hung_disk(make_job, paper.endless(worker_timeout_s=1, **validated))
    waits_for_disk(job, "no progress")
    daemon.send_signal(signal.SIGINT)
    job.status_when(lambda status: status["detail"].startswith("waiting for the disk"))
    daemon.send_signal(signal.SIGINT)
    daemon.fails(1, "gave up on the disk")


# The period.


@pytest.mark.parametrize("given, period", [({"checkpoint_every": 5}, None), ({"checkpoint_every_s": 7}, 7)])
def test_a_period_in_the_config_is_kept(make_job, given, period):
    job = make_job(paper.endless(**given))
    job.listening()
    assert job.status()["checkpoint_every_s"] == period


def test_the_period_is_a_hundred_times_what_a_save_took_from_training(make_job, validated):
    job, _, _ = with_hung_disk(make_job, paper.endless(**validated))
    job.goes_on()
    began = time.monotonic()
    checkpoint = job.dsctl("checkpoint")
    job.status_when(lambda status: status["detail"] == "saving a checkpoint")
    held = time.monotonic()
    job.status_when(lambda _: time.monotonic() > held + 1)
    revive_disk(job)
    checkpoint.exits(0)
    assert 100 <= job.status()["checkpoint_every_s"] <= min(100 * (time.monotonic() - began), 600)


@pytest.mark.heavy
@pytest.mark.long
def test_a_job_whose_saves_are_cheap_saves_after_30_seconds(make_job):
    job = make_job(paper.config(model={"ms_per_token": 0.2}, dsparam={"max_steps": paper.FOREVER}))
    Disk(job, "8m")
    began = time.monotonic()
    job.listening()
    job.worker()
    job.goes_on()
    assert job.status()["checkpoint_every_s"] == 30
    wait_until(lambda: len(job.checkpoints) > 1, "a second checkpoint")
    assert 30 < time.monotonic() - began < 60


# Logs and changes.


def test_lines_are_kept_until_there_is_room_and_no_checkpoint_gets_ahead_of_them(make_job, validated):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = paper.endless(checkpoint_every=10, **validated)
    job = make_job(config | {"tensorboard": {"enabled": True, "job_name": "j"}})
    disk = Disk(job, "8m")
    (job.home / "roomy").mkdir()
    (job.dir / "checkpoints").symlink_to(job.home / "roomy")
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    disk.fill()
    step = waits_for_disk(job, "No space left")["step"]
    status = job.status_when(lambda status: status["step"] > step + 100)
    assert job.checkpoints[-1] <= len(job.steps) < step + 50 and ".jsonl" in status["checkpoint_error"]
    disk.free()
    job.status_when(lambda later: later["checkpoint"] > status["step"] and not disk_wait(later))
    finish(job, daemon, worker)

    steps = list(range(1, len(job.steps) + 1))
    assert [score["step"] for score in job.scores] in (steps, steps[:-1])  # A stop cuts a validation short.
    charts = EventAccumulator(str(job.dir / "tensorboard/j"), size_guidance={"scalars": 0}).Reload()
    assert [point.value for point in charts.Scalars("Train/Samples/step")] == steps
    assert daemon.log.count("lines are kept") == 1


def test_tensorboard_s_own_disk_holds_nothing_up(make_job, tmp_path):
    board = {"enabled": True, "output_path": str(tmp_path / "board")}
    job = make_job(paper.endless(checkpoint_every=10) | {"tensorboard": board})
    Disk(job, "64k", tmp_path / "board").fill()
    daemon, worker = job.listening(), job.worker()
    assert not disk_wait(job.status_when(lambda status: (status["checkpoint"] or 0) >= 30))
    finish(job, daemon, worker)
    assert daemon.log.count("TensorBoard's events are kept") == 1


def test_a_log_that_is_rotated_by_truncation_goes_on_without_a_hole(make_job):
    job = make_job(paper.endless(checkpoint_every=10))
    daemon, _ = job.listening(), job.worker()
    job.status_when(lambda status: (status["checkpoint"] or 0) >= 20)
    job.dsctl("pause").exits(0)
    job.dsctl("checkpoint").exits(0)
    rotated = len(job.steps)
    os.truncate(job.dir / "steps.jsonl", 0)
    job.dsctl("resume").exits(0)
    job.goes_on()
    job.dsctl("stop").exits(0)
    daemon.exits(0)
    assert [line["step"] for line in job.steps] == list(range(rotated + 1, job.checkpoints[-1] + 1))


def test_training_waits_when_too_many_lines_are_kept(make_job):
    """A line has the ids of 200,000 samples, which take 1.3 MB."""
    config = paper.config(1, {"samples": 200_000}, {"max_steps": 18}, train_batch_size=200_000)
    job = make_job(config)
    disk, daemon = Disk(job, "32m"), job.listening()
    job.dsctl("pause").exits(0)
    worker = job.worker("--micro-batch=50000")
    job.status_when(lambda status: status["checkpoint"] == 0)
    disk.fill()
    job.dsctl("resume").exits(0)
    status = job.status_when(
        lambda status: status["detail"].startswith("waiting for the disk: training waits")
    )
    assert 10 < status["step"] <= 15
    later = waits_for_disk(job, "training waits", seconds=status["waits"][-1]["seconds"] + 1)
    assert later["step"] == status["step"]
    disk.free()
    worker.exits(0)
    assert daemon.exits(0).log.count("training waits") == 1
    assert [(step["step"], len(step["sample_ids"])) for step in job.steps] == [
        (step, 200_000) for step in range(1, 19)
    ]


def test_a_change_that_cannot_be_written_is_an_error_until_the_head_has_written_it(make_job):
    job, disk, daemon, _ = start(make_job, paper.endless())
    disk.fill()
    job.dsctl("set", "lr", "0.05").fails(1, "is in effect", "No space left")
    job.dsctl("pause").fails(1, "is in effect", "No space left")
    status = job.status()
    assert (status["state"], status["rates"]) == ("paused", [0.05]) and "changes.jsonl" in disk_wait(status)
    disk.free()
    job.status_when(lambda status: not disk_wait(status))
    daemon.kill()
    daemon.wait()
    lines = (job.dir / "changes.jsonl").read_text().splitlines()
    assert [json.loads(line)["value"] for line in lines] == [0.05, True]


# Descriptors.


def test_a_head_with_few_descriptors_keeps_workers_waiting_and_still_saves(make_job):
    job = make_job(paper.endless())
    head = job.listening("--shards=2")
    limits = resource.prlimit(head.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(head.pid, resource.RLIMIT_NOFILE, (64, limits[1]))
    workers = [job.worker() for _ in range(31)]
    head.says("must wait")
    shard = job.shard(1)
    job.goes_on()

    def waiting():
        return sum("raise its limit" in worker.log for worker in workers)

    job.status_when(lambda status: waiting() >= 31 - len(status["workers"]) > 10)
    job.dsctl("checkpoint").exits(0)
    job.dsctl("set", "lr", paper.LR).exits(0)
    job.start("dsctl", "--server", job.endpoint, "--key-file", job.dir / "job.key", "status").exits(0)
    assert "Too many open files" not in head.log and "lost" not in head.log

    resource.prlimit(head.pid, resource.RLIMIT_NOFILE, limits)
    job.status_when(lambda status: len(status["workers"]) == 31)
    finish(job, head, shard, *workers)
