import os

import pytest
import torch

pytest.register_assert_rewrite("rig", "fit", "paper", "pretrained", "scripted", "faulty", "ucx", "launched")
from rig import PREFIX, RIG_SETTINGS, ROOT, Job  # noqa: E402

# The programs must keep to loopback by themselves, so no setting of the user's may reach them. The rig's own
# settings stay, since each of pytest-xdist's processes reads them afresh.
for name in set(os.environ) - RIG_SETTINGS:
    if name.startswith(("UCX_", "DSPARAM_")):
        del os.environ[name]
os.environ["DSPARAM_LIBRARY"] = str(PREFIX / "lib/libdsparam.so")
os.environ["PYTHONPATH"] = f"{ROOT}/worker/python:{ROOT}/tests/e2e"
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Where PyTorch is to keep a model."""
    if request.param == "cuda" and not torch.cuda.device_count():
        pytest.skip("PyTorch finds no GPU")
    return request.param


@pytest.fixture
def make_job(tmp_path):
    jobs = []

    def make(config, name=None):
        jobs.append(Job(tmp_path / (name or str(len(jobs))), config))
        return jobs[-1]

    yield make
    for job in jobs:
        for process in job.processes:
            process.kill()
    for job in jobs:
        job.close()
