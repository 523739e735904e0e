"""Notices a GradScaler, or a call that clips or clears gradients, left over from the script's days without
dsparam.

torch has no hook for any of them, so their functions are wrapped, once. The wrappers act only on what
concerns the parameters of a live engine.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from ._library import DsparamError
from ._live import Live
from ._worker import log

_MOST_CLEARED = 8  # A script may train other models for long, with no backward pass of ours.

_live: "Live[Leftovers]" = Live()
_unrelated: "weakref.WeakSet[GradScaler]" = weakref.WeakSet()


class Leftovers:
    """Until it is released, a GradScaler that is used with these parameters is switched off."""

    def __init__(self, parameters: Iterable[Tensor], warns_of_clipping: bool) -> None:
        self._parameters = {id(p): p for p in parameters}
        self._warns_of_clipping = warns_of_clipping
        self.keeps_zeros = False  # Their last zero_grad() had set_to_none=False.
        # Their zero_grad() has run since the last backward pass.
        self.cleared: list[nn.Module | Optimizer] = []
        _wrap_torch()
        _live.add(self)

    def release(self) -> None:
        _live.discard(self)

    def has_any(self, tensors: Iterable[Tensor]) -> bool:
        return any(id(t) in self._parameters for t in tensors)

    def on_clearing(self, owner: nn.Module | Optimizer, set_to_none: bool) -> None:
        self.cleared = [*self.cleared[-_MOST_CLEARED:], owner]
        if self.keeps_zeros == set_to_none and self.has_any(parameters_of(owner)):
            self.keeps_zeros = not set_to_none

    def on_clipping(self, name: str) -> None:
        if self._warns_of_clipping:
            self._warns_of_clipping = False
            log.warning(
                "dsparam: warning: %s does nothing here, since only the daemons have the step's gradient. "
                'They clip its norm at the config\'s "gradient_clipping"; or pass update="workers" to '
                "dsparam.initialize()",
                name,
            )

    def check_cleared(self, summed: Iterable[tuple[str, Tensor]]) -> None:
        """Comes before a backward pass, with the tensors that earlier passes of its micro-batch have
        reached."""
        owners, self.cleared = self.cleared, []
        for name, p in summed if owners else ():
            if any(p is other for owner in owners for other in parameters_of(owner)):
                raise DsparamError(
                    f"zero_grad() cannot take {name}'s gradient back from between two backward passes, "
                    "since it is in the step's sum by then; keep it out with detach() or backward(inputs=...)"
                )


def parameters_of(owner: nn.Module | Optimizer) -> list[Tensor]:
    if isinstance(owner, nn.Module):
        return list(owner.parameters())
    return [p for group in owner.param_groups for p in group["params"]]


# Clearing.


def _wrap_clearing(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def zero_grad(owner: nn.Module | Optimizer, set_to_none: bool = True) -> Any:
        for one in () if torch.compiler.is_compiling() else _live.now():
            one.on_clearing(owner, bool(set_to_none))
        return function(owner, set_to_none)

    return zero_grad


# Clipping.


def _wrap_clipping(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def clip(parameters: Any, *args: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            for one in _live.now():
                if one.has_any(parameters):
                    one.on_clipping(name)
        return function(parameters, *args, **options)

    return clip


# Loss scaling.


def _leaves_of(outputs: Any) -> list[Tensor]:
    losses = outputs if isinstance(outputs, list | tuple) else [outputs]
    pending = [loss.grad_fn for loss in losses if isinstance(loss, Tensor) and loss.grad_fn]
    seen = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node and node not in seen:
                seen.add(node)
                pending.append(node)
    return [node.variable for node in seen if hasattr(node, "variable")]


def _is_for_a_job(scaler: GradScaler, method: str, subject: Any) -> bool:
    if method == "update":  # This worker may have had no micro-batch, and so no loss to scale.
        return scaler._scale is None
    if method != "scale":
        tensors = parameters_of(subject)
    elif scaler in _unrelated:
        return False
    else:
        tensors = _leaves_of(subject)
    found = any(one.has_any(tensors) for one in _live.now())
    if tensors and not found:
        _unrelated.add(scaler)
    return found


def _wrap_scaler(method: str) -> None:
    function = getattr(GradScaler, method)

    @functools.wraps(function)
    def call(scaler: GradScaler, *args: Any, **options: Any) -> Any:
        subject = args[0] if args else options.get("outputs", options.get("optimizer"))
        if scaler._enabled and _live.now() and _is_for_a_job(scaler, method, subject):
            scaler._enabled = False
            log.warning(
                "dsparam: warning: the script's GradScaler is switched off, since all workers must have one "
                'loss scale. Put "fp16": {"enabled": true} in the config, and the job scales the loss and '
                "skips steps that overflow"
            )
        return function(scaler, *args, **options)

    setattr(GradScaler, method, call)


@functools.cache
def _wrap_torch() -> None:
    for kind in (nn.Module, Optimizer):
        kind.zero_grad = _wrap_clearing(kind.zero_grad)  # type: ignore[method-assign]
    for method in ("scale", "unscale_", "step", "update"):
        _wrap_scaler(method)
    # A script may have imported clip_grad_norm_ by name already. From torch 2.6 on, that calls this function.
    inner = "_clip_grads_with_norm_"
    norm = (clip_grad, inner) if hasattr(clip_grad, inner) else (torch.nn.utils, "clip_grad_norm_")
    for (module, attribute), name in (
        (norm, "clip_grad_norm_"),
        ((torch.nn.utils, "clip_grad_value_"), "clip_grad_value_"),
    ):
        setattr(module, attribute, _wrap_clipping(getattr(module, attribute), name))


class DefaultClipping:
    """A step's callback that warns the first time that the job clips a gradient without being told to."""

    def __init__(self, *configs: Mapping[str, Any]) -> None:
        halves = [config.get("fp16") for config in configs]
        given = [config.get("gradient_clipping") for config in configs]
        given += [half.get("clip") for half in halves if isinstance(half, Mapping)]
        self._due = all(value in (None, "auto") for value in given)

    def __call__(self, record: Mapping[str, Any]) -> None:
        if self._due and "local_steps" in record:  # Its norm is not that of any gradient.
            self._due = False
            log.warning(
                "dsparam: warning: each local step's gradient is clipped to a norm of 1, by default. "
                'Set "gradient_clipping" in the config; 0 turns it off'
            )
        elif self._due and not record["skipped"] and (record["grad_norm"] or 0) > 1:
            self._due = False
            log.warning(
                "dsparam: warning: the gradient of step %d had a norm of %.3g, and was clipped to 1, which "
                'is the default. Set "gradient_clipping" in the config; 0 turns it off',
                record["step"],
                record["grad_norm"],
            )
