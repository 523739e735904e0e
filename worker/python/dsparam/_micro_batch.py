"""The current micro-batch, from the job's assigning it to the worker's reporting it.

The user's loop drives it with a forward pass, backward() and step(), in an order that the engine cannot
dictate, and the job can take it away at any wait. So every change of state is checked against a table.
"""

from collections.abc import Mapping
from enum import IntEnum, auto
from typing import Any

import torch
from torch import Tensor

from ._worker import Batch


class BatchState(IntEnum):
    NONE = auto()
    ASSIGNED = auto()  # The worker has a lease or a claim, and the user's loop is not running it.
    FORWARD = auto()  # The loop has begun it, and has not called backward().
    BACKWARD = auto()  # The loop has called backward(), and step() is due.
    FORWARD_AGAIN = auto()  # A stream's model has run since backward(), perhaps on new samples.
    STALE = auto()  # A stream was rewound after the loop read this batch, so backward() and step() skip it.
    DROPPED = auto()  # The lease ran out of memory and has gone back to the job, and step() is still due.


_S = BatchState
_MOVES = {
    _S.NONE: {_S.NONE, _S.ASSIGNED},
    _S.ASSIGNED: {_S.NONE, _S.FORWARD, _S.STALE},
    _S.FORWARD: {_S.NONE, _S.ASSIGNED, _S.BACKWARD, _S.DROPPED},
    _S.BACKWARD: {_S.NONE, _S.ASSIGNED, _S.BACKWARD, _S.FORWARD_AGAIN, _S.DROPPED},
    _S.FORWARD_AGAIN: {_S.NONE, _S.ASSIGNED, _S.BACKWARD},
    _S.STALE: {_S.NONE, _S.ASSIGNED},
    _S.DROPPED: {_S.NONE, _S.ASSIGNED},
}


def read_number(value: Any) -> Any:
    """Returns a float. A GPU's number stays a tensor, since reading it would wait for the GPU."""
    if not isinstance(value, Tensor):
        return float(value)
    return float(value.item()) if value.is_cpu else value.detach().double().reshape(())


class MicroBatch:
    """Others read its fields, and only its methods write them. The totals are of the whole lease or claim."""

    def __init__(self) -> None:
        self.state = _S.NONE
        self.batch: Batch | None = None
        self.samples = self.tokens = 0
        self.weight = 0.0
        self.loss_sum: Any = 0.0
        self.metrics: dict[str, Any] = {}

    def _move(self, state: BatchState, batch: Batch | None) -> None:
        assert state in _MOVES[self.state], f"a micro-batch cannot go from {self.state.name} to {state.name}"
        assert (batch is None) == (state in (_S.NONE, _S.DROPPED))
        self.state, self.batch = state, batch

    @property
    def started(self) -> bool:
        """Whether the loop has begun it, and has not called step()."""
        return self.state not in (_S.NONE, _S.ASSIGNED)

    @property
    def has_gradient(self) -> bool:
        return self.state in (_S.BACKWARD, _S.FORWARD_AGAIN)

    def assign(self, batch: Batch) -> None:
        self._move(_S.ASSIGNED, batch)
        self.samples, self.tokens, self.weight, self.loss_sum = 0, 0, 0.0, 0.0
        self.metrics = {}

    def start(self, stale: bool = False) -> None:
        self._move(_S.STALE if stale else _S.FORWARD, self.batch)

    def on_forward(self) -> None:
        if self.state is _S.BACKWARD:
            self._move(_S.FORWARD_AGAIN, self.batch)

    def on_backward(self, samples: int, tokens: int, weight: float, loss_sum: Any) -> None:
        self._move(_S.BACKWARD, self.batch)
        self.samples += samples
        self.tokens += tokens
        self.weight += weight
        self.loss_sum += loss_sum

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if not isinstance(name, str) or "\0" in name:
                raise ValueError(f"a metric's name is text, not {name!r}")
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"the metric {name!r} has the shape {list(value.shape)}; give its sum")
            self.metrics[name] = self.metrics.get(name, 0.0) + read_number(value)

    def read_sums(self) -> tuple[float, dict[str, float]]:
        """Returns `loss_sum` and `metrics`. Those on one GPU come in one copy."""
        sums = [self.loss_sum, *self.metrics.values()]
        for device in {one.device for one in sums if isinstance(one, Tensor)}:
            places = [i for i, one in enumerate(sums) if isinstance(one, Tensor) and one.device == device]
            for i, number in zip(places, torch.stack([sums[i] for i in places]).tolist(), strict=True):
                sums[i] = number
        return sums[0], dict(zip(self.metrics, sums[1:], strict=True))

    def stop(self) -> None:
        """Ends the loop's part. The lease or claim stays, to be reported or to be started again."""
        if self.started:
            self._move(_S.ASSIGNED if self.batch else _S.NONE, self.batch)

    def drop(self) -> None:
        """Forgets a lease that has gone back to the job, though the loop may still call step() for it."""
        self._move(_S.DROPPED if self.started else _S.NONE, None)

    def clear(self) -> None:
        self._move(_S.NONE, None)
