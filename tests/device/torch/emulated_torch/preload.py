"""For a fork server, which imports PyTorch once for all its children. Any of them can then have the emulated
GPUs, by setting their variables and calling install()."""

import os

from . import load_runtime

if path := os.environ.get("DSPARAM_FORKS_RUNTIME"):
    load_runtime(path)
