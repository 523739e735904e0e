"""Seeding for a reproducible job, in which a micro-batch must give the same gradient on any worker.

A seed of None means that the job is not reproducible, and leaves the generators alone.
"""

import contextlib
import os
import random
from collections.abc import Iterator

import numpy as np
import torch


def make_deterministic(device: torch.device) -> None:
    """torch's sums round differently on another number of threads, and some of CUDA's on every run."""
    torch.set_num_threads(1)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def derive_seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def reseed(seed: int | None) -> None:
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed % 2**64)


@contextlib.contextmanager
def fork(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's generators for the block, and restores them afterwards."""
    if seed is None:
        yield
        return
    python_rng, numpy_rng = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        reseed(seed)
        try:
            yield
        finally:
            random.setstate(python_rng)
            np.random.set_state(numpy_rng)
