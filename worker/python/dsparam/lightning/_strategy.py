"""The strategy, which gives Lightning the job's fit loop and answers for the job's world."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _adapters
from .._library import whole
from .._world import Phase, World
from ..engine import Connection, Engine
from . import _checks, _loggers, _private
from ._checks import refuse
from ._daemons_loop import DaemonsLoop
from ._package import pl
from ._workers_loop import WorkersLoop


def _follow_role(world: World) -> None:
    pl.utilities.rank_zero_only.rank = world.rank  # type: ignore[attr-defined]


def _of_the_world(read: Callable[[World], int], alone: int) -> Any:
    return property(lambda _: read(World.current) if World.current else alone, lambda *_: None)


class DsparamStrategy(pl.strategies.SingleDeviceStrategy):
    """Makes `Trainer.fit` one worker of a job.

    `lengths` has each sample's length, for map-style data, and `max_tokens` caps this worker's micro-batches.
    `logging_batch_size_per_gpu` is the size of a micro-batch in the logged throughput, and nowhere else; by
    default, samples are counted. `options`, such as `job_dir`, find the job as in `dsparam.initialize`.

    A script that uses `pytorch_lightning` must import it before this module. `max_time` counts from each
    worker's own start. ModelCheckpoint's default folder has no version, so that all workers share it.
    """

    strategy_name = "dsparam"
    is_the_scripts = True  # Or else the launcher has made it, for a script that knows nothing of it.

    global_rank = _of_the_world(lambda world: world.rank, 0)
    local_rank = _of_the_world(lambda world: world.local_rank, 0)
    world_size = _of_the_world(lambda world: world.apparent_size, 1)

    def __init__(
        self,
        *,
        lengths: Any = None,
        max_tokens: int | None = None,
        logging_batch_size_per_gpu: int | str = "auto",
        **options: Any,
    ) -> None:
        super().__init__()
        self.lengths, self.max_tokens, self.options = lengths, max_tokens, options
        size: Any = logging_batch_size_per_gpu
        self.logging_batch_size = 0 if size == "auto" else whole("logging_batch_size_per_gpu", size)
        self.engine: Engine | None = (
            None  # It is set before on_fit_start, or with the update on the workers, the first batch.
        )
        self.parallel_devices: list[torch.device] = []  # The Trainer fills in these two.
        self.num_nodes = 1
        self._loop: DaemonsLoop | WorkersLoop | None = None
        self._holding = contextlib.ExitStack()

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    # Setting up.

    def _make_loop(self, trainer: pl.Trainer) -> DaemonsLoop | WorkersLoop:
        connection = Connection(**self.options)
        if not _adapters.updates_on_workers(connection.config):
            return DaemonsLoop(trainer.fit_loop, self, connection)
        world = World.current or World(connection)
        world.require_no_engine()
        world.caps.tokens = world.caps.tokens or self.max_tokens
        world.on_role.append(functools.partial(_follow_role, world))
        _follow_role(world)
        _loggers.prepare(world, trainer)
        return WorkersLoop(trainer.fit_loop, self, world, signal.getsignal(signal.SIGTERM))

    def setup_environment(self) -> None:
        assert self.lightning_module
        trainer = self.lightning_module.trainer
        if len(self.parallel_devices) > 1:
            raise refuse(f"devices={len(self.parallel_devices)}", "dsrun starts a worker for each device")
        super().setup_environment()
        if trainer.state.fn == pl.trainer.states.TrainerFn.FITTING:
            if self._loop:
                raise refuse("a second fit()", "a Trainer is one worker of one job")
            _checks.check_trainer(trainer)
            trainer.fit_loop = self._loop = self._make_loop(trainer)

    def setup(self, trainer: pl.Trainer) -> None:
        is_fitting = trainer.state.fn == pl.trainer.states.TrainerFn.FITTING
        if is_fitting and isinstance(self._loop, DaemonsLoop):
            _checks.check_for_daemons(trainer)
            self._loop.find_job()
        super().setup(trainer)
        if is_fitting and isinstance(self._loop, DaemonsLoop):
            if len(self.optimizers) > 1:
                raise refuse(
                    "several optimizers", "use one, with parameter groups, or set dsparam.update to workers"
                )
            self._loop.declare()

    def teardown(self) -> None:
        if self.engine:
            self.engine.close()
        super().teardown()

    # The world.

    @property
    def is_global_zero(self) -> bool:
        if World.current and not (self.engine and isinstance(self._loop, DaemonsLoop)):
            return World.current.is_main
        return self.engine is None or self.engine.is_main

    def barrier(self, *_: Any, **_options: Any) -> None:
        if World.current:
            World.current.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        """Calls are paired by the function that makes them, since some are made on the main worker alone."""
        return World.current.broadcast(obj, sys._getframe(1).f_code.co_name) if World.current else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Workers on unlike devices may round a metric differently."""
        return (
            World.current.broadcast(bool(decision), sys._getframe(1).f_code.co_name)
            if World.current
            else decision
        )

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        return _adapters.guard_gathered(World.current, tensor, "all_gather") if World.current else tensor

    def on_validation_start(self) -> None:
        if World.current:
            self._holding.enter_context(World.current.hold())

    def on_validation_end(self) -> None:
        self._holding.close()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: "str | os.PathLike[str]", storage_options: Any = None
    ) -> None:
        # The daemon has the real ones. With these, a stock Trainer would resume from zero moments in silence.
        stale = ("optimizer_states", "lr_schedulers") if isinstance(self._loop, DaemonsLoop) else ()
        world = World.current
        with world.main_first("checkpoint") if world else contextlib.nullcontext():
            kept = {key: value for key, value in checkpoint.items() if key not in stale}
            super().save_checkpoint(kept, os.fspath(filepath), storage_options)
        if world and world.is_main and self.engine and world.phase is Phase.IN_STEP:
            self.engine.checkpoint()

    def batch_to_device(self, *args: Any, **options: Any) -> Any:
        batch = super().batch_to_device(*args, **options)
        if isinstance(self._loop, WorkersLoop) and self._loop.trainer.training:
            self._loop.note_transfer(batch)
        return batch

    # Manual optimization.

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **options: Any) -> Tensor:
        assert isinstance(self._loop, WorkersLoop) and self.lightning_module
        _private.call_all(self._loop.trainer, "on_before_backward", closure_loss)
        self._loop.backward(closure_loss, *args, **options)
        _private.call_all(self._loop.trainer, "on_after_backward")
        return closure_loss.detach()

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **options: Any
    ) -> Any:
        assert isinstance(self._loop, WorkersLoop)
        loss = [closure()]
        self._loop.need_gradient()

        def once() -> Any:
            if not loss:
                raise refuse(
                    f"{type(optimizer).__name__}, which calls its closure again", "a step has one gradient"
                )
            return loss.pop()

        return super().optimizer_step(optimizer, once, model, **options)
