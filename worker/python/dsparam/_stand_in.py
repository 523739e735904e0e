"""A `p.grad` for times when PyTorch would have a gradient there, and dsparam has none to give.

None would let `if p.grad is not None:` skip the script's code in silence. A stand-in can be cleared, and
any other use of it raises.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._library import DsparamError

_aten = torch.ops.aten


class StandIn(Tensor):
    """It has no memory. `why` is the error's text. Zeroing it calls `on_zeroed`, and takes it off its
    parameter."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _parameter: "weakref.ref[Tensor]"
    _why: str
    _on_zeroed: Callable[[], object]

    def __new__(cls, parameter: Tensor, why: str, on_zeroed: Callable[[], object]) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(
            cls, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )
        made._parameter, made._why, made._on_zeroed = weakref.ref(parameter), why, on_zeroed
        return made

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<{self._why}>"

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> Any:  # type: ignore[override]
        values = [value for arg in args for value in (arg if isinstance(arg, list | tuple) else [arg])]
        ours = [value for value in values if isinstance(value, cls)]
        if function is _aten.detach.default and (parameter := args[0]._parameter()) is not None:
            return cls(parameter, args[0]._why, args[0]._on_zeroed)
        if function not in (_aten.zero_.default, _aten._foreach_zero_.default):
            raise DsparamError(ours[0]._why if ours else "this gradient is not there")
        for value in values:
            value._clear() if isinstance(value, cls) else value.zero_()
        return args[0] if function is _aten.zero_.default else None

    def _clear(self) -> None:
        self._on_zeroed()
        if (parameter := self._parameter()) is not None:
            parameter.grad = None
