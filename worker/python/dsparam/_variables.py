"""Makes a script's own variables part of the training state, so that a worker which joins gets them.

An unchanged script registers nothing. But the adapters know where its state lives: in its callbacks, its
trainer and the frames of its loop. A variable is carried if it is a module, has a state_dict(), or is plain
data. Modules and plain data are left out for as long as they are as they began.
"""

import collections
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ._training_state import checksums


class _NotPlainError(Exception):
    pass


def has_state(value: Any) -> bool:
    """An iterable's state is its place in the data, which the job keeps."""
    if isinstance(value, nn.Module):
        return True
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(value, Iterable | Optimizer)


class Key(NamedTuple):
    """A variable, or one tensor in the state of a variable that is a module."""

    name: str
    tensor: str = ""

    def __str__(self) -> str:
        return f"{self.name}.{self.tensor}" if self.tensor else self.name


class Variables:
    """`namespace` has them, as vars() does. Whatever belongs to `model` is left to the engine. `is_count`
    picks numbers that are sent even if they are as they began, since a worker that joins may begin with
    others."""

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        model: nn.Module,
        is_carried: Callable[[str, Any], bool] = lambda *_: True,
        is_count: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._namespace, self._model, self._is_carried, self._is_count = (
            namespace,
            model,
            is_carried,
            is_count,
        )
        self._first = {key: self._sign(value) for key, value in self._list_values().items()}

    def _list_values(self) -> dict[Key, Any]:
        self._own = {id(t) for t in (*self._model.parameters(), *self._model.buffers())}
        values: dict[Key, Any] = {}
        for name, value in list(self._namespace.items()):
            if value is self._model or not self._is_carried(name, value):
                continue
            if not isinstance(value, nn.Module):
                values[Key(name)] = value
                continue
            for tensor, t in value.state_dict(keep_vars=True).items():
                if isinstance(t, Tensor) and id(t) not in self._own:
                    values[Key(name, tensor)] = t.data
        return values

    def _sign_plain(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value) if id(value) in self._own else checksums([value])[0]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return zlib.crc32(value.tobytes())
        if isinstance(value, dict):
            return self._sign_plain(list(dict.items(value)))
        if isinstance(value, list | tuple | set | collections.deque):
            return hash(tuple(map(self._sign_plain, value)))
        if value is None or isinstance(value, int | float | str | np.number):
            return repr(value)
        raise _NotPlainError

    def _sign(self, value: Any) -> Any:
        """Returns something that changes when the value does, or None if it cannot be carried."""
        try:
            return self._sign_plain(value.state_dict() if has_state(value) else value)
        except _NotPlainError:
            return None

    def find_changed(self) -> dict[Key, Any]:
        return {
            key: value
            for key, value in self._list_values().items()
            if (signature := self._sign(value)) is not None and signature != self._first.get(key)
        }

    def state_dict(self) -> dict[str, Any]:
        values = self._list_values()
        counts = {
            key: one for key, one in values.items() if type(one) in (int, float) and self._is_count(key.name)
        }
        plain = {
            tuple(key): dict(one) if isinstance(one, collections.defaultdict) else one
            for key, one in (counts | self.find_changed()).items()
            if not has_state(one)
        }
        return {
            "holders": {key.name: one.state_dict() for key, one in values.items() if has_state(one)},
            "plain": plain,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Containers stay the same objects, since the script may have them under other names."""
        now = self._list_values()
        for name, state in saved["holders"].items():
            if has_state(holder := now.get(Key(name))):
                holder.load_state_dict(state)  # type: ignore[union-attr]
        for (name, tensor), value in saved["plain"].items():
            old = now.get(Key(name, tensor))
            if isinstance(old, dict | set) and isinstance(value, dict | set):
                old.clear()
                old.update(value)
            elif isinstance(old, list) and isinstance(value, list):
                old[:] = value
            elif not tensor:
                self._namespace[name] = value
            elif old is not None:
                old.copy_(value)
