import os

import pytest

pytest.register_assert_rewrite("rig", "fit", "paper", "pretrained", "scripted", "faulty", "ucx", "launched")
import torch_gpus  # noqa: E402
from rig import PREFIX, RIG_SETTINGS, ROOT, Job  # noqa: E402

# The programs must keep to loopback by themselves, so no setting of the user's may reach them. The rig's own
# settings stay, since each of pytest-xdist's processes reads them afresh.
for name in set(os.environ) - RIG_SETTINGS:
    if name.startswith(("UCX_", "DSPARAM_")):
        del os.environ[name]
os.environ["DSPARAM_LIBRARY"] = str(PREFIX / "lib/libdsparam.so")
os.environ["PYTHONPATH"] = f"{ROOT}/worker/python:{ROOT}/tests/e2e:{torch_gpus.PACKAGE}"
os.environ["OMP_NUM_THREADS"] = "1"

HAS_GPU = torch_gpus.has_real_gpu()
if not HAS_GPU and torch_gpus.is_possible():
    os.environ["DSPARAM_FORKS_RUNTIME"] = str(torch_gpus.RUNTIME)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.pytorch_on_gpu)])
def device(request):
    """Where PyTorch is to keep a model."""
    return request.param


def pytest_addoption(parser):
    parser.addoption("--emulate-all", action="store_true", help="run every case for CUDA, and not a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(*ids): without --emulate-all, the only emulated cases to run")
    config.addinivalue_line("markers", "pytorch_on_gpu: without a real GPU, its jobs get an emulated one")


def is_emulated(item):
    return not HAS_GPU and item.get_closest_marker("pytorch_on_gpu")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    """All the emulated cases would take too long for CI, so it runs those that a test's `sample` names."""
    cases = yield
    emulated = [case for case in cases if is_emulated(case)] if isinstance(cases, list) else []
    if not emulated:
        return cases
    mark = emulated[0].get_closest_marker("sample")
    named = {case.name.partition("[")[2][:-1]: case for case in emulated}
    chosen = emulated if collector.config.option.emulate_all or not mark else [named[id] for id in mark.args]
    for case in chosen:
        case.add_marker("heavy")
    return [case for case in cases if case in chosen or case not in emulated]


@pytest.fixture
def make_job(tmp_path, request):
    jobs, usual = [], torch_gpus.environment() if is_emulated(request.node) else {}

    def make(config, name=None, env=None):
        jobs.append(Job(tmp_path / (name or str(len(jobs))), config, usual | (env or {})))
        return jobs[-1]

    yield make
    for job in jobs:
        for process in job.processes:
            process.kill()
    for job in jobs:
        job.close()
