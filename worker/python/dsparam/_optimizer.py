"""Translates a torch optimizer and its scheduler into the daemon's terms.

The daemon makes every update, so the optimizer never takes a step. It only supplies its type and options, and
carries the learning rates between the user's code and the job.
"""

import copy
import math
import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

_ADAM = ("betas", "eps", "weight_decay")
_OPTIONS: dict[type, tuple[str, ...]] = {
    torch.optim.SGD: ("momentum", "dampening", "nesterov", "weight_decay"),
    torch.optim.Adam: _ADAM,
    torch.optim.AdamW: _ADAM,
    torch.optim.Adagrad: ("eps", "lr_decay", "initial_accumulator_value", "weight_decay"),
}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, bool) else float(value)


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def describe(optimizer: Optimizer, scheduled: bool) -> tuple[str, list[dict[str, Any]]]:
    """Returns the config's `optimizer.type`, and `optimizer.params` for each group."""
    kind = type(optimizer)
    if kind not in _OPTIONS:
        raise ValueError(
            f"the optimizer {kind.__name__} is not supported: pass torch's SGD, Adam, AdamW or Adagrad, "
            "or name Lamb or Lion in the config"
        )
    if any(float(state.get("step", 1)) > 0 for state in optimizer.state.values() if state):
        raise ValueError("the optimizer has already taken steps; the daemon keeps its state, and resumes it")
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        for option in ("amsgrad", "maximize", "differentiable"):
            if group.get(option):
                raise ValueError(f"{option}=True, in the optimizer's group {index}, is not supported")
        params = {key: _plain(group[key]) for key in _OPTIONS[kind]}
        params["lr"] = float(group.get("initial_lr", group["lr"]) if scheduled else group["lr"])
        if kind is torch.optim.Adam:  # To DeepSpeed, "Adam" is AdamW unless told otherwise.
            params["adam_w_mode"] = bool(group.get("decoupled_weight_decay"))
        groups.append(params)
    return kind.__name__, groups


class Schedule:
    """Works out a scheduler's values at any update. It steps a copy, so that it can start over after a
    rollback."""

    def __init__(self, scheduler: Any, optimizer: Optimizer) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            raise ValueError(
                "ReduceLROnPlateau depends on more than the step: step it yourself, on the main worker"
            )
        if scheduler.optimizer is not optimizer:
            raise ValueError("lr_scheduler must be of the optimizer that is given with it")
        self._first = self._copy(scheduler)
        self._now, self._update = self._copy(scheduler), 1

    @staticmethod
    def _copy(scheduler: Any) -> Any:
        shared = {id(p): p for group in scheduler.optimizer.param_groups for p in group["params"]}
        return copy.deepcopy(scheduler, shared)

    def at(self, update: int) -> tuple[list[float], list[float]]:
        """Returns each group's rate, and its momentum or first beta."""
        if update < self._update:
            self._now, self._update = self._copy(self._first), 1
        if update > self._update:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
                for _ in range(update - self._update):
                    self._now.step()
            self._update = update
        groups = self._now.optimizer.param_groups
        return rates_of(self._now.optimizer), [
            float(g["betas"][0] if "betas" in g else g.get("momentum", 0)) for g in groups
        ]


class LearningRates:
    """Keeps the optimizer's rates equal to the job's, and notices when either side has changed them."""

    def __init__(self, optimizer: Optimizer | None, schedule: Schedule | None) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self._initial = self._known = rates_of(optimizer) if optimizer else []
        self._overridden = False  # A `set` request has replaced the schedule.

    def _write(self, rates: list[float]) -> None:
        self._known = rates
        for group, rate in zip(self.optimizer.param_groups if self.optimizer else [], rates, strict=False):
            group["lr"] = rate

    def load(self, override: list[float] | None) -> None:
        """Takes the `rates` of the job's status."""
        self._overridden = bool(override)
        self._write(override or self._initial)

    def follow_schedule(self, update: int) -> None:
        if self.schedule and not self._overridden:
            self._write(self.schedule.at(update)[0])

    def changed_by_user(self) -> list[float] | None:
        """Returns the optimizer's rates if there is no schedule and the user's code has changed them."""
        if self.optimizer and not self.schedule and rates_of(self.optimizer) != self._known:
            return rates_of(self.optimizer)
        return None

    def changed_by_operator(self, rate: float) -> bool:
        """Whether a step's `rate` shows a change that came from neither a schedule nor the user's code."""
        if not self.optimizer or self.schedule or self.changed_by_user():
            return False
        return not math.isclose(rate, self._known[0])
