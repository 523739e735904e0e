"""`pip install` from git into a new environment, with the system's libraries; and what the package says of
itself. tests/wheel has the tests of the self-contained wheel."""

import os
import re
import shutil
import subprocess
import sysconfig
import venv

import dsparam
import paper
import pytest
from releases import example_dirs
from rig import ROOT, lacking

QUICKLY = ["--config-settings=setup-args=-Dcuda=disabled", "--config-settings=setup-args=-Doptimization=0"]


class Environment:
    """It borrows PyTorch from ours, and nothing of dsparam's."""

    def __init__(self, home):
        venv.create(home)
        self.bin = home / "bin"
        [self.packages] = home.glob("lib/python*/site-packages")
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.variables = {"PATH": f"{self.bin}:{os.environ['PATH']}", "PYTHONPATH": "", "DSPARAM_LIBRARY": ""}

    def pip(self, *args):
        subprocess.run(
            [self.bin / "python", "-m", "pip", "--quiet", *args], env=os.environ | self.variables, check=True
        )

    def run_example(self, job, example, *options, args=()):
        command = [
            f"--config={example}.json",
            "--workers=2",
            *options,
            "--",
            "python",
            f"{example}.py",
            *args,
        ]
        return job.start(
            self.bin / "dsrun", "--job-dir", job.dir, *command, env=self.variables, cwd=job.home
        ).exits(0)


def commit_the_tree(repository):
    if not shutil.which("git"):
        lacking("git")
    git = ["git", "--git-dir", repository, "-c", "user.name=test", "-c", "user.email=test@invalid"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--message=The tree as it is"]):
        subprocess.run([*git, "--work-tree", ROOT, *command], cwd=ROOT, check=True)
    return f"git+file://{repository}"


def check_two_resolutions(environment, make_job):
    for examples in example_dirs("two_resolutions", "fashion"):
        job = make_job({})
        environment.run_example(job, examples / "two_resolutions", "--set=dsparam.max_steps=30")
        assert [(step["samples"], step["micro_steps"]) for step in job.steps] == [(20, 4)] * 30
        assert sum(step["loss"] for step in job.steps[-5:]) < sum(step["loss"] for step in job.steps[:5])


def check_early_stopping(environment, make_job):
    for examples in example_dirs("validate_each_epoch", "fashion"):
        job = make_job({})
        epochs = environment.run_example(
            job, examples / "validate_each_epoch", args=["1280"]
        ).out.splitlines()
        assert 4 <= len(epochs) < 100 and len(job.steps) == 10 * len(epochs)
        assert [f"{step['lr']:.2g}" for step in job.steps[::10]] == [line.split()[-1] for line in epochs]
        assert job.steps[-1]["lr"] < job.steps[0]["lr"] / 10


def check_the_installed_tree(environment, job):
    def start(program, *args):
        return job.start(environment.bin / program, *args, env=environment.variables, cwd=job.home).exits(0)

    assert "Usage" in start("dsworker", "--help").out
    assert start("dsctl", "--version").out == f"dsctl {dsparam.version()}\n{dsparam.ucx_version()}\n"
    assert start("python", "-c", "import dsparam; print(dsparam.__version__)").out.split() == [
        dsparam.version()
    ]
    assert os.access(environment.packages / "dsparam/native/share/dsparam/submit", os.X_OK)


def check_missing_libraries(environment, job):
    (job.home / "libmicrohttpd.so.12").touch()
    broken = environment.variables | {"LD_LIBRARY_PATH": str(job.home)}
    job.start(environment.bin / "dsparamd", env=broken).fails(1, "install the package libmicrohttpd12")

    library = environment.packages / "dsparam/native/lib/libdsparam.so.0"
    library.write_bytes(library.read_bytes().replace(b"libuv.so.1\0", b"libuv.so.9\0"))
    job.start(environment.bin / "dsctl", env=environment.variables).fails(1, "install the package libuv1")


@pytest.mark.heavy
def test_a_git_url_installs_runs_the_examples_and_names_a_missing_library(make_job, tmp_path):
    """It is one test, since each process that ran a part of it would have to build the package."""
    environment = Environment(tmp_path / "venv")
    environment.pip("install", *QUICKLY, commit_the_tree(tmp_path / "dsparam.git"))
    check_the_installed_tree(environment, make_job({}))
    check_two_resolutions(environment, make_job)
    check_early_stopping(environment, make_job)
    check_missing_libraries(environment, make_job({}))


@pytest.mark.heavy
def test_a_checkout_has_its_librarys_version_and_the_systems_ucx():
    assert dsparam.__version__ == dsparam.version()
    assert re.fullmatch(r"UCX 1\.\d+\.\d+ \(system\) in /.+", dsparam.ucx_version())


@pytest.mark.parametrize(
    "choice, why", [("rdma", "takes system or bundled, not 'rdma'"), ("bundled", "only the wheel has a UCX")]
)
def test_a_ucx_that_this_build_lacks_is_refused_by_name(make_job, choice, why):
    make_job(paper.config()).daemon(env={"DSPARAM_UCX": choice}).fails(2, "DSPARAM_UCX", why)
