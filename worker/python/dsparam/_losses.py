"""Decides what each call of engine.backward() stands for.

The first after a step() is of the micro-batch. A further one is either another loss of the same batch, whose
gradient is added, as in PyTorch, or brings more terms, which share the step's mean with the first one's.
"""

import math
from typing import Any, NamedTuple

from ._library import whole
from ._micro_batch import BatchState
from ._worker import log


class Loss(NamedTuple):
    """The gradient is multiplied by `weight`. The others are added to the micro-batch's totals."""

    weight: float
    terms: float
    samples: int
    tokens: int


class _Call(NamedTuple):
    weight: float
    samples: int
    rows: int | None
    keeps_graph: bool


class Losses:
    def __init__(self) -> None:
        self._last = _Call(0, 0, None, False)
        self._warned = False

    def read(
        self,
        state: BatchState,
        weight: Any,
        samples: Any,
        tokens: Any,
        *,
        default_samples: int,
        rows: int | None,
        keeps_graph: bool,
    ) -> Loss:
        """`rows` is the leading dimension of the engine's last input, if it has been called."""
        last, new_forward = self._last, state is BatchState.FORWARD_AGAIN
        further = samples is None and (new_forward or state is BatchState.BACKWARD)
        samples = whole("samples", default_samples if samples is None else int(samples))
        same_samples = further and not (new_forward and (weight is not None or rows != last.rows))
        if weight is None:
            same_terms = same_samples
            doubtful = further and new_forward
            weight = (same_terms and last.weight) or samples
        else:
            doubtful = same_samples and last.keeps_graph
            same_terms = doubtful and float(weight) == last.weight == last.samples
        weight = float(weight)
        if not 0 <= weight < math.inf:
            raise ValueError(f"weight counts the terms of the loss, so it cannot be {weight}")
        if doubtful:
            self._warn(same_terms)

        self._last = _Call(weight, last.samples if same_samples else samples, rows, keeps_graph)
        if same_samples:
            return Loss(weight, 0 if same_terms else weight, 0, 0)
        return Loss(
            weight, weight, samples, whole("tokens", samples if tokens is None else int(tokens), 2**64)
        )

    def _warn(self, same_terms: bool) -> None:
        if self._warned:
            return
        self._warned = True
        log.warning(
            "dsparam: warning: a second backward() before step() is taken as %s",
            "another loss of the same batch, and added to the first; if it has new samples, give samples="
            if same_terms
            else "more terms of one mean; if it is another loss of the same batch, add the losses instead",
        )
