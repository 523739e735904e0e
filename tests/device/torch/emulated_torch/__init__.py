"""Stock PyTorch on the emulated GPUs. docs/testing.md says what that shows, and what it cannot."""

import ctypes
import functools
import sys


def load_runtime(path):
    """Comes before PyTorch is imported. It has no GPUs to show until DSPARAM_EMULATED_TORCH is set."""
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    sys.modules["triton"] = None  # Libraries then use PyTorch's operators in place of their own kernels.


@functools.cache
def install():
    """Comes after PyTorch is imported, and before it has a tensor on a GPU."""
    from . import cuda_only, kernels, pending

    kernels.install()
    cuda_only.install()
    pending.install()
