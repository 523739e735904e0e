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

CPU = torch.device("cpu")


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


def get_states(device: torch.device) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    return states | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def set_states(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextlib.contextmanager
def using(states: dict[str, Any], device: torch.device = CPU) -> Iterator[None]:
    """The block draws from `states`, which advance. The generators are then as they were before it."""
    before = get_states(device)
    set_states(states, device)
    try:
        yield
    finally:
        states.update(get_states(device))
        set_states(before, device)


@contextlib.contextmanager
def fork(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seeds the generators for the block, and restores them afterwards."""
    with contextlib.nullcontext() if seed is None else using(get_states(device), device):
        reseed(seed)
        yield


class SharedGenerators:
    """A second state for each generator, which is part of the training state. The script's update draws from
    those, so that noise in it is the same on every worker. Micro-batches draw from the worker's own."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared: dict[str, Any] = {}
        self._own: dict[str, Any] = {}  # It is empty unless the shared states are in use.
        self._seed = 0

    def start(self, own_seed: int | None) -> None:
        self._shared = get_states(self._device)
        reseed(own_seed)

    def use_shared(self) -> None:
        if not self._own:
            self._own = get_states(self._device)
            set_states(self._shared, self._device)
            self._seed = torch.initial_seed()

    def use_own(self) -> None:
        """If the script has seeded torch meanwhile, that holds for its micro-batches too."""
        if self._own:
            self._shared = get_states(self._device)
            if torch.initial_seed() == self._seed:
                set_states(self._own, self._device)
            self._own = {}

    def state_dict(self) -> dict[str, Any]:
        return self._shared

    def load_state_dict(self, states: dict[str, Any]) -> None:
        self._shared = states
