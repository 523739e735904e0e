"""Makes a script's own variables part of the training state, so that a worker which joins gets them.

An unchanged script registers nothing. But the adapters know where its state lives: in its callbacks, its
trainer and the frames of its loop. A variable is carried if it is a module, has a state_dict(), or is plain
data. Modules and plain data are left out for as long as they are as they began.
"""

import collections
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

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


class Variables:
    """`namespace` has them, as vars() does. Whatever belongs to `model` is left to the engine."""

    def __init__(
        self,
        namespace: MutableMapping[str, Any],
        model: nn.Module,
        is_carried: Callable[[str, Any], bool] = lambda *_: True,
    ) -> None:
        self._namespace, self._model, self._is_carried = namespace, model, is_carried
        self._first = {name: self._sign(value) for name, value in self._list_values().items()}

    def _list_values(self) -> dict[str, Any]:
        """A module stands for its tensors."""
        self._own = {id(t) for t in (*self._model.parameters(), *self._model.buffers())}
        values: dict[str, Any] = {}
        for name, value in list(self._namespace.items()):
            if value is self._model or not self._is_carried(name, value):
                continue
            if isinstance(value, nn.Module):
                state = value.state_dict(keep_vars=True).items()
                values |= {
                    f"{name} {key}": t.data
                    for key, t in state
                    if isinstance(t, Tensor) and id(t) not in self._own
                }
            else:
                values[name] = value
        return values

    def _sign_plain(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value) if id(value) in self._own else checksums([value])[0]
        if isinstance(value, np.ndarray) and value.dtype != object:
            return zlib.crc32(value.tobytes())
        if isinstance(value, dict) and not callable(getattr(value, "default_factory", None)):
            return hash(tuple(self._sign_plain(item) for item in value.items()))
        if isinstance(value, collections.defaultdict):
            return self._sign_plain(dict(value))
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

    def find_changed(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._list_values().items()
            if (signature := self._sign(value)) is not None and signature != self._first.get(name)
        }

    def state_dict(self) -> dict[str, Any]:
        changed = self.find_changed()
        holders = {name: one.state_dict() for name, one in self._list_values().items() if has_state(one)}
        plain = {
            name: dict(one) if isinstance(one, collections.defaultdict) else one
            for name, one in changed.items()
        }
        return {
            "holders": holders,
            "plain": {name: one for name, one in plain.items() if name not in holders},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Containers stay the same objects, since the script may have them under other names."""
        namespace, now = self._namespace, self._list_values()
        for name, state in saved["holders"].items():
            if has_state(now.get(name)):
                now[name].load_state_dict(state)
        for name, value in saved["plain"].items():
            old = now.get(name)
            if isinstance(old, dict | set) and isinstance(value, dict | set):
                old.clear()
                old.update(value)
            elif isinstance(old, list) and isinstance(value, list):
                old[:] = value
            elif " " not in name:
                namespace[name] = value
            elif old is not None:
                old.copy_(value)
