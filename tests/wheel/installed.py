"""The wheel that WHEEL names, in a new environment."""

import os
import subprocess
import sys
import venv
from pathlib import Path

WHEEL = Path(os.environ["WHEEL"])
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dsparam/wheel"  # deploy/wheel's.


class Installed:
    """It lacks even numpy, which the programs do without."""

    def __init__(self, home):
        venv.create(home)
        self.bin, self.python = home / "bin", home / "bin/python"
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        subprocess.run([*pip, "install", "--quiet", "--no-deps", WHEEL], check=True)
        [self.packages] = home.resolve().glob("lib/python*/site-packages")
        self.native = self.packages / "dsparam/native"
        self.lib = self.native / "lib"

    def dsrun(self, job, *args, **options):
        usual = ["--job-dir", job.dir, "--config", job.config, "--device=cpu", "--threads=1"]
        return job.start(self.bin / "dsrun", *usual, *args, **options)


def output(*argv, env=None):
    return subprocess.check_output(argv, text=True, env=os.environ | (env or {}))
