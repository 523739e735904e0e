"""Reads how much memory the emulated GPUs have in use, from the directory in DSPARAM_EMULATED_MACHINE.

Each list has an entry for each physical GPU, once any process has allocated on any of them.
tests/device/emulator/capacity.c describes the files.
"""

import contextlib
import fcntl
import os
from pathlib import Path


@contextlib.contextmanager
def _gpus(directory):
    """Keeps every process from allocating or freeing meanwhile."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield range(len(list(Path(directory).glob("peak-*"))))
    finally:
        os.close(descriptor)


def _claimed_bytes(path):
    with path.open("rb") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return path.stat().st_size
    return 0


def used_bytes(directory):
    with _gpus(directory) as gpus:
        return [sum(map(_claimed_bytes, Path(directory).glob(f"memory-{gpu}-*"))) for gpu in gpus]


def peak_bytes(directory):
    with _gpus(directory) as gpus:
        return [int(Path(directory, f"peak-{gpu}").read_text() or 0) for gpu in gpus]
