import os

import pytest

pytest.register_assert_rewrite("rig", "paper")
from installed import Installed  # noqa: E402
from rig import RIG_SETTINGS, Job  # noqa: E402

for name in set(os.environ) - RIG_SETTINGS:
    if name.startswith(("UCX_", "DSPARAM_")) or name in ("PYTHONPATH", "LD_LIBRARY_PATH"):
        del os.environ[name]


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("venv"))


@pytest.fixture
def make_job(tmp_path):
    jobs = []

    def make(config, env=None):
        jobs.append(Job(tmp_path / str(len(jobs)), config, env))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
