"""Runs a script's own loop, `for batch in loader:`, as a worker's.

The script's first batch is the stock one, and the worker joins in its backward pass. From then on the loader
gives this worker's micro-batches, and `sync_gradients` is true in the last of each step. Accelerate's
optimizers and schedulers do nothing in the others. A step's body lasts until the script asks for another
batch, so it includes the code between two epochs, and that after the last.
"""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from .. import _adapters
from .._library import DsparamError, JobEnded, Restart
from .._member import is_out_of_memory
from .._order import Order
from .._order_feed import load_spare
from .._share import SECOND_UPDATE, Share
from .._steps import Step
from .._training_state import checksums
from .._world import Phase, World
from . import _counters, _private, _replay
from ._choice import FirstBatch, LoaderChoice
from ._loader import Loader
from ._script import Script, list_lines


class Iteration(Enum):
    NONE = auto()  # The script is outside its loop.
    FORWARD = auto()
    ASKED = auto()  # It has wanted to know whether this is a step's last, and has made no backward pass.
    BACKWARD = auto()
    NOT_LAST = auto()
    LAST = auto()


class Loop:
    def __init__(self, world: World, accelerator: Any, is_fp16: bool) -> None:
        self._world, self._accelerator, self._is_fp16 = world, accelerator, is_fp16
        self.iteration = Iteration.NONE
        self.resumed_steps = 0  # The script has loaded a state that this job has saved after so many.
        self._choice = LoaderChoice(world)
        self._step: Step | None = None
        self._share: Share | None = None  # A step that is past has none.
        self._pending: list[Any] = []  # A micro-batch that has begun, and that the script has yet to get.
        self._count = 0  # Of the iterations in this step.
        self._is_step_over = True
        self._is_misaligned = False  # The script's epochs have ceased to be the job's.
        self._unread: list[_counters.Line] = []  # Those of the first backward pass, until they are checked.
        self._holding, self._replaying = contextlib.ExitStack(), contextlib.ExitStack()

    @property
    def step(self) -> Step | None:
        return self._step

    @property
    def _first(self) -> FirstBatch | None:
        return self._choice.chosen

    # Loaders.

    def wrap(self, prepared: Any) -> Loader:
        self._choice.add(prepared)
        ranks = 1 if self._accelerator.split_batches else self._world.size
        return Loader(prepared, ranks, self._iterate, self._choice.measure)

    def _is_training(self) -> bool:
        return any(model.training for model in _private.get_models(self._accelerator))

    def _iterate(self, loader: Loader) -> Iterator[Any]:
        self.note_break()
        if loader.skipped and not len(loader):
            return
        if not self._first and torch.is_grad_enabled():
            if (yield from self._choice.try_out(loader, may_cut=self._is_training())):
                yield from self._run_pass(is_begun=True)
        elif self._first and self._trains_on(loader, self._first):
            yield from self._run_pass(is_begun=False)
        else:  # What a replay finds out is of no use, so it gets just one batch.
            stop = loader.skipped + 1 if self._world.phase is Phase.REPLAYING else None
            with self._world.hold(), self._world.gathering():
                yield from itertools.islice(loader.prepared, loader.skipped, stop)

    def _trains_on(self, loader: Loader, first: FirstBatch) -> bool:
        """A script may also evaluate on the training loader, or take one batch of it to look at."""
        if loader.prepared is not first.loader.prepared or self.iteration is not Iteration.NONE:
            return False
        is_evaluating = not torch.is_grad_enabled() or (
            self._began_in_training_mode and not self._is_training()
        )
        line = list_lines()[0]
        return not is_evaluating and (
            line == first.lines[0] or _counters.is_looping(line) or not _counters.is_looping(first.lines[0])
        )

    # Joining.

    def _join(self) -> None:
        world, accelerator = self._world, self._accelerator
        first = self._choice.choose()
        self._began_in_training_mode, self._unread = self._is_training(), list_lines()
        if world.is_uneven:
            self._read_counters()
        if not accelerator.gradient_state.sync_with_dataloader:
            raise DsparamError("sync_with_dataloader=False would let a step span two epochs; leave it out")
        self._script = Script(accelerator, self.settle)
        order = self._order = Order(
            world,
            first.loader.batches,
            first.start,
            accumulation=accelerator.gradient_accumulation_steps,
            set_epoch=first.loader.prepared.set_epoch,
            splits_batches=accelerator.split_batches,
        )
        for _ in range(self.resumed_steps):
            order.advance()
        engine = _adapters.initialize(
            world,
            self._script.model,
            self._script.optimizers,
            self._script.schedulers if self._updates_here else [],
            update="workers" if self._updates_here else "daemons",
            order=order,
            keeps_batches=True,
            max_steps=None,
            offer={"train_batch_size": order.step_size, "fp16": {"enabled": self._is_fp16}}
            | ({} if self._updates_here else self._offer_clipping()),
        )
        self._variables = self._script.make_variables()
        engine.register_state("script", self._variables, per_worker=False)
        world.on_exit.append(self._finish)
        world.on_error.append(self._shrink_if_out_of_memory)
        self._steps = world.steps(engine, order, self.resumed_steps)

        before = checksums(self._script.model.parameters())
        self._begin_step()
        loaded = self._share and self._share.begin()
        is_same = first.is_whole and order.lease_size == order.size and order.start.is_as(first.start)
        if loaded and not (
            is_same and loaded.position == 0 and before == checksums(self._script.model.parameters())
        ):
            self._pending = [loaded.batch]  # The batch that the script has run is not this worker's.
        self._begin_iteration()

    @property
    def _updates_here(self) -> bool:
        return _adapters.updates_on_workers(self._world.connection.config)

    def _offer_clipping(self) -> dict[str, Any]:
        """The daemons' default is to clip, and a script's is not to."""
        return {} if "gradient_clipping" in self._world.connection.config else {"gradient_clipping": 0}

    def _read_counters(self) -> None:
        lines, self._unread = self._unread, []
        if self._first and lines:
            _counters.check(self._first.lines, lines)

    # A pass over the training loader.

    def _begin_step(self) -> bool:
        """Returns False if the loader is empty."""
        if self._accelerator.gradient_accumulation_steps != self._order.accumulation:
            raise DsparamError("gradient_accumulation_steps has changed, and a job's steps keep their size")
        if not self._order.advance():
            return False
        if self._step and not self._step.is_past:
            self._script.compare_with_main(self._world, self._variables, self._step.number)
        self._holding.close()
        was_past = self._step and self._step.is_past
        self._step, self._count, self._is_step_over = next(self._steps, None), 0, False
        if not self._step:  # An operator, or the end of the main worker's script, has stopped the job.
            raise JobEnded
        self._share = (
            None
            if self._step.is_past
            else Share(self._world, self._world.micro_batches(self._step), self._on_gradient_use)
        )
        if not self._step.is_past:
            self._replaying.close()
        elif not was_past:
            _replay.skip_forward_passes(self._script.models, self._replaying)
        return True

    def _begin_iteration(self) -> None:
        self.iteration, self._count = Iteration.FORWARD, self._count + 1
        self._accelerator.gradient_state.sync_gradients = False

    def _take_batch(self) -> Any:
        assert self._first
        if not self._pending and self._share and (loaded := self._share.begin()):
            self._pending = [loaded.batch]
        self._begin_iteration()
        if not self._share:
            return copy.deepcopy(self._first.copy)
        batch = self._pending.pop() if self._pending else load_spare(self._order)
        device = getattr(self._first.loader.prepared, "device", self._accelerator.device)
        return send_to_device(batch, device, self._accelerator.non_blocking) if device else batch

    def _end_iteration(self) -> None:
        has_batch = self._pending or (self._share and self._share.current)
        if self.iteration is Iteration.BACKWARD or (
            self.iteration in (Iteration.FORWARD, Iteration.ASKED) and not has_batch
        ):
            raise DsparamError(
                "an iteration has ended without accelerator.backward() and then optimizer.step(). To "
                "accumulate gradients, call both each time, inside `with accelerator.accumulate(model):`; to "
                "evaluate on the training loader, call model.eval() first"
            )
        self._script.check_unchanged()
        if self._is_step_over and self._count != len(self._order.groups):
            self._read_counters()

    def _run_pass(self, is_begun: bool) -> Iterator[Any]:
        if is_begun:
            self._end_iteration()
        else:
            self._is_misaligned |= not self._order.ends_epoch and not self._order.end_epoch()
        try:
            while not (self._is_step_over and is_begun and self._order.ends_epoch):
                if self._is_step_over and not self._begin_step():
                    break
                is_begun = True
                yield self._take_batch()
                self._end_iteration()
        finally:
            if self._step:  # A script's generator may keep the pass open until Python exits.
                self._leave_pass()

    def _leave_pass(self) -> None:
        self.iteration = Iteration.NONE
        self._accelerator.gradient_state.sync_gradients = True
        if self._is_step_over:
            self._holding.enter_context(self._world.hold())

    def note_break(self) -> None:
        """Comes when the script goes on outside its loop. A `break` before the forward pass leaves a step
        open, which all workers then decline. That cannot be done as the loop ends, since an exception looks
        the same."""
        if self.iteration is not Iteration.NONE or self._is_step_over or not self._step:
            return
        self._is_step_over, self._pending = True, []
        if self._share and not self._share.weight:
            self._share.decline()
        if self._share and (self._share.weight or (not self._step.is_past and self._step.weight)):
            raise DsparamError(
                "the script has left its loop in the middle of a step. Leave it where "
                "accelerator.sync_gradients is true, and for a reason that is the same on every worker"
            )

    # What the Accelerator and its optimizers call.

    def backward(self, loss: Tensor, **options: Any) -> None:
        if not self._first:
            self._join()
        if self.iteration is Iteration.NONE:
            raise DsparamError(
                "accelerator.backward() comes inside the loop over the one loader that it began with"
            )
        if self.iteration is Iteration.ASKED:
            raise DsparamError(
                "sync_gradients has been read, or an optimizer stepped, before accelerator.backward(). Only "
                "after that is it known whether this is the worker's last batch of the step"
            )
        if self._is_misaligned:
            raise DsparamError(
                "the script has left an epoch early, which needs drop_last=True and full steps"
            )
        if self.iteration in (Iteration.NOT_LAST, Iteration.LAST):
            raise DsparamError(SECOND_UPDATE)
        if self._share and not self._pending:
            self._share.backward(loss, **options)
        if self.iteration is Iteration.FORWARD:
            self.iteration = Iteration.BACKWARD

    def settle(self) -> bool:
        """Returns whether this iteration ends a step. The first call after a backward pass waits to find
        out."""
        if self.iteration is Iteration.FORWARD:
            self.iteration = Iteration.ASKED
        elif self.iteration is Iteration.BACKWARD:
            assert self._first and self._step
            is_last = (
                not self._pending and self._share.settle()
                if self._share
                else self._count >= len(self._order.groups)
            )
            self.iteration, self._is_step_over = Iteration.LAST if is_last else Iteration.NOT_LAST, is_last
            self._accelerator.gradient_state.sync_gradients = is_last
            if self._share and not is_last:
                self._script.expect_no_change()
            prepared = self._first.loader.prepared
            prepared.end_of_dataloader, prepared.remainder = is_last and self._order.ends_epoch, -1
            has_overflowed = is_last and self._is_fp16 and not self._step.is_past and self._step.skipped
            for optimizer in _private.get_optimizers(self._accelerator):
                _private.note_overflow(optimizer, has_overflowed)
        return self.iteration in (Iteration.NONE, Iteration.LAST)

    def _on_gradient_use(self) -> None:
        if not self.settle() and self._share:
            self.warn_if_unguarded("the script's use of p.grad")
            self._share.lend_partial_gradient()

    def warn_if_unguarded(self, what: str) -> None:
        if self._order.accumulation > 1:
            self._world.warn_once(
                f"{what} changes only the whole step's gradient, and not the sums on the way to it. If that "
                "is meant, put it under `if accelerator.sync_gradients:`"
            )

    # Leaving.

    def _finish(self) -> None:
        world = self._world
        self._leave_pass()
        self.note_break()
        count, self._step = str(self._step.number + 1 if self._step else 0).encode(), None
        if world.phase is Phase.REPLAYING and world.store.get("script-steps") == count:
            world.warn_once("the job has already run this script to its end; its model is in its directory")
            raise JobEnded
        if world.phase is Phase.REPLAYING:
            raise DsparamError(
                f"the script has ended at step {int(count)}, while this worker was catching up with the job. "
                "Its evaluations meanwhile are of an untrained model, and may have made it stop early. To "
                "resume such a script, have it load_state() from the job's latest save_state()"
            )
        assert world.engine
        was_main = world.is_main
        if world.engine.done or not world.broadcast(was_main, "end"):
            world.engine.close()
            if world.is_main and not was_main:
                raise RuntimeError(
                    "the main worker was lost after the last step, and may not have written its files"
                )
            return
        self._holding.close()
        world.store.set("script-steps", count)
        world.engine._member.ignore_later_changes()
        world.end_training()

    def _shrink_if_out_of_memory(self, error: BaseException) -> BaseException:
        """A script cannot be made to run a forward pass again, so a new process takes smaller batches."""
        size = self._share.current.samples if self._share and self._share.current else 0
        if (
            not is_out_of_memory(error)
            or size <= 1
            or self.iteration not in (Iteration.FORWARD, Iteration.NONE)
        ):
            return error
        self._world.remember_cap(size // 2)
        return Restart(f"out of memory; starting again with micro-batches of {size // 2} samples")
