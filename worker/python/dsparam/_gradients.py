"""Adds the gradients of backward passes to the worker's sum, which is in the library's buffers.

During a pass, the `grad` of a contiguous fp32 parameter is its view of the sum, and torch adds to it in
place. Any other gradient is added to its view as soon as torch has it, and then freed. Outside a pass every
`grad` is None or a stand-in, so that a leftover zero_grad() cannot spoil the sum.
"""

import ctypes as c
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ._stand_in import StandIn


class Entry(NamedTuple):
    """`number` is the tensor's index in the declared model. `gradient` is a contiguous fp32 view."""

    number: int
    name: str
    parameter: nn.Parameter
    gradient: Tensor


class Listener(Protocol):
    """Follows one pass. `views` stand for the entries' gradients as `p.grad`, and share their memory."""

    views: Sequence[Tensor]

    def on_added(self, place: int) -> None:
        """The pass has added to the gradient of the entry at this place."""


def can_be_view(parameter: Tensor) -> bool:
    """Whether it has the type and the order of the library's buffers."""
    return parameter.dtype == torch.float32 and parameter.is_contiguous()


def is_zero(gradient: Tensor) -> bool:
    """Most that are not show it at once."""
    flat = (gradient._values() if gradient.is_sparse else gradient).reshape(-1)
    return not flat[:64].any() and not flat.any()


def _add_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """torch takes a hook only on a tensor that is being trained, and then keeps it."""
    was_trained = parameter.requires_grad
    handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    parameter.requires_grad_(was_trained)
    return handle


def note_gradients(parameters: Iterable[Tensor], in_backward: threading.Event) -> list[Tensor]:
    """Returns a list that will get the first of them to be reached by one of our backward passes."""
    reached: list[Tensor] = []

    def note(p: Tensor) -> None:
        if in_backward.is_set() and not reached:
            reached.append(p)

    for p in parameters:
        if p.is_leaf and p.requires_grad:
            _add_hook(p, note)
    return reached


class Gradients:
    """`count` is the number of declared tensors. For other entries, release this one and make another."""

    def __init__(self, entries: Iterable[Entry], count: int) -> None:
        self.entries = list(entries)
        self.used = (c.c_bool * count)()
        self._used = np.frombuffer(memoryview(self.used), bool)
        self.zeroed = np.zeros(count, bool)  # The script has left these gradients as zeros, and not as None.
        self._ever_used = np.zeros(count, bool)
        self._stand_ins: dict[tuple[int, torch.dtype], StandIn] = {}
        self._may_have_stray = False
        self.in_backward = threading.Event()
        self.is_spoilt = False  # The last pass raised, and left part of its gradient in the sum.
        self._in_place = [can_be_view(p) and p.device == view.device for _, _, p, view in self.entries]
        self._staging = False
        self._views = [entry.gradient for entry in self.entries]
        self._listener: Listener | None = None
        self._hooks = [
            _add_hook(entry.parameter, functools.partial(self._on_gradient, place))
            for place, entry in enumerate(self.entries)
        ]
        self.unbind()

    def release(self) -> None:
        self.unbind()
        while self._hooks:
            self._hooks.pop().remove()

    def _add(self, entry: Entry) -> None:
        if (gradient := entry.parameter.grad) is not None:
            gradient = gradient.detach().to(entry.gradient.device)
            entry.gradient.add_(gradient.float() if gradient.is_sparse else gradient)
            entry.parameter.grad = None
            self.used[entry.number] = True

    def _on_gradient(self, place: int, parameter: Tensor) -> None:
        if not self.in_backward.is_set():
            self._may_have_stray = True
            return
        if self._staging or (gradient := parameter.grad) is None:
            return
        entry, listener = self.entries[place], self._listener
        if self._in_place[place]:
            self.used[entry.number] = True
            view = listener.views[place] if listener else entry.gradient
            if gradient is not view:  # torch or a hook has made a new tensor from the sum.
                entry.gradient.copy_(gradient.detach())
                parameter.grad = view
        else:
            self._add(entry)
        if listener:
            listener.on_added(place)

    def backward(self, loss: Tensor, staged: bool, listener: Listener | None, **options: Any) -> None:
        """With `staged`, the gradient is added only once the pass has succeeded, which takes memory for a
        copy of it. `options` are those of Tensor.backward()."""
        self._staging, self._listener = staged, listener
        views = listener.views if listener else self._views
        for entry, view, in_place in zip(self.entries, views, self._in_place, strict=True):
            entry.parameter.grad = view if in_place and not staged else None
        self.is_spoilt, versions = False, self._versions()
        self.in_backward.set()
        try:
            loss.backward(**options)  # type: ignore[no-untyped-call]
            for entry in self.entries if self._staging else ():
                self._add(entry)
        except BaseException:
            self.is_spoilt = self._versions() != versions
            raise
        finally:
            self.in_backward.clear()
            self.unbind()

    def _versions(self) -> list[int]:
        return [view._version for view in self._views]

    def unbind(self) -> None:
        for entry in self.entries:
            entry.parameter.grad = None

    def place_stand_ins(self, on_use: Callable[[], object] | None) -> None:
        """Comes after a pass. They stay until `unbind`."""
        for number, name, p, _ in self.entries:
            if self.used[number]:
                if (stand_in := self._stand_ins.get((number, p.dtype))) is None:
                    stand_in = self._stand_ins[number, p.dtype] = StandIn(
                        p,
                        f"{name}.grad is in the step's sum, and cannot be used in the inner loop. Give every "
                        'loss to engine.backward(); with update="workers", clip, mask or log the gradient '
                        "after the inner loop has run to its end",
                        lambda: None,
                        on_use,
                    )
                p.grad = stand_in

    def find_stray(self, thorough: bool = False) -> str | None:
        """Names a tensor whose gradient has come from a pass that was not ours or, if `thorough`, from
        anywhere else."""
        entries, self._may_have_stray = self.entries if thorough or self._may_have_stray else [], False
        grads = ((entry.name, entry.parameter.grad) for entry in entries)
        real = ((name, grad) for name, grad in grads if grad is not None and not isinstance(grad, StandIn))
        return next((name for name, grad in real if not is_zero(grad)), None)

    def count_zeros_as_used(self, all_are_zeroed: bool) -> None:
        """Comes before a report. To an optimizer, zeros are a gradient, on which it goes on stepping."""
        self._ever_used |= self._used
        self._used |= self._ever_used if all_are_zeroed else self.zeroed

    def clear_used(self) -> None:
        c.memset(self.used, 0, len(self.used))

    def clear_sum(self) -> None:
        for entry in self.entries:
            entry.gradient.zero_()
        self.clear_used()
