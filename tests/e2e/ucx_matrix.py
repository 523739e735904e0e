"""What tests/ucx-matrix runs under each version of UCX. It takes too long for CI."""

import ctypes
import os
from pathlib import Path

import dsparam
import paper
import pytest
import torch
from hosts import hosts
from ucx import MESSAGES, PARAMETERS, kill_config, survives_kills, ucx

VERSION, VERSIONS = os.environ["MATRIX_VERSION"], os.environ["MATRIX_VERSIONS"].split()
SAMPLES, LENGTH = 100_000, 128
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000


class Targets(torch.utils.data.Dataset):
    """Those of the synthetic model. Each comes with the process that loaded it."""

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index % 61 / 64, os.getpid()


def move_to(host):
    """As `ip netns exec` does, but without a new interpreter."""
    libc = ctypes.CDLL(None)
    assert libc.setns(os.open(f"/run/netns/{host}", os.O_RDONLY), CLONE_NEWNET) == 0
    assert libc.unshare(CLONE_NEWNS) == 0
    assert os.system("mount --make-rprivate / && mount -t sysfs none /sys") == 0


def pytorch_worker(job_dir, host, name):
    move_to(host)
    os.environ.update(MESSAGES, DSPARAM_WORKER_NAME=name)
    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.arange(PARAMETERS) % 251 / 128 - 1)
    engine = dsparam.initialize(model, job_dir=job_dir, micro_batch=4)
    loader = engine.loader(Targets(), [LENGTH] * SAMPLES, num_workers=2, multiprocessing_context="fork")
    for targets, loaders in loader:
        assert os.getpid() not in loaders
        # The mean of the samples' losses, in one pass over the weights.
        loss = (model.weight.double() - targets.mean()).square().sum() + PARAMETERS * targets.var(
            correction=0
        )
        engine.backward(loss / 2, weight=LENGTH * len(targets))
        engine.step()
    engine.finish()


@pytest.fixture(scope="module")
def two_hosts():
    with hosts(2) as made:
        yield made


def head_on(job, host):
    return lambda: job.listening("--listen", f"{host.address}:7000", under=host.enter, env=ucx(VERSION))


def test_kills_of_pytorch_workers_that_have_forked_and_of_their_head(make_job, two_hosts):
    job, (near, far) = make_job(kill_config()), two_hosts
    survives_kills(
        job, head_on(job, near), lambda name: job.fork(pytorch_worker, job.dir, far.name, name), [VERSION] * 2
    )


@pytest.mark.parametrize("other", VERSIONS)
def test_workers_of_any_version_over_a_network(make_job, two_hosts, other):
    job, (near, far) = make_job(kill_config()), two_hosts
    options = {"under": far.enter, "env": ucx(other) | MESSAGES}
    survives_kills(
        job, head_on(job, near), lambda name: job.worker("--name", name, **options), (VERSION, other), 2, 1
    )


@pytest.mark.parametrize("other", VERSIONS)
def test_over_loopback_they_work_or_are_refused_by_name(make_job, other):
    job, env = make_job(kill_config()), ucx(other) | MESSAGES
    minors = [int(version.split(".")[1]) for version in (VERSION, other)]
    if 20 in minors or min(minors) < 22 <= max(minors):
        job.listening()
        job.worker(env=env).fails(1, f"UCX 1.{max(minors)}", "over loopback")
    else:
        survives_kills(
            job, job.listening, lambda name: job.worker("--name", name, env=env), (VERSION, other), 2, 1
        )


def test_workers_in_place_need_no_dev_shm(make_job):
    job = make_job(paper.endless())
    daemon, worker = job.listening(), job.worker()
    job.goes_on()
    for process in (daemon, worker):
        maps = Path(f"/proc/{process.pid}/maps").read_text()
        assert "libucp" in maps and "/dev/shm" not in maps and "/SYSV" not in maps
