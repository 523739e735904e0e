"""PyTorch on the emulated GPUs, with real `cuda` tensors. tests/device/torch does the work."""

import os
import re
import shutil
import subprocess

import torch
from rig import BUILD, ROOT, lacking

PACKAGE = ROOT / "tests/device/torch"
RUNTIME = BUILD / "tests/device/torch/libcuda.so.1"


def has_real_gpu():
    return torch.cuda.device_count() > 0


def is_possible():
    """The runtime has the structs of the toolkit that built it, so PyTorch must be for the same."""
    if not RUNTIME.exists() or not torch.version.cuda or not shutil.which("nvcc"):
        return False
    release = re.search(r"release (\d+)", subprocess.check_output(["nvcc", "--version"], text=True))[1]
    return torch.version.cuda.startswith(f"{release}.")


def environment(gpus=1, quirk="", **more):
    """Returns what gives emulated GPUs to any program, and to PyTorch in any script that it starts. Give it
    to `make_job`, for all of a job's processes."""
    if not is_possible():
        lacking("the CUDA toolkit, and a PyTorch for the same major version of CUDA")
    return {
        "DSPARAM_CUDA_MODULE": str(BUILD / "tests/device/emulator/libdsparam-cuda-emulated.so"),
        "DSPARAM_EMULATED_GPUS": str(gpus),
        "DSPARAM_EMULATED_QUIRK": f"open-memory,{quirk}".rstrip(","),
        "DSPARAM_EMULATED_TORCH": str(RUNTIME),
        "PYTHONPATH": f"{PACKAGE}:{os.environ['PYTHONPATH']}",
        **more,
    }
