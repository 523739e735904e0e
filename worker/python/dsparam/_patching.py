"""The means by which adapters get into frameworks that have no hook for them."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._library import DsparamError


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_finding = name, action, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        with patched(self, _is_finding=True):
            spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], None]) -> None:
    """A script pays only for the frameworks that it uses, and can set their environment first."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


@contextlib.contextmanager
def patched(instance: object, **attributes: Any) -> Iterator[None]:
    """Inside, these come before those of the instance's class, and of any subclass that the script has."""
    own = vars(instance)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def mix_in(stock: type, ours: Callable[[type], type | None]) -> None:
    """From now on, an instance of `stock` or of a subclass also gets the class that `ours` returns for it.
    That comes just before `stock`, as if the script had inherited from it."""
    mixed: dict[type, type] = {}

    def new(kind: type, *_: Any, **_options: Any) -> Any:
        if not (added := ours(kind)) or issubclass(kind, added):
            return object.__new__(kind)
        if kind not in mixed:
            names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            mixed[kind] = type(kind.__name__, (added,) if kind is stock else (kind, added), names)
        return object.__new__(mixed[kind])

    stock.__new__ = staticmethod(new)  # type: ignore[assignment]


def require_names(package: str, found: str, oldest: str, newest: str, names: Mapping[Any, str]) -> None:
    """`names` has the private attributes that an adapter needs of each object. A version later than `newest`
    is taken if it still has them."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:2]]

    missing = [name for owner, some in names.items() for name in some.split() if not hasattr(owner, name)]
    if missing or numbers(found) < numbers(oldest):
        lack = f", which has no {missing[0]}" if missing else ""
        raise DsparamError(f"dsparam works with {package} {oldest} to {newest}, and this is {found}{lack}")
