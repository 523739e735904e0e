"""A `p.grad` for times when PyTorch would have a gradient there, and dsparam has none to give.

None would let `if p.grad is not None:` skip the script's code in silence. A stand-in can be cleared, and
any other use of it raises, unless its owner can produce the gradient just then.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._library import DsparamError

_aten = torch.ops.aten


class StandIn(Tensor):
    """It has no memory. `why` is the error's text. Zeroing it calls `on_zeroed`, and takes it off its
    parameter. Any other use first calls `on_use`, which may put a real gradient in its place."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _parameter: "weakref.ref[Tensor]"
    _why: str
    _on_zeroed: Callable[[], object]
    _on_use: Callable[[], object] | None

    def __new__(
        cls,
        parameter: Tensor,
        why: str,
        on_zeroed: Callable[[], object],
        on_use: Callable[[], object] | None = None,
    ) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(
            cls, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )
        made._parameter, made._why, made._on_zeroed = weakref.ref(parameter), why, on_zeroed
        made._on_use = on_use
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self._why}>"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        values = [value for arg in args for value in (arg if isinstance(arg, list | tuple) else [arg])]
        if function is _aten.detach.default and (parameter := args[0]._parameter()) is not None:
            return cls(parameter, args[0]._why, args[0]._on_zeroed, args[0]._on_use)
        if function not in (_aten.zero_.default, _aten._foreach_zero_.default):
            args, kwargs = tree_map_only(cls, cls._resolve, (args, kwargs or {}))
            return function(*args, **kwargs)
        for value in values:
            value._clear() if isinstance(value, cls) else value.zero_()
        return args[0] if function is _aten.zero_.default else None

    def _resolve(self) -> Tensor:
        if not self._on_use or (parameter := self._parameter()) is None:
            raise DsparamError(self._why)
        self._on_use()
        if isinstance(parameter.grad, StandIn):
            raise DsparamError(self._why)
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    def _clear(self) -> None:
        self._on_zeroed()
        if (parameter := self._parameter()) is not None:
            parameter.grad = None
