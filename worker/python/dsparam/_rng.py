"""The random generators of Python, NumPy and torch.

In a reproducible job a micro-batch must give the same gradient on any worker, so they are seeded for it. A
seed of None means that the job is not reproducible, and leaves the generators alone.
"""

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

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


class SharedGenerators:
    """A second state for each generator, which is part of the training state. The script's update draws from
    those, so that noise in it is the same on every worker. Micro-batches draw from the worker's own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared: dict[str, Any] = {}
        self._own: dict[str, Any] = {}  # It is empty unless the shared states are in use.
        self._seed = 0

    def _get(self) -> dict[str, Any]:
        states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        return states | (
            {"cuda": torch.cuda.get_rng_state(self._device)} if self._device.type == "cuda" else {}
        )

    def _set(self, states: dict[str, Any]) -> None:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        torch.set_rng_state(states["cpu"])
        if self._device.type == "cuda" and "cuda" in states:
            torch.cuda.set_rng_state(states["cuda"], self._device)

    def start(self, own_seed: int | None) -> None:
        self._shared = self._get()
        reseed(own_seed)

    def use_shared(self) -> None:
        if not self._own:
            self._own = self._get()
            self._set(self._shared)
            self._seed = torch.initial_seed()

    def use_own(self) -> None:
        """If the script has seeded torch meanwhile, that holds for its micro-batches too."""
        if self._own:
            self._shared = self._get()
            if torch.initial_seed() == self._seed:
                self._set(self._own)
            self._own = {}

    def state_dict(self) -> dict[str, Any]:
        return self._shared

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self._shared = states
