"""One worker's share of a step, for a script whose backward pass and update are in one piece of code.

That code runs once for each micro-batch, and its update must take effect in just the last. Which one is last
is known only when the job has nothing more for this worker. So the question is put off until the script first
needs the gradient. A worker with no share still needs a last one, and is given a *spare*, which it runs
forward only.
"""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

from torch import Tensor, nn

from ._library import DsparamError
from ._order_feed import Loaded
from ._world import World

SECOND_UPDATE = (
    "a backward pass follows an optimizer's step on the same batch, as in a GAN, but a batch is one step of "
    "the job, with one gradient. Make both backward passes before either step, or let the optimizers take "
    "turns by batch"
)


class ShareState(Enum):
    BETWEEN = auto()  # It has yet to begin, or has found that another micro-batch follows.
    FORWARD = auto()
    BACKWARD = auto()
    COMPLETE = auto()  # The parameters have the whole step's gradient.


class Share:
    """`on_use` is called if the script touches a gradient that it has not asked for. It is to call
    `settle`."""

    def __init__(self, world: World, micro_batches: Iterator[Loaded], on_use: Callable[[], object]) -> None:
        assert world.engine
        self._engine, self._member = world.engine, world.engine._member
        self._batches = micro_batches
        self.state = ShareState.BETWEEN
        self.current: Loaded | None = None  # It is None for a spare.
        self.weight = 0.0  # Of all that this worker has added.
        self._next: list[Loaded | None] = []
        self._kept: list[tuple[nn.Parameter, Tensor | None]] = []
        self._has_lent = False
        self._member.on_gradient_use = on_use

    def begin(self) -> Loaded | None:
        """Returns the next micro-batch, or None if the script is to run a spare."""
        if self._has_lent:
            self._member.tensors.gradients.unbind()
        self.current = self._next.pop() if self._next else next(self._batches, None)
        self.state, self._has_lent = ShareState.FORWARD, False
        if not self.current and not self._kept:  # The script may begin with zero_grad().
            self._kept = [(p, p.grad) for p in self._member.tensors.model.parameters()]
            for p, _ in self._kept:
                p.grad = None
        return self.current

    def _give_back(self) -> None:
        for p, gradient in self._kept:
            p.grad = gradient

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.state not in (ShareState.FORWARD, ShareState.BACKWARD):
            raise DsparamError(SECOND_UPDATE)
        if loaded := self.current:
            is_first = self.state is ShareState.FORWARD
            sizes: dict[str, Any] = {"weight": loaded.weight, "samples": loaded.samples} if is_first else {}
            self.weight += sizes.get("weight", 0)
            self._engine.backward(loss * loaded.scale, **sizes, **options)
        self._give_back()
        self.state = ShareState.BACKWARD

    def settle(self) -> bool:
        """Ends the micro-batch, and returns whether it was the last."""
        if self.state in (ShareState.FORWARD, ShareState.BACKWARD):
            following = next(self._batches, None)
            self._next = [following] if following else []
            self.state = ShareState.BETWEEN if following else ShareState.COMPLETE
            self._give_back()
            self._kept = []
        return self.state is ShareState.COMPLETE

    def lend_partial_gradient(self) -> None:
        """Lets code that is meant for the step's gradient run harmlessly on a copy of this worker's so
        far."""
        batch = self._member.micro_batch.batch
        divisor = max(self.weight, 1) * (batch.loss_scale if batch else 1)
        for entry in self._member.tensors.gradients.entries:
            entry.parameter.grad = (entry.gradient / divisor).to(entry.parameter.dtype)
        self._has_lent = True

    def decline(self) -> None:
        """Runs none of the rest."""
        while not self.settle():
            self.begin()
