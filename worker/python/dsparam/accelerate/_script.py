"""Finds what a script trains, and what else it keeps from step to step, when it makes its first backward
pass."""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._leftovers import parameters_of
from .._library import DsparamError
from .._variables import Key, Variables, has_state
from .._world import World
from . import _private
from ._counters import Line

_NOT_THE_SCRIPT = ("dsparam", "accelerate", "torch", "tqdm", "contextlib", "runpy")


def _list_frames() -> Iterator[FrameType]:
    """Yields the script's own, innermost first."""
    frame = inspect.currentframe()
    while frame:
        module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _NOT_THE_SCRIPT:
            yield frame
        frame = frame.f_back


def list_lines() -> list[Line]:
    return [Line(frame.f_code.co_filename, frame.f_lineno) for frame in _list_frames()]


def _is_like_weights(value: Any, shapes: set[Any]) -> bool:
    """Whether it is a dict or a list of tensors such as the model has, as a moving average may be. A
    subclass's own values() is not called, since it may do anything, such as import every model."""
    items = list(dict.values(value)) if isinstance(value, dict) else value if isinstance(value, list) else []
    return len(items) > 0 and all(type(t) is Tensor and t.shape in shapes for t in items)


def _list_variables(model: nn.Module) -> dict[str, Any]:
    """An object that has several names gets the first."""
    found: dict[int, tuple[str, Any]] = {}
    shapes = {t.shape for t in (*model.parameters(), *model.buffers())}
    for frame in _list_frames():
        attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
        for name, value in [*frame.f_locals.items(), *attributes.items(), *frame.f_globals.items()]:
            if has_state(value) or isinstance(value, Optimizer) or _is_like_weights(value, shapes):
                found.setdefault(id(value), (f"{frame.f_code.co_name}.{name}", value))
    return dict(sorted(found.values(), key=lambda pair: pair[0]))


def _step_only_if(scheduler: Any, is_due: Callable[[], bool]) -> None:
    kind: Any = type(scheduler)

    def step(self: Any, *args: Any, **options: Any) -> None:
        if is_due():
            kind.step(self, *args, **options)

    scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})


class Script:
    """`is_last` says whether this iteration ends a step."""

    def __init__(self, accelerator: Any, is_last: Callable[[], bool]) -> None:
        self.optimizers = [_private.unwrap_optimizer(one) for one in _private.get_optimizers(accelerator)]
        stepped = {id(p) for one in self.optimizers for p in parameters_of(one)}
        models = [one for one in _private.get_models(accelerator) if stepped & set(map(id, one.parameters()))]
        if not models:
            raise DsparamError(
                "give both the model and its optimizer to accelerator.prepare(), before the loop"
            )
        self.model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.models = models

        self._variables = _list_variables(self.model)
        self._others = 0  # The iterations that have not been a step's last.
        self._before: Variables | None = None
        self._refuse_unprepared_optimizers()
        prepared = [one.scheduler for one in _private.get_schedulers(accelerator)]
        own = [
            one for one in self._variables.values() if isinstance(one, LRScheduler) and one not in prepared
        ]
        self.schedulers = prepared + own
        if accelerator.gradient_accumulation_steps == 1:  # The script takes each iteration for a step.
            for scheduler in own:
                _step_only_if(scheduler, is_last)

    def _refuse_unprepared_optimizers(self) -> None:
        ours = set(map(id, self.model.parameters()))
        for name, one in self._variables.items():
            is_unknown = isinstance(one, Optimizer) and _private.unwrap_optimizer(one) not in self.optimizers
            if is_unknown and ours & set(map(id, parameters_of(one))):
                raise DsparamError(
                    f"{name} would step after every batch; give it to accelerator.prepare() too"
                )

    def make_variables(self) -> Variables:
        """Those are moving averages, reference models and their like."""
        return Variables(
            self._variables,
            self.model,
            lambda _, one: not isinstance(one, AcceleratedScheduler | Optimizer),
        )

    def expect_no_change(self) -> None:
        """Comes in an iteration that is not a step's last. Looking takes time, so it is done ever more
        seldom."""
        self._others += 1
        self._before = self.make_variables() if self._others.bit_count() == 1 else None

    def check_unchanged(self) -> None:
        """Comes after each iteration. A buffer may follow every batch."""
        before, self._before = self._before, None
        if not before:
            return
        modules = {name: one for name, one in self._variables.items() if isinstance(one, nn.Module)}
        buffers = {Key(name, key) for name, one in modules.items() for key, _ in one.named_buffers()}
        if changed := before.find_changed().keys() - buffers:
            raise DsparamError(
                f"{min(changed).name} changes with every batch, and workers run unequal numbers of "
                "them. Update it under `if accelerator.sync_gradients:`"
            )

    def compare_with_main(self, world: World, variables: Variables, number: int) -> None:
        """Comes at the end of that step's body, ever more seldom."""
        if (number + 1).bit_count() == 1 and world.size > 1:
            ours = {key.name for key in variables.find_changed()}
            for name in sorted(world.broadcast(ours, "changes") - ours):
                world.warn_once(
                    f"{name} changes on the main worker alone, so it would be lost with that worker. Update "
                    "it on all"
                )
