"""Each of the other bundled libraries at its work."""

import http.client
import re
import socket
import time

import numpy as np
import paper
import pytest
from PIL import Image
from rig import PATIENCE_S


def test_the_layers_pass_their_self_test_on_the_trimmed_openblas(wheel, make_job):
    make_job({}).start(wheel.bin / "dsworker", "--self-test", "--device=cpu").exits(0)


def test_a_model_learns_from_png_and_jpeg(wheel, make_job, tmp_path):
    for name, shade in (("dark", 20), ("light", 230)):
        (tmp_path / "images" / name).mkdir(parents=True)
        for suffix in ("png", "jpg"):
            Image.fromarray(np.full((8, 8, 3), shade, np.uint8)).save(tmp_path / f"images/{name}/a.{suffix}")
    model = {"type": "vit", "patch_size": 4, "n_layer": 1, "n_embd": 16, "n_head": 2}
    dsparam = {"max_steps": 40, "model": model, "data": {"train": str(tmp_path / "images")}}
    optimizer = {"type": "AdamW", "params": {"lr": 0.01}}
    job = make_job({"train_batch_size": 4, "optimizer": optimizer, "dsparam": dsparam})
    wheel.dsrun(job).exits(0)
    assert job.steps[-1]["loss"] < job.steps[0]["loss"] / 2


def test_metrics_are_served_and_a_guest_works_over_tls(wheel, make_job):
    job = make_job(paper.endless())
    options = ["--job-dir", job.dir, "--config", job.config, "--device=cpu", "--metrics=127.0.0.1:0"]
    daemon = job.start(wheel.bin / "dsparamd", *options)
    daemon.says("listening on")
    host = job.start(wheel.bin / "dsworker", "--job-dir", job.dir, "--device=cpu", "--threads=1")
    invitation = job.start(wheel.bin / "dsctl", "--job-dir", job.dir, "invite", "ann").exits(0).out.strip()
    env = {"DSPARAM_INVITATION": invitation}
    guest = job.start(wheel.bin / "dsworker", "--device=cpu", "--threads=1", env=env)
    job.status_when(lambda status: len(status["workers"]) == 2)
    job.goes_on()

    client = http.client.HTTPConnection(re.search(r"http://(\S+)/metrics", daemon.log)[1])
    client.request("GET", "/metrics")
    assert b'dsparam_state{state="running"} 1' in client.getresponse().read()
    job.start(wheel.bin / "dsctl", "--job-dir", job.dir, "stop").exits(0)
    for process in (daemon, host, guest):
        process.exits(0)
    paper.check(job)


def test_a_worker_reports_to_systemd_at_its_pace_without_a_newer_glibc(wheel, make_job):
    job = make_job(paper.config())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")
        manager.settimeout(PATIENCE_S)
        env = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "300000"}
        started = time.monotonic()
        worker = job.start(wheel.bin / "dsworker", "--job-dir", job.dir, "--device=cpu", env=env)
        assert all(b"WATCHDOG=1" in manager.recv(1024) for _ in range(11))
        assert time.monotonic() - started >= 1
        job.start(wheel.bin / "dsparamd", "--job-dir", job.dir, "--config", job.config, "--device=cpu")
        while b"STOPPING=1" not in manager.recv(1024):
            pass
    worker.exits(0)


def test_without_a_driver_the_cuda_module_loads_and_says_so(wheel, make_job):
    worker = make_job({}).start(wheel.bin / "dsworker", "--self-test", "--device=cuda")
    if worker.wait(PATIENCE_S) == 0:
        pytest.skip("this machine has a GPU")
    worker.fails(1, "no NVIDIA driver is installed")
