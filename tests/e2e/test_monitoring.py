"""Metrics, TensorBoard's events and the log, each read by the tool that it is for."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import paper
import pytest
from rig import PATIENCE_S, ROOT, lacking, wait_until
from scripted import Worker, constant, sgd

SCRAPE = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


def check_metrics(text):
    """Returns the samples, by their name and labels."""
    found = subprocess.run([ROOT / "tests/promtool"], capture_output=True, text=True, check=False)
    if found.returncode != 0:
        lacking(f"promtool: {found.stderr}")
    subprocess.run([found.stdout.strip(), "check", "metrics"], input=text.encode(), check=True)
    samples = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    return {name: float(value) for name, value in samples}


def serving(job):
    daemon = job.listening("--metrics=127.0.0.1:0")
    return daemon, ("127.0.0.1", int(re.search(r"http://127.0.0.1:(\d+)/metrics", daemon.log)[1]))


def fetch(address, request=SCRAPE):
    with socket.create_connection(address, PATIENCE_S) as client, client.makefile("rb") as reply:
        client.sendall(request)
        head, body = reply.read().split(b"\r\n\r\n", 1)
    assert b"Content-Length: %d" % len(body) in head.split(b"\r\n")
    return int(head.split()[1]), body.decode()


def test_metrics_agree_with_the_job(make_job):
    job = make_job(sgd(2, steps=3))
    _, address = serving(job)
    assert check_metrics(fetch(address)[1])['dsparam_state{state="waiting"}'] == 1
    with Worker(job, "w").declare({"p": 1}).join([5] * 8, max_tokens=10) as worker:
        worker.next()
        worker.report(2, loss_sum=3)
        worker.next()
        wait_until(lambda: "dsparam_loss 1.5" in fetch(address)[1], "the first step")
        metrics = check_metrics(job.dsctl("metrics").exits(0).out)
        clock = "dsparam_seconds_since_step"
        assert metrics[clock] > 0 and check_metrics(fetch(address)[1]) | {clock: metrics[clock]} == metrics
        worker.report(2)
        worker.run(constant)
    assert metrics == metrics | {
        'dsparam_state{state="running"}': 1,
        "dsparam_step": 1,
        "dsparam_trained_tokens": 10,
        "dsparam_workers": 1,
        'dsparam_worker_tokens_total{worker="w"}': 10,
        'dsparam_worker_share_ratio{worker="w"}': 1,
        'dsparam_worker_awaited{worker="w"}': 1,
    }
    assert check_metrics(job.dsctl("metrics").exits(0).out)['dsparam_state{state="finished"}'] == 1


def test_the_listener_outlasts_bad_clients(make_job):
    job = make_job(paper.endless())
    daemon, address = serving(job)
    job.worker()
    job.goes_on()
    for request, code in [
        (SCRAPE.replace(b"/metrics", b"/"), 404),
        (SCRAPE.replace(b"GET", b"POST"), 405),
        (SCRAPE.replace(b"HTTP/1.1", b"nonsense"), 400),
        (b"GET /".ljust(8192, b"x"), 414),
        (b"GET /metrics HTTP/1.1\r\nHost: x\r\nCookie: ".ljust(8192, b"x"), 431),
        (b"GET /metrics?a=b HTTP/1.0\n\n", 200),
    ]:
        assert fetch(address, request)[0] == code
    with socket.create_connection(address, PATIENCE_S) as client:
        client.sendall(b"\x16\x03\x01\x00\xff\n\n")  # What is not HTTP at all gets no reply.
        assert client.recv(1) == b""

    descriptors = len(os.listdir(f"/proc/{daemon.pid}/fd"))
    with contextlib.ExitStack() as idlers:
        for i in range(300):
            idlers.enter_context(socket.create_connection(address)).sendall(SCRAPE[: i % (len(SCRAPE) + 1)])
        began = time.monotonic()
        assert fetch(address)[0] == 200
        assert time.monotonic() - began < 10  # It has not waited for the idlers to time out.
        assert len(os.listdir(f"/proc/{daemon.pid}/fd")) <= descriptors + 40
        job.goes_on()
        make_job(paper.config()).daemon(f"--metrics={address[0]}:{address[1]}").fails(1, "already in use")
        job.dsctl("stop").exits(0)
        daemon.exits(0)
    job.daemon("--metrics=nonsense").fails(2, "--metrics")


def test_the_listeners_thread_takes_no_signal(make_job):
    daemon, _ = serving(make_job(paper.config()))

    def listeners():
        threads = [path.read_text() for path in Path(f"/proc/{daemon.pid}/task").glob("*/status")]
        return [status for status in threads if status.startswith("Name:\tMHD")]

    [status] = wait_until(listeners, "libmicrohttpd's thread")
    blocked = int(re.search(r"SigBlk:\t(\w+)", status)[1], 16)
    assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))


def test_dsrun_has_its_head_serve_them(make_job):
    job = make_job(paper.endless())
    run = job.dsrun("--metrics=127.0.0.1:0")
    run.says("listening on")
    code, text = fetch(("127.0.0.1", int(re.search(r":(\d+)/metrics", run.log)[1])))
    assert code == 200 and check_metrics(text)
    job.dsrun("--join", "--metrics=127.0.0.1:0").fails(2, "takes no", "--metrics")
    job.dsctl("stop").exits(0)
    run.exits(0)


def test_names_stay_plain_text_everywhere(make_job):
    name = os.fsdecode('"a\\\n\x1b[2J\u202e模型'.encode() + b"\xff")
    shown = '"a\\\\x0a\\x1b[2J\\xe2\\x80\\xae模型\\xff'
    job = make_job(paper.endless())
    daemon = job.listening("--log-level=debug")
    workers = [job.worker("--name", name), job.worker("--name", "x" * 50)]
    job.status_when(lambda status: {w["name"] for w in status["workers"]} == {shown, "x" * 50})
    job.dsctl("set", f"workers.{name}.micro_batch", "1").exits(0)
    job.goes_on()

    label = json.dumps(shown, ensure_ascii=False)
    assert (
        check_metrics(job.dsctl("metrics").exits(0).out)[f"dsparam_worker_max_samples{{worker={label}}}"] == 1
    )
    table = job.dsctl("status").exits(0).out
    assert f"{shown}{' ' * (52 - len(shown) - 2)}{socket.gethostname()}" in table  # Two characters are wide.
    top = job.dsctl("top").exits(0).out
    job.dsctl("drain", name).exits(0)
    workers[0].exits(0)
    job.dsctl("stop").exits(0)
    assert shown in daemon.log and shown[:10] in top and any(shown in step["workers"] for step in job.steps)
    for text in (daemon.log, workers[0].log, table, top):
        assert text.replace("\n", "").isprintable()
    assert all(re.match(r"\d\d:\d\d:\d\d ", line) for line in (daemon.log + workers[0].log).splitlines())


def test_log_levels(make_job):
    def log(*args, **options):
        return make_job(paper.config(train_micro_batch_size_per_gpu=3)).dsrun(*args, **options).exits(0).log

    warnings = log("--log-level=warning", env={"DSPARAM_LOG_LEVEL": "debug"}).splitlines()
    assert warnings and all(": warning: " in line for line in warnings)
    assert log(env={"DSPARAM_LOG_LEVEL": "ERROR"}) == ""
    assert "debug: step 20 took" in log("--log-level", "debug")
    job = make_job(paper.config())
    job.worker("--log-level=loud").fails(2, "--log-level takes", "'loud'")
    job.daemon(env={"DSPARAM_LOG_LEVEL": "3"}).fails(2, "DSPARAM_LOG_LEVEL takes")


@pytest.mark.heavy
def test_tensorboard_has_each_step_once_after_a_rollback_and_a_resume(make_job, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    data, _ = paper.uneven_data(tmp_path)
    config = paper.endless(
        checkpoint_every=0, eval_every=4, data=data | {"validation": {"held": data["train"]}}
    )
    job = make_job(config | {"tensorboard": {"enabled": True, "output_path": "runs", "job_name": "é 1"}})
    head, shard = job.sharded(2)
    job.worker()
    job.status_when(lambda status: status["step"] > 4)
    job.dsctl("checkpoint").exits(0)
    job.goes_on()
    shard.kill()
    head.says("resuming after")
    job.shard(1)
    job.goes_on()
    head.kill()
    head.wait()
    job.listening("--shards=2")
    job.goes_on()
    job.dsctl("stop").exits(0)

    assert len(list(job.home.glob("runs/é 1/events.out.tfevents.*"))) == 2
    reader = EventAccumulator(str(job.home / "runs/é 1"), size_guidance={"tensors": 0}).Reload()
    samples = np.cumsum([0] + [step["samples"] for step in job.steps])
    for tag, lines, field in [
        ("Train/Samples/train_loss", job.steps, "loss"),
        ("Train/Samples/lr", job.steps, "lr"),
        ("Eval/Samples/held/loss", job.scores, "loss"),
    ]:
        points = [(event.step, make_ndarray(event.tensor_proto)) for event in reader.Tensors(tag)]
        assert points == [(samples[line["step"]], np.float32(line[field])) for line in lines]


def test_a_job_trains_without_the_events_that_it_cannot_write(make_job):
    job = make_job(paper.config(tensorboard={"enabled": True, "output_path": "config.json"})).train([])
    assert "TensorBoard will get no events" in job.processes[0].log
    paper.check(job)
