"""Finds out whether the library can keep its buffers on a GPU. That must be known before the model is
declared, since a worker whose declaration fails is out of the job."""

import ctypes as c
import os
from pathlib import Path

from . import _library as lib

_FILE = "libdsparam-cuda.so"


class _Entry(c.Structure):
    """The beginning of struct dsp_cuda_entry, which is the same in a module and a library of one version."""

    _fields_ = (
        ("version", c.c_char_p),
        ("count", c.CFUNCTYPE(c.c_int)),
        ("is_exclusive", c.c_void_p),
        ("open", c.CFUNCTYPE(c.c_int, c.c_int, c.c_void_p, c.c_void_p)),
    )


def _find_library() -> Path:
    about = (c.c_char_p * 4)()  # It is a Dl_info, which begins with the file's name.
    c.CDLL(None).dladdr(lib.load().dsp_version, about)
    return Path(os.fsdecode(about[0] or b""))


def _find_module() -> str | None:
    """Looks where the library does."""
    if chosen := os.environ.get("DSPARAM_CUDA_MODULE"):
        return chosen
    beside = _find_library().parent
    for directory in (beside, beside / "dsparam"):
        if (directory / _FILE).exists():
            return str(directory / _FILE)
    return None


def find_obstacle(gpu: int) -> str | None:
    """Says what keeps the library from that GPU, and how to remove it."""
    rebuild = "install dsparam again with nvcc on the PATH"
    if not (path := _find_module()):
        return f"it was built without its CUDA module; {rebuild}"
    try:
        entry = _Entry.in_dll(c.CDLL(path), "dsp_cuda")
    except (OSError, ValueError) as error:
        return f"its CUDA module cannot be loaded ({error}); {rebuild}"
    if entry.version.decode() != lib.version():
        return f"its CUDA module is version {entry.version.decode()}, not {lib.version()}; {rebuild}"
    # Counting is free, while opening takes memory on the GPU. So that is tried only to learn why it fails.
    device, failure = c.c_void_p(), lib.Error()
    if gpu < entry.count() or entry.open(gpu, c.byref(device), c.byref(failure)) == lib.Status.OK:
        return None
    return str(failure.text.decode(errors="replace"))
