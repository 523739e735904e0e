"""With the update on the workers, Lightning's own loop runs on every one of them, as it does under DDP.

For each step it goes through as many iterations as it would have had batches. The first runs all of this
worker's micro-batches, and leaves the whole step's gradient. Clipping, the optimizer, schedulers, callbacks,
validation and checkpoints are then Lightning's.
"""

import contextlib
import math
import signal
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _adapters, _rng
from .._batches import Batches, Divided, length_of, tensors_in
from .._order import Order, Start, count_groups
from .._order_feed import Loaded, load_spare
from .._patching import patched
from .._per_batch import PerBatchChanges
from .._share import Share
from .._steps import Step
from .._world import Phase, World
from ..engine import Engine
from . import _private
from ._checks import refuse
from ._package import MisconfigurationException, pl
from ._state import TrainerState
from ._step_logs import StepLogs

if TYPE_CHECKING:
    from ._strategy import DsparamStrategy


class _NotLast(BaseException):
    """Ends a training_step that has got to its update, when this worker has another micro-batch to run."""


class _Combined:
    """Several loaders as one."""

    def __init__(self, loaders: Any) -> None:
        is_combined = isinstance(loaders, pl.utilities.CombinedLoader)
        self.loaders = loaders if is_combined else pl.utilities.CombinedLoader(loaders, "max_size_cycle")

    def __len__(self) -> int:
        return len(iter(self.loaders))

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.loaders)


class _Fetcher:
    """What Lightning's loop takes its batches from."""

    fetched, done = 0, False

    def __init__(self, loop: "WorkersLoop") -> None:
        self._loop = loop

    def __iter__(self) -> "_Fetcher":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        batch, self.done = self._loop.begin_iteration()
        return batch, 0, 0

    def teardown(self) -> None:
        pass


def _note_contents(batch: Any) -> list[tuple[int, int]]:
    return [(id(t), t._version) for t in tensors_in(batch)]


class WorkersLoop(_private.FitLoop):
    """`on_sigterm` is the handler from before Lightning's, which would not let the worker drain."""

    engine: Engine

    def __init__(self, stock: Any, strategy: "DsparamStrategy", world: World, on_sigterm: Any) -> None:
        super().__init__(stock)
        self._strategy, self._world, self._on_sigterm = strategy, world, on_sigterm
        self._steps: Iterator[Step] | None = None
        self._share: Share | None = None
        self._left = 0  # The iterations that this step has yet to begin.
        self._has_run = False  # This worker's share of the step.
        self._shown: Loaded | None = None  # Lightning's hooks get this one, or else a spare.
        self._outputs: dict[str, Any] = {}  # Of the last training_step.
        # The batch and the outputs for each iteration's hooks.
        self._pairs: list[tuple[Any, dict[str, Any]]] = []

    # Setting up.

    def setup_data(self) -> None:
        if self.has_data or not pl.utilities.model_helpers.is_overridden(
            "training_step", self.trainer.lightning_module
        ):
            return
        with self._world.alone():
            loader = self.make_loader()
        is_several = isinstance(loader, pl.utilities.CombinedLoader | Mapping) or (
            isinstance(loader, Sequence)
            and all(isinstance(one, torch.utils.data.DataLoader) for one in loader)
        )
        self._batches = Batches(_Combined(loader) if is_several else loader)
        self._start = Start.now(loader)
        self.set_up_data_with(
            Divided(self._batches.loader, count_groups(self._batches, self._world.size)), _Fetcher(self)
        )

    def _set_epoch(self, epoch: int) -> None:
        loader = self._batches.loader
        for one in loader.loaders.flattened if isinstance(loader, _Combined) else [loader]:
            for sampler in (
                getattr(one, "sampler", None),
                getattr(getattr(one, "batch_sampler", None), "sampler", None),
            ):
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)

    def _count_steps(self) -> int | None:
        """Lightning counts a step for each optimizer that manual optimization steps."""
        trainer, start = self.trainer, self._order.start
        if not trainer.lightning_module.automatic_optimization or start.epoch or start.groups:
            return None
        count = trainer.estimated_stepping_batches
        return int(count) if 0 < count < math.inf else None

    def _join(self) -> Iterator[Step]:
        trainer, world, limit = self.trainer, self._world, self.trainer.limit_train_batches
        start = self._start._replace(
            epoch=trainer.current_epoch, groups=self.epoch_loop.batch_progress.current.ready
        )
        is_counted = length_of(self._batches.loader) is None and isinstance(limit, int)
        self._order = Order(
            world,
            self._batches,
            start,
            accumulation=trainer.accumulate_grad_batches,
            set_epoch=self._set_epoch,
            limit=int(limit if is_counted else self.max_batches)
            if is_counted or self.max_batches < math.inf
            else None,
        )
        is_fp16 = getattr(trainer.precision_plugin, "scaler", None) is not None
        if is_fp16:  # The job scales the loss instead, alike for all workers.
            trainer.precision_plugin.scaler = None  # type: ignore[attr-defined]
        self.engine = self._strategy.engine = _adapters.initialize(
            world,
            trainer.lightning_module,
            [one for one in trainer.optimizers if one.param_groups],
            [],
            update="workers",
            order=self._order,
            keeps_batches=True,
            max_steps=self._count_steps(),
            offer={"train_batch_size": self._order.step_size, "fp16": {"enabled": is_fp16}},
        )
        self._logs = StepLogs(world, trainer.lightning_module)
        self._changes = PerBatchChanges(world, trainer.lightning_module, {"self": trainer.lightning_module})
        self._state = TrainerState(trainer, self._logs)
        self.engine.register_state("lightning", self._state)
        return world.steps(self.engine, self._order)

    def run(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)
        automatic, manual = self.epoch_loop.automatic_optimization, self.epoch_loop.manual_optimization
        self._stock_manual = manual.run
        with patched(automatic, run=self._run_automatic), patched(manual, run=self._run_manual):
            super().run()

    def on_run_end(self) -> None:
        if self._steps:
            self._world.end_training()
        super().on_run_end()

    # Iterations.

    def _replay_epoch_end(self) -> None:
        """A hook may count on the epoch's outputs, which this worker lacks."""
        try:
            _private.call_callbacks(self.trainer, "on_train_epoch_end", monitoring_callbacks=False)
            _private.call_module(self.trainer, "on_train_epoch_end")
        except Exception as error:
            self._world.warn_once(
                f"on_train_epoch_end has failed for an epoch that this worker has missed ({error!r}). If it "
                "goes on to change the data or the model, do that in on_train_epoch_start instead"
            )

    def _advance(self) -> None:
        """A worker that is catching up runs the hooks between epochs, since they build and change
        things."""
        order, was_at_end = self._order, self._order.ends_epoch
        if not was_at_end and order.groups and self.trainer.current_epoch > order.epoch and self._has_run:
            raise refuse(
                "-1 from on_train_batch_start", "a job's epochs cannot be cut short; use limit_train_batches"
            )
        if not order.advance():
            self.trainer.should_stop = True
            raise StopIteration
        if was_at_end:
            self._logs.epoch_sums = {}
        if order.epoch > self.trainer.current_epoch:
            self._replay_epoch_end()
            self.epoch_progress.increment_by(1)
            _private.call_all(self.trainer, "on_train_epoch_start")

    def _begin_step(self) -> None:
        self._steps = self._steps or self._join()
        if self.trainer.accumulate_grad_batches != self._order.accumulation:
            raise refuse("a change of accumulate_grad_batches", "a step keeps its size")
        while True:
            self._advance()
            self._has_run = False
            if not (step := next(self._steps, None)):  # An operator or another worker has stopped the job.
                self.trainer.should_stop, self.min_epochs, self.epoch_loop.min_steps = True, None, None
                raise StopIteration
            if not step.is_past:
                break
        self._step, self._left = step, len(self._order.groups)
        self._shown = self.engine.preview(step)
        self._pairs = [(self._shown.batch if self._shown else load_spare(self._order), {})]

    def _get_pair(self) -> tuple[Any, dict[str, Any]]:
        return self._pairs[(len(self._order.groups) - 1 - self._left) % len(self._pairs)]

    def begin_iteration(self) -> tuple[Any, bool]:
        """Returns the batch for Lightning's hooks, and whether it ends the epoch."""
        if self.skips_backward:
            return self._begin_iteration_alone()
        if not self._left:
            self._begin_step()
        self._left -= 1
        return self._get_pair()[0], not self._left and self._order.ends_epoch

    def _begin_iteration_alone(self) -> tuple[Any, bool]:
        """Weight averaging ends with an epoch of forward passes, for BatchNorm. Every worker runs all of
        it."""
        self._world.end_training()
        if not self._left:
            self._order.advance()
            self._left = len(self._order.groups)
        group, self._left = self._order.groups[-self._left], self._left - 1
        self._rest = [batch for items in group for _, batch in self._batches.load(items, self._world.caps)]
        return self._rest.pop(0), not self._left and self._order.ends_epoch

    # Micro-batches.

    def _make_arguments(
        self, loaded: Loaded | None, first: "OrderedDict[str, Any]"
    ) -> "OrderedDict[str, Any]":
        """`first` are those for the batch that the hooks have seen. If they change batches, they see all."""
        if loaded is self._shown or not loaded:
            return first
        index = self.batch_idx + loaded.position // (self._order.step_size // self._order.accumulation)
        batch = _private.transfer(self.trainer, loaded.batch)
        if self._hooks_change_batches:
            _private.call_all(self.trainer, "on_train_batch_start", batch, index)
        return self.make_arguments(batch, index)

    def note_transfer(self, batch: Any) -> None:
        self._contents = _note_contents(batch)

    def _begin_share(self, arguments: "OrderedDict[str, Any]") -> None:
        self._has_run = True
        self._hooks_change_batches = _note_contents(next(iter(arguments.values()))) != self._contents
        if (sums := self._state.missed_logs) is not None:
            self.forget_training_logs()
            self._logs.epoch_sums, self._state.missed_logs = {}, None
            self._logs.log(sums)

    def _forward(self, arguments: "OrderedDict[str, Any]", samples: int) -> Tensor | None:
        with self._logs.taking(self._step, samples), torch.enable_grad():
            result = _private.call_strategy(self.trainer, "training_step", *arguments.values())
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if result is not None and not isinstance(outputs.get("loss"), Tensor):
            raise MisconfigurationException('training_step must return a loss, a dict with a "loss", or None')
        self._outputs = outputs | {"loss": None}
        loss: Tensor | None = outputs["loss"]
        return loss

    def _train_on(self, loaded: Loaded, arguments: "OrderedDict[str, Any]") -> None:
        if (loss := self._forward(arguments, loaded.samples)) is None:
            return
        _private.call_all(self.trainer, "on_before_backward", loss)
        weight = self._outputs.get("weight") if self._strategy.is_the_scripts else None
        scale, weight = (loaded.scale, loaded.weight) if weight is None else (1, weight)
        self.engine.backward(loss * scale, weight, loaded.samples)

    def _run_share(self, arguments: "OrderedDict[str, Any]") -> None:
        for loaded in self._changes.watch(self._world.micro_batches(self._step)):
            with self.engine.survive_out_of_memory():
                self._train_on(loaded, self._make_arguments(loaded, arguments))
                if self._shown and loaded is self._shown:
                    self._pairs[0] = loaded.batch, self._outputs
                elif len(self._pairs) < len(self._order.groups):
                    self._pairs.append((loaded.batch, self._outputs))
        if not self._pairs[0][1]:  # The hooks are to get outputs for the batch that they have seen.
            device = self.engine.device
            with _rng.using(_rng.get_states(device), device):
                self._forward(arguments, 0)
            self._pairs[0] = self._pairs[0][0], self._outputs

    def _run_alone(self, index: int, arguments: "OrderedDict[str, Any]") -> Any:
        others = (self.make_arguments(_private.transfer(self.trainer, batch), index) for batch in self._rest)
        for given in [arguments, *others]:
            loss = self._forward(given, 1)
        if not self.is_accumulating:
            self.step_optimizer(index, lambda: loss)
        return {}

    def _run_automatic(self, optimizer: Any, index: int, arguments: "OrderedDict[str, Any]") -> Any:
        if self.skips_backward:
            return self._run_alone(index, arguments)
        step = self._step
        if not self._has_run:
            self._begin_share(arguments)
            self.zero_grad(optimizer, index)
            self._run_share(arguments)
            self._logs.log(step.metrics)
            _private.call_all(self.trainer, "on_after_backward")
        loss = torch.tensor(step.loss / self._order.accumulation, device=self.engine.device)
        if not self.is_accumulating:
            self.step_optimizer(index, lambda: loss)
        return self._get_pair()[1] | {"loss": loss} if step.has_loss else {}

    # Manual optimization.

    def _run_manual(self, arguments: "OrderedDict[str, Any]") -> Any:
        self._begin_share(arguments)
        share = self._share = Share(
            self._world, self._changes.watch(self._world.micro_batches(self._step)), self.need_gradient
        )
        parameters = [(p, p.requires_grad) for p in self.trainer.lightning_module.parameters()]
        while True:
            loaded, outputs = share.begin(), None
            with contextlib.suppress(_NotLast), self.engine.survive_out_of_memory():
                with self._logs.taking(self._step, loaded.samples if loaded else 0):
                    outputs = self._stock_manual(self._make_arguments(loaded, arguments))
                if share.settle():
                    break
            for p, was_trained in parameters:  # toggle_optimizer() may be half done.
                p.requires_grad_(was_trained)
        self._logs.log(self._step.metrics)
        return outputs

    def backward(self, loss: Tensor, *args: Any, **options: Any) -> None:
        assert self._share
        if args:
            options["gradient"] = args[0]
        self._share.backward(loss, **options)

    def need_gradient(self) -> None:
        if self._share and self._world.phase is not Phase.ENDED and not self._share.settle():
            raise _NotLast
