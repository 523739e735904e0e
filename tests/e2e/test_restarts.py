"""What dsrun restarts, how often and how soon; and what it leaves alone."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import time

import paper
import pytest
from rig import PROGRAMS, is_running, wait_until
from scripted import Worker, constant, sgd
from test_cuda import emulated

GRACE_S = 5  # dsrun's.


def training(job, *args):
    run = job.dsrun(*args)
    run.says("dsrun: step")
    return run


def status_of_head(job, run, number):
    wait_until(lambda: run.log.count("listening on") >= number or run.poll() is not None, "the next head")
    return job.status_when(lambda status: status["state"] == "running")


def shown_step(run):
    return int(re.findall(r"dsrun: step (\d+)", run.log)[-1])


def finish(job, run):
    job.goes_on()
    job.dsctl("stop").exits(0)
    run.exits(0)
    paper.check(job)


@pytest.mark.parametrize("shard, name, times", [(0, "dsparamd", 2), (1, "shard 1", 4)])
def test_progress_refills_a_daemon_s_restarts(make_job, shard, name, times):
    job = make_job(paper.endless(checkpoint_every=20))
    run = training(job, "--shards=2", "--restarts=1")
    workers = [worker["pid"] for worker in job.status()["workers"]]
    for kills in range(1, times + 1):
        status = job.status()
        job.kill(status["daemons"][shard]["pid"])
        wait_until(lambda kills=kills: run.log.count("resuming after") == kills or run.poll(), "a rollback")
        status_of_head(job, run, 1 if shard else kills + 1)
        wait_until(lambda before=status: shown_step(run) > before["step"] + 100, "dsrun to see progress")
    assert run.log.count(f"{name} was killed by signal 9; restart 1 of 1") == times
    assert [worker["pid"] for worker in job.status()["workers"]] == workers
    finish(job, run)


@pytest.mark.parametrize("shard, name", [(0, "dsparamd"), (1, "shard 1")])
def test_a_daemon_that_dies_at_the_same_step_each_time_ends_the_run(make_job, shard, name):
    job = make_job(sgd(1, steps=9, checkpoint_every=0))
    run = job.dsrun("--shards=2", "--restarts=2", "--", "sleep", "1000")
    for life in range(3):
        wait_until(lambda life=life: run.log.count("resuming after") >= life, "a rollback")
        with Worker(job).declare({"p": 99}).join([1] * 9) as worker:
            while (batch := worker.next())[0] <= 3:
                worker.report(*constant(worker, *batch))
            run.says("dsrun: step 3")
            daemons = [daemon["pid"] for daemon in job.status()["daemons"]]
            job.kill(daemons[shard])
    run.exits(1)
    assert re.findall(rf"{name} was killed by signal 9(.*)", run.log) == [
        "; restart 1 of 2",
        "; restart 2 of 2",
        "",
    ]
    assert not any(map(is_running, daemons))


def test_a_worker_that_crashes_in_a_loop_waits_longer_each_time_unless_it_is_needed(make_job):
    job = make_job(paper.endless())
    script = '[ $DSPARAM_WORKER_NAME = worker-1 -a -e "$1" ] && date +%s.%N && exit 3; exec "$0" --device=cpu'
    broken = job.home / "broken"
    run = training(job, "--workers=2", "--", "sh", "-c", script, PROGRAMS / "dsworker", broken)
    pids = {worker["name"]: worker["pid"] for worker in job.status()["workers"]}
    broken.touch()
    job.kill(pids["worker-1"])
    run.says("within 8s")  # That is its fifth restart, of a budget of three.
    starts = [float(line) for line in run.out.split()]
    assert len(starts) == 4 and all(starts[i + 1] - starts[i] >= 2**i for i in range(3))

    broken.unlink()
    job.kill(pids["worker-0"], signal.SIGTERM)  # It is drained, and not restarted.
    job.status_when(lambda status: [worker["name"] for worker in status["workers"]] == ["worker-1"])
    assert time.time() < starts[-1] + 8
    finish(job, run)


def test_a_worker_that_never_came_back_does_not_fail_the_finished_job(make_job):
    job = make_job(paper.endless())
    script = '[ -e "$1" ] || exec "$0" --device=cpu; until [ -e "$2" ]; do sleep 0.05; done; exit 3'
    files = (job.home / "broken", job.dir / "status.json")
    run = training(job, "--workers=2", "--", "sh", "-c", script, PROGRAMS / "dsworker", *files)
    files[0].touch()
    job.kill(job.status()["workers"][0]["pid"])
    run.says("restart 1")
    finish(job, run)


def test_a_frozen_head_is_replaced_at_no_cost_to_the_workers(make_job):
    job = make_job(paper.endless(worker_timeout_s=1, reconnect_timeout_s=0.2))
    run = training(job, "--shards=2", "--restarts=1")
    head = job.status()["pid"]
    job.kill(head, signal.SIGSTOP)
    frozen_s = time.monotonic()
    run.says("dsparamd has not answered for")
    assert time.monotonic() - frozen_s > GRACE_S
    assert status_of_head(job, run, 2)["pid"] != head and not is_running(head)
    finish(job, run)
    assert re.findall(r"warning: (.*); restart", run.log) == ["dsparamd was killed by signal 9"]


def test_a_head_whose_socket_is_lost_is_not_frozen(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    run = training(job, "--restarts=0", "--control", job.home / "elsewhere.sock")
    (job.home / "elsewhere.sock").unlink()
    time.sleep(1 + GRACE_S + 1.5)  # That nothing happens for so long is what is tested.
    job.dsctl("stop").exits(0)
    run.exits(0)
    paper.check(job)
    assert "killed" not in run.log


def test_a_hung_worker_that_is_evicted_is_not_started_again(make_job):
    job = make_job(paper.endless())
    run = training(job, "--workers=2")
    hung = job.status_when(lambda status: len(status["workers"]) == 2)["workers"][1]
    job.kill(hung["pid"], signal.SIGSTOP)
    job.dsctl("evict", hung["name"]).exits(0)
    assert job.status()["evicted"] == [{key: hung[key] for key in ("name", "host", "pid")}]
    run.says("is left out; the other 1 go on")
    finish(job, run)
    assert "restart" not in run.log


def test_neither_a_short_pause_of_the_head_nor_a_suspension_of_everything_is_a_fault(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    run = training(job, "--restarts=0")
    status = job.status()
    head, worker = status["pid"], status["workers"][0]["pid"]
    for pid in (run.pid, head, worker):
        job.kill(pid, signal.SIGSTOP)
    time.sleep(1 + GRACE_S + 0.5)  # The length of the suspension is what is tested.
    run.send_signal(signal.SIGCONT)
    time.sleep(1.5)  # The head wakes later, so that dsrun misses an answer.
    for pid in (head, worker):
        job.kill(pid, signal.SIGCONT)
    finish(job, run)
    assert "killed" not in run.log


def with_stand_in(job, script, *args):
    """dsrun takes the dsparamd that lies beside it: here a script, in which $REAL is the real one."""
    shutil.copy(PROGRAMS / "dsrun", job.home)
    (job.home / "dsparamd").write_text(f"#!/usr/bin/env bash\ncd {job.home}\n{script}")
    (job.home / "dsparamd").chmod(0o755)
    options = ["--job-dir", job.dir, "--config", job.config, "--device=cpu", *args]
    env = {"REAL": str(PROGRAMS / "dsparamd"), "PATH": f"{PROGRAMS}:{os.environ['PATH']}"}
    run = job.start(job.home / "dsrun", *options, env=env)
    run.says("dsrun: step")
    return run


@pytest.mark.heavy
def test_a_new_head_may_take_long_to_start_as_long_as_it_works(make_job):
    job = make_job(paper.endless(worker_timeout_s=1))
    script = """echo >>starts
        case $(wc -l <starts) in
        2) kill -STOP $$ ;;
        3) while ((SECONDS < 9)); do sleep 0.2; done ;;
        esac
        exec "$REAL" "$@" """
    run = with_stand_in(job, script)
    job.kill(job.status()["pid"])
    status_of_head(job, run, 2)
    finish(job, run)
    assert run.log.count("has not answered") == 1 and (job.home / "starts").read_text() == "\n" * 3


def test_a_shard_server_that_exits_1_is_restarted(make_job):
    job = make_job(paper.endless())
    run = with_stand_in(
        job, '[[ $* == *--shard=1 ]] || exec "$REAL" "$@"; "$REAL" "$@" || exit 1', "--shards=2"
    )
    job.kill(job.status()["daemons"][1]["pid"])
    run.says("shard 1 exited with status 1; restart 1 of 3")
    finish(job, run)


@pytest.mark.heavy
def test_a_job_outlives_the_failure_of_its_head_s_gpu(make_job):
    job = make_job(paper.config())
    script = f"""export DSPARAM_CUDA_MODULE={emulated()["DSPARAM_CUDA_MODULE"]}
        mkdir failed 2>/dev/null && export DSPARAM_EMULATED_QUIRK=no-downloads
        exec "$REAL" "$@" --device=cuda"""
    run = with_stand_in(job, script).exits(0)
    assert run.log.count("the device of dsparamd has failed; restart 1 of 3") == 1 and len(job.steps) == 20
    paper.check(job)


# A head whose status is the file `says`. On SIGUSR1 it ends as one whose device has failed.
FAKE_HEAD = """
import contextlib, json, os, pathlib, signal, socket, sys
def status(**more):
    return json.dumps(json.loads(pathlib.Path("says").read_text()) | {"pid": os.getpid()} | more) + "\\n"
def fail(*_):
    pathlib.Path("job/status.json").write_text(status(state="waiting", device_error="it fell off the bus"))
    os._exit(75)
def end(*_):
    os.write(2, b"waiting on\\n") if "disk" in status() else os._exit(75)
signal.signal(signal.SIGUSR1, fail)
signal.signal(signal.SIGTERM, end)
os.makedirs("job", exist_ok=True)
for name in ("status.json", "control.sock"):
    pathlib.Path("job", name).unlink(missing_ok=True)
with socket.create_server("job/control.sock", family=socket.AF_UNIX) as server:
    print("listening on", flush=True, file=sys.stderr)
    while client := server.accept()[0]:
        with client, contextlib.suppress(OSError):
            client.recv(999)
            client.sendall(status().encode())
"""


def with_fake_head(job, *args):
    (job.home / "head.py").write_text(FAKE_HEAD)
    say(job)
    return with_stand_in(
        job, f"exec {sys.executable} head.py", *args, "--", "sh", "-c", "echo $$; exec sleep 1000"
    )


def say(job, **fields):
    status = {"state": "running", "step": 1, "worker_timeout_s": 60, "device_error": None} | fields
    (job.home / "draft").write_text(json.dumps(status))
    (job.home / "draft").rename(job.home / "says")


def test_a_head_whose_device_fails_is_restarted_within_the_budget(make_job):
    job = make_job({})
    run = with_fake_head(job, "--restarts=1")
    for number in (1, 2):
        job.kill(status_of_head(job, run, number)["pid"], signal.SIGUSR1)
    assert re.findall(r"(\w+ \w+|warning): the device of dsparamd has failed(.*)", run.exits(1).log) == [
        ("warning", "; restart 1 of 1"),
        ("giving up", ""),
    ]


def test_only_sigint_gives_up_a_head_that_waits_for_its_disk(make_job):
    job = make_job({})
    run = with_fake_head(job)
    say(job, step=2, waits=[{"for": "disk"}])
    run.says("dsrun: step 2")
    for times in (1, 2):
        run.terminate()
        wait_until(lambda times=times: run.log.count("waiting on") == times or run.poll(), "the signal")
    assert run.poll() is None
    run.send_signal(signal.SIGINT)
    assert "dsparamd was killed by signal 9" in run.exits(1).log


def test_a_head_that_exits_75_for_a_signal_is_not_restarted(make_job):
    job = make_job(paper.endless())
    run = training(job)
    job.kill(job.status()["pid"], signal.SIGTERM)
    assert "restart" not in run.exits(75).log


@pytest.mark.heavy
def test_a_worker_that_the_head_keeps_waiting_is_not_taken_for_hung(make_job):
    job = make_job({})
    run = with_fake_head(job, "--workers=2", "--restarts=0")
    waiting, hung = (
        {"host": socket.gethostname(), "pid": int(pid)}
        for pid in wait_until(lambda: run.out.count("\n") == 2 and run.out.split(), "the workers")
    )
    say(job, step=2, workers=[waiting, hung])
    run.says("dsrun: step 2")
    say(job, step=2, joining=[waiting])
    run.says("was killed by signal 9")
    say(job, step=3, joining=[waiting])
    run.says("dsrun: step 3")
    assert is_running(waiting["pid"]) and not is_running(hung["pid"])
    run.terminate()
    assert run.exits(75).log.count("was killed") == 1
