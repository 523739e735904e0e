"""`pip install`, from a wheel and from git, into a new environment. Each then runs an example with its own
dsrun."""

import os
import shutil
import subprocess
import sysconfig
import venv

import pytest
from releases import example_dirs
from rig import ROOT, lacking

pytestmark = pytest.mark.heavy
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


def test_a_wheel_trains_on_two_resolutions_and_names_a_missing_library(make_job, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.pip("wheel", "--no-deps", "--wheel-dir", tmp_path, *QUICKLY, ROOT)
    environment.pip("install", *tmp_path.glob("dsparam-*.whl"))
    for examples in example_dirs("two_resolutions", "fashion"):
        job = make_job({})
        environment.run_example(job, examples / "two_resolutions", "--set=dsparam.max_steps=30")
        assert [(step["samples"], step["micro_steps"]) for step in job.steps] == [(20, 4)] * 30
        assert sum(step["loss"] for step in job.steps[-5:]) < sum(step["loss"] for step in job.steps[:5])
    assert (
        "dsworker"
        in job.start(environment.bin / "dsworker", "--version", env=environment.variables).exits(0).out
    )

    (tmp_path / "libmicrohttpd.so.12").touch()
    broken = environment.variables | {"LD_LIBRARY_PATH": str(tmp_path)}
    job.start(environment.bin / "dsparamd", env=broken).fails(1, "install the package libmicrohttpd12")

    library = environment.packages / "dsparam/native/lib/libdsparam.so.0"
    library.write_bytes(library.read_bytes().replace(b"libuv.so.1\0", b"libuv.so.9\0"))
    job.start(environment.bin / "dsctl", env=environment.variables).fails(1, "install the package libuv1")


def test_a_git_url_validates_lowers_the_rate_and_stops_early(make_job, tmp_path):
    if not shutil.which("git"):
        lacking("git")
    git = [
        "git",
        "--git-dir",
        tmp_path / "dsparam.git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@invalid",
    ]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--message=The tree as it is"]):
        subprocess.run([*git, "--work-tree", ROOT, *command], cwd=ROOT, check=True)
    environment = Environment(tmp_path / "venv")
    environment.pip("install", *QUICKLY, f"git+file://{tmp_path}/dsparam.git")
    for examples in example_dirs("validate_each_epoch", "fashion"):
        job = make_job({})
        epochs = environment.run_example(
            job, examples / "validate_each_epoch", args=["1280"]
        ).out.splitlines()
        assert 4 <= len(epochs) < 100 and len(job.steps) == 10 * len(epochs)
        assert [f"{step['lr']:.2g}" for step in job.steps[::10]] == [line.split()[-1] for line in epochs]
        assert job.steps[-1]["lr"] < job.steps[0]["lr"] / 10
