"""The script's own update, in a job with local steps.

Each worker's optimizer has a state of its own, which a new worker starts afresh. All else in the training
state, such as schedulers and a trainer's counts, is the job's: the main worker publishes its own after each
round, and a new worker goes on from there.
"""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import _library as lib
from ._local_tensors import LocalTensors
from ._own_update import OwnUpdate
from ._worker import Batch, Worker, log

_LARGE_BYTES = 1 << 20


@torch.no_grad()
def _find_copy_of_weights(optimizer: Optimizer) -> str | None:
    """Returns the key of a state that is near the weights, as master weights are, and moments are not."""
    margins: dict[str, float] = collections.defaultdict(float)
    for p, state in optimizer.state.items():
        for key, value in state.items() if isinstance(p, Tensor) and isinstance(state, dict) else ():
            if type(value) is Tensor and value.shape == p.shape and p.dim() > 0 and not value.is_sparse:
                weights = p.float()
                margins[key] += float(
                    weights.square().sum() / 16 - (value.to(weights) - weights).square().sum()
                )
    return next((key for key, margin in margins.items() if margin > 0), None)


class Snapshot:
    """The shared part of the training state after `step`. It is user state."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.step, self.content = 0, b""

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "content": self.content}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A worker that becomes the main one may have a later one than its predecessor has published."""
        if not state["step"] <= self.step <= self._worker.standing().step:
            self.step, self.content = state["step"], state["content"]


class LocalUpdate(OwnUpdate):
    tensors: LocalTensors

    def __init__(
        self, worker: Worker, tensors: LocalTensors, optimizers: list[Optimizer], schedulers: list[Any]
    ) -> None:
        super().__init__(worker, tensors, optimizers, schedulers)
        self.snapshot = Snapshot(worker)
        self.on_updated: Callable[[], object] = lambda: None  # Every optimizer has made the step's update.
        self.step: int | None = None  # The last that the script has been through, once it has a state.
        self.is_in_step = False  # As the library has it.
        self._initial = b""
        self._snapshot_epoch: int | None = None
        self._before_update = self._before_repeat = b""  # The shared state in a round's last step.
        self._stepped: set[int] = set()
        self._post_hook: Any = None

    def start(self, has_leases: bool) -> None:
        super().start(has_leases)
        self._initial = self._state.dump_shared()
        if len(self._initial) > max(_LARGE_BYTES, sum(p.numel() for p in self.tensors.trained.values())):
            log.warning(
                "dsparam: warning: the registered state takes %.0f MB, which the main worker sends to the "
                "head uncompressed after every round of local steps. For an average of the weights, use "
                "dsparam.ema_decay",
                len(self._initial) / 1e6,
            )
        on_step = torch.compiler.disable(self._after_optimizer_step)  # type: ignore[no-untyped-call]
        self._post_hook = self._post_hook or register_optimizer_step_post_hook(on_step)

    def release(self) -> None:
        super().release()
        if self._post_hook:
            self._post_hook.remove()

    # The snapshot.

    def take_snapshot(self) -> None:
        assert self.step is not None
        self.snapshot.step, self.snapshot.content = self.step, self._state.dump_shared()
        self._snapshot_epoch = self.epoch.number

    def go_on_from(self, step: int) -> None:
        """Unless that is the snapshot's step, the script has resumed from a later checkpoint of its own."""
        if step == self.snapshot.step and (step > 0 or self.step is not None):
            self._generators.use_own()
            self._state.load_shared(self.snapshot.content or self._initial)
            self._snapshot_epoch = self.epoch.number
        self._worker.call("set_step", lib.u64(step))
        self.step, self.has_state = step, True

    # A step.

    def begin_step(self, news: Batch) -> None:
        """A round's last step comes again if another worker's samples must be redone. It then has the same
        rates, and moves no schedule."""
        if self.step == self.snapshot.step > 0 and self.epoch.number != self._snapshot_epoch:
            self.take_snapshot()
        self._before_repeat = (
            self._state.dump_shared() if news.step == self.step and self._before_update else b""
        )
        if self._before_repeat:
            self._state.load_shared(self._before_update)
        self._stepped, self.is_in_step = set(), True
        super().begin_step(news)

    def end_inner_loop(self, news: Batch | None) -> None:
        if news and news.ends_round:
            if not self._before_update:
                self._warn_of_copied_weights()
            self._before_update = self._state.dump_shared()
        super().end_inner_loop(news)

    def _warn_of_copied_weights(self) -> None:
        for optimizer in self.optimizers:
            if key := _find_copy_of_weights(optimizer):
                log.warning(
                    "dsparam: warning: %s keeps a copy of the weights as its state %r. The job's parameters "
                    "do not reach that copy, so under dsparam.local_steps it undoes what other workers have "
                    "learnt. Use an optimizer without one",
                    type(optimizer).__name__,
                    key,
                )

    def _after_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in self._ours and not self._in_inner_loop:
            self._stepped.add(id(optimizer))
            if all(id(one) in self._stepped for one in (*self.optimizers, *self._ours)):
                self.on_updated()

    def end_step(self, news: Batch) -> Any:
        result = super().end_step(news)
        if self._before_repeat:
            self._state.load_shared(self._before_repeat)
        self.step, self.is_in_step = news.step if news.record else self.step, False
        return result
