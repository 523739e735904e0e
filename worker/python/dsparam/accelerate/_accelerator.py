"""What a script's Accelerator becomes under the launcher. It passes the loop's calls on to Loop."""

import contextlib
import json
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, data_loader
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor
from torch.utils.data import DataLoader

from .._library import DsparamError
from .._world import Phase, World
from . import _private
from ._loader import Loader
from ._loop import Iteration, Loop

_stock_skip = data_loader.skip_first_batches
_NOTE = "dsparam.json"  # In a saved state.
_WAS_MEASURED = "dsparam_was_measured"
_PLUGINS = (
    "fsdp_plugin",
    "deepspeed_plugin",
    "deepspeed_plugins",
    "megatron_lm_plugin",
    "parallelism_config",
)


def skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    return (
        dataloader.skip(num_batches) if type(dataloader) is Loader else _stock_skip(dataloader, num_batches)
    )


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    loop: Loop

    def step(self, closure: Any = None) -> None:
        if closure:
            raise DsparamError(
                "a step has one gradient, so an optimizer cannot ask for more through a closure"
            )
        if self.loop.settle() and not (self.loop.step and self.loop.step.is_past):
            super().step()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Before the backward pass, it can only be meant for the last step's gradient."""
        if self.loop.iteration is Iteration.FORWARD:
            self.optimizer.zero_grad(**{} if set_to_none is None else {"set_to_none": set_to_none})
        elif self.loop.settle():
            super().zero_grad(set_to_none)


class _Scheduler(AcceleratedScheduler):  # type: ignore[misc]
    loop: Loop
    repeats: int

    def step(self, *args: Any, **options: Any) -> None:
        for _ in range(self.repeats if self.loop.settle() else 0):
            super().step(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "loop"}


class JobAccelerator(Accelerator):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        for name in _PLUGINS:
            if options.get(name):
                raise DsparamError(
                    f"dsparam cannot honour {name}, since every worker holds the whole model: leave it out"
                )
        assert World.current
        self._world = world = World.current
        self._has_sized_for_ranks = False
        with world.alone():
            super().__init__(*args, **options)
        self._loop = Loop(world, self, _private.take_scaler(self))
        world.on_barrier.append(self._loop.note_break)
        world.on_promotion.append(self._start_trackers)

    # Ranks.

    @property
    def num_processes(self) -> int:
        self._has_sized_for_ranks |= not self._world.is_alone
        return self._world.apparent_size

    @property
    def process_index(self) -> int:
        return self._world.rank

    @property
    def local_process_index(self) -> int:
        return self._world.local_rank

    # Preparing.

    def prepare(self, *args: Any, **options: Any) -> Any:
        self._has_sized_for_ranks |= any(getattr(one, _WAS_MEASURED, False) for one in args)
        with self._world.alone():
            return super().prepare(*args, **options)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **options: Any) -> Any:
        with self._world.alone():
            prepared = super().prepare_data_loader(data_loader, *args, **options)
        return prepared if type(prepared) is Loader else self._loop.wrap(prepared)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **options: Any) -> Any:
        prepared = super().prepare_optimizer(optimizer, *args, **options)
        prepared.__class__, prepared.loop = _Optimizer, self._loop
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Under `accelerate launch` it takes a step for each rank, and a script that knows that makes it so
        much longer. Any other script means what it does in one process."""
        prepared = super().prepare_scheduler(scheduler)
        prepared.__class__, prepared.loop, prepared.repeats = _Scheduler, self._loop, 1
        if self.step_scheduler_with_optimizer and not self.split_batches and self._world.size > 1:
            prepared.repeats = self._world.size if self._has_sized_for_ranks else 1
            if prepared.repeats == 1:
                self._world.warn_once(
                    "the scheduler takes one step in each of the job's, as under python. Under accelerate "
                    f"launch it would take {self._world.size}; if it is sized for that, read "
                    "accelerator.num_processes before prepare()"
                )
        return prepared

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return skip_first_batches(dataloader, num_batches)

    # The loop.

    @contextlib.contextmanager
    def accumulate(self, *_models: Any) -> Iterator[None]:
        yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        self._loop.backward(loss, **options)

    @property
    def sync_gradients(self) -> bool:
        return self._loop.settle()

    @sync_gradients.setter
    def sync_gradients(self, _value: bool) -> None:
        raise DsparamError("the job decides where a step ends, so sync_gradients cannot be set")

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        if self._loop.settle():
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self._loop.warn_if_unguarded("clip_grad_norm_")
        return torch.zeros((), device=self.device)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self._loop.settle():
            super().clip_grad_value_(parameters, clip_value)
        else:
            self._loop.warn_if_unguarded("clip_grad_value_")

    def set_trigger(self) -> None:
        """In a micro-batch it reaches every worker, at the step's end."""
        if self._world.engine and self._world.phase is Phase.IN_MICRO_BATCH:
            self._world.engine.add_metrics({"triggers": 1})
        else:
            super().set_trigger()

    def check_trigger(self) -> bool:
        if not self._loop.settle():
            return False
        step = self._loop.step
        is_set = (
            step
            and not step.is_past
            and self._loop.iteration is Iteration.LAST
            and "triggers" in step.metrics
        )
        return bool(super().check_trigger() or is_set)

    # Files.

    def _note_step(self, _models: Any, _weights: Any, directory: str) -> None:
        """The job's seed stands for the job."""
        if self._loop.step:
            note = {"job": self._world.seed, "steps": self._loop.step.number + 1}
            (Path(directory) / _NOTE).write_text(json.dumps(note))

    def _read_step(self, _models: Any, directory: str) -> None:
        path = Path(directory) / _NOTE
        note = json.loads(path.read_text()) if path.exists() else {}
        self._loop.resumed_steps = note["steps"] if note.get("job") == self._world.seed else 0

    def save_state(self, output_dir: str | None = None, *args: Any, **options: Any) -> Any:
        world, project = self._world, self.project_configuration
        with world.hold(), world.main_first("state"):
            if not world.is_main:
                project.iteration += 1
                is_named = project.automatic_checkpoint_naming
                return (
                    os.path.join(self.project_dir, "checkpoints", f"checkpoint_{project.iteration - 1}")
                    if is_named
                    else output_dir
                )
            with self.register_save_state_pre_hook(self._note_step):
                saved = super().save_state(output_dir, *args, **options)
        if world.engine and not world.engine.done:
            world.engine.checkpoint()
        return saved

    def load_state(self, input_dir: str | None = None, *args: Any, **options: Any) -> None:
        """A worker that joins may find a later state than the job began with, and count on from there."""
        with self.register_load_state_pre_hook(self._read_step):
            super().load_state(input_dir, *args, **options)

    def init_trackers(self, *args: Any, **options: Any) -> None:
        if self._world.is_main:
            with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError):
                self._world.store.set("trackers", pickle.dumps((args, options)))
        super().init_trackers(*args, **options)

    def _start_trackers(self) -> None:
        """Scripts start them only on the main process."""
        if not self.trackers and (content := self._world.store.get("trackers")):
            args, options = pickle.loads(content)
            super().init_trackers(*args, **options)


def watch_lengths() -> None:
    """Has each DataLoader note that it has been asked for its length."""
    stock = DataLoader.__len__

    def measure(loader: Any) -> int:
        setattr(loader, _WAS_MEASURED, True)
        return stock(loader)

    DataLoader.__len__ = measure  # type: ignore[method-assign]
