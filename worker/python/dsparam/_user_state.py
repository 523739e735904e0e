"""User state: objects with a state_dict(), which the job saves as blobs and restores after a fault.

Shared user state, such as an early-stopping counter, is written by the main worker. Per-worker user state is
a stream's position, and is committed with that worker's batches.
"""

import ctypes as c
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ._worker import Worker


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _dump(obj: Stateful) -> bytes:
    file = io.BytesIO()
    torch.save(obj.state_dict(), file, pickle_protocol=4)  # The default makes bytes half as long again.
    return file.getvalue()


def _addresses_in(state: Any) -> set[int]:
    if isinstance(state, torch.Tensor):
        return {state.data_ptr()} if state.layout is torch.strided else set()
    items = state.values() if isinstance(state, Mapping) else state if isinstance(state, list | tuple) else ()
    return {address for item in items for address in _addresses_in(item)}


@dataclass
class _Entry:
    obj: Stateful
    per_worker: bool
    initial: bytes


class UserState:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._entries: dict[str, _Entry] = {}

    @property
    def has_per_worker(self) -> bool:
        return any(entry.per_worker for entry in self._entries.values())

    def addresses(self) -> set[int]:
        """Returns those of all the tensors that it saves."""
        return _addresses_in([entry.obj.state_dict() for entry in self._entries.values()])

    def add(self, name: str, obj: Stateful, per_worker: bool, joined: bool) -> None:
        if name in self._entries:
            raise ValueError(f"a state named {name!r} is registered already")
        self._entries[name] = _Entry(obj, per_worker, _dump(obj))
        if joined:
            self._load(name)
        if per_worker or not joined:
            self._save(name)

    def _save(self, name: str) -> None:
        content, own = _dump(self._entries[name].obj), self._entries[name].per_worker
        address = c.cast(c.c_char_p(content), c.c_void_p)
        self._worker.set_state(name, address, len(content), own=own, at_once=not own)

    def _load(self, name: str) -> None:
        entry = self._entries[name]
        content = self._worker.get_state(name) or entry.initial
        if content != _dump(entry.obj):
            # It is a pickle, from someone with the job's key or from its directory. Both are trusted.
            entry.obj.load_state_dict(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False))

    def load(self, per_worker: bool) -> None:
        for name, entry in self._entries.items():
            if entry.per_worker == per_worker:
                self._load(name)

    def save(self, per_worker: bool) -> None:
        for name, entry in self._entries.items():
            if entry.per_worker == per_worker:
                self._save(name)
