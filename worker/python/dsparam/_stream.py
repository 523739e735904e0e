"""The loop over a stream, in which the user's code reads its own batches.

The engine does not see a batch until the model runs on it. So step() claims room in the job's step for the
next batch, guessing its size, and a forward hook confirms that claim. If the claim has expired meanwhile, the
hook makes a new one, since the start of the forward pass is the last moment at which parameters may change.

No hook runs inside a graph of torch.compile's. There the first batch is started while the graph is traced,
and later claims are confirmed as soon as they are made.
"""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from . import _sharding
from ._library import DsparamError
from ._member import Member, Source
from ._micro_batch import BatchState
from ._worker import log

T = TypeVar("T")

# Hooks find their stream by a number, which torch.compile can treat as a constant.
_streams: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()
_numbers = itertools.count(1)


def _on_trace(number: int) -> bool:
    """torch.compile calls this while it traces, and leaves it out of the graph."""
    if stream := _streams.get(number):
        stream.on_forward((), traced=True)
    return True


# This is all that torch.compiler.assume_constant_result() does, but that imports the compiler first, which
# doubles the time that a worker takes to start.
_on_trace._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Hook:
    """A forward hook that does nothing in a copy or a pickle of the model."""

    def __init__(self, number: int = 0, stream: "Stream | None" = None) -> None:
        self._number, self._stream = number, stream

    def __call__(self, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_dynamo_compiling():
            if torch.is_grad_enabled():
                _on_trace(self._number)
            return
        # Reentrant checkpointing runs a training pass with gradients off.
        trains = torch.is_grad_enabled() or any(getattr(one, "requires_grad", False) for one in inputs)
        if trains and self._stream and not torch.compiler.is_compiling():
            self._stream.on_forward(inputs, traced=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


class Stream:
    def __init__(self, member: Member, model: nn.Module) -> None:
        self._member, self._current = member, member.micro_batch
        _streams[number := next(_numbers)] = self
        self._hooks = [module.register_forward_pre_hook(_Hook(number, self)) for module in model.modules()]
        self._sees_forward = self._warned_of_absence = False

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def on_forward(self, inputs: tuple[Any, ...], traced: bool) -> None:
        if self._member.in_callback or self._member.tensors.gradients.in_backward.is_set():
            return
        self._sees_forward |= not traced
        self._current.on_forward()
        if not self._current.started:
            self._start(inputs)

    def join(self) -> None:
        if not self._member.source and not self._member.done:
            self._member.join(Source.STREAM)

    def _confirm(self) -> bool:
        return bool(self._current.batch and self._member.worker.call_unchecked("confirm"))

    def claim(self) -> None:
        member = self._member
        while not self._current.batch and not member.done:
            member.try_call(member.worker.call, "guess")
            member.wait_for_batch()
        if not self._sees_forward:  # No hook has fired so far, so none can be relied on to confirm it.
            self._confirm()

    def _was_rewound(self, restores: int) -> bool:
        return self._member.restores != restores and self._member.user_state.has_per_worker

    def _start(self, inputs: tuple[Any, ...] = ()) -> None:
        member, restores, claimed = self._member, self._member.restores, self._current.batch
        if not member.source and not member.done:
            with _sharding.check(member.worker, member.tensors.model, inputs):
                member.join(Source.STREAM, in_loop=True)
        while not member.done and not self._confirm():
            self._current.clear()
            self.claim()
        if claimed and claimed is not self._current.batch:
            self._warn_if_absent(claimed.step)
        if self._current.state is BatchState.ASSIGNED:
            self._current.start(stale=self._was_rewound(restores))

    def _warn_if_absent(self, first: int) -> None:
        last = self._member.worker.standing().step
        if last >= first and not self._warned_of_absence:
            self._warned_of_absence = True
            log.warning(
                "dsparam: warning: steps %d to %d were committed without this worker, which was away for "
                "longer than dsparam.stream_timeout_s, so they may have had fewer samples. To evaluate or "
                "save while the others wait, do it inside `with engine.hold():`",
                first,
                last,
            )

    def start_after_forward(self) -> None:
        """Starts a micro-batch whose loss was computed without any forward hook's firing."""
        tensors, self._sees_forward = self._member.tensors, False
        before = None if self._confirm() else tensors.checksums()
        self._start()
        if before and not self._member.done and before != tensors.checksums():
            raise DsparamError(
                "the loss was computed without calling the model, from parameters that are not the job's; "
                "pass stream=True to dsparam.initialize()"
            )

    def iterate(self, loader: Iterable[T], to_the_end: bool) -> Iterator[T]:
        member = self._member
        member.expect_rewinds()
        self.join()
        while not member.done:
            restores = member.restores
            for batch in loader:
                yield batch
                if member.done or self._was_rewound(restores):
                    break
            else:
                if not to_the_end:
                    return
                self.end()

    def end(self) -> None:
        """Returns at the job's end, or if the stream is rewound first."""
        member = self._member
        member.try_call(member.worker.call, "end_stream", None)
        self._current.clear()
        member.wait_for_batch()
