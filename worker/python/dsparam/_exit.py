"""Tells a handler that runs at exit whether the script has failed.

Python keeps the exit status from such handlers. It does read the `code` of the SystemExit that ends the
script, at a time when no Python code is running, so sys.exit() is made to raise one that notices.
"""

import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any

_codes: list[object] = []


class _Exit(SystemExit):
    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:
            _codes.append(value)
        return value


def _wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        try:
            return function(*args, **options)
        except SystemExit as request:
            if request.code in (None, 0):
                raise
            raise _Exit(request.code) from None

    return call


@functools.cache
def watch() -> None:
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _wrap(getattr(module, name)))


def has_failed() -> bool:
    """Whether an exception or a status other than 0 is ending the script."""
    return bool(_codes) or hasattr(sys, "last_value")
