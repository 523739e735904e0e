"""Translates a torch optimizer and its scheduler into the daemon's terms.

The daemon makes every update, so the optimizer never takes a step. It only supplies its type and options.
"""

import contextlib
import copy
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
_CHANGEABLE = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "eps", "lr_decay")
UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


def plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value if isinstance(value, bool) else float(value)


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the very objects that the group has for the options that can change, under the job's names."""
    options = {key: group[key] for key in _CHANGEABLE if key in group}
    if "betas" in group:
        options["beta1"], options["beta2"] = group["betas"]
    return options


def plain_options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in options_of(group).items()}


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def describe(optimizer: Optimizer, scheduled: bool) -> tuple[str, list[dict[str, Any]]]:
    """Returns the config's `optimizer.type`, and `optimizer.params` for each group."""
    kind = type(optimizer)
    if kind not in _OPTIONS:
        raise ValueError(
            f"the optimizer {kind.__name__} is not supported: pass torch's SGD, Adam, AdamW or Adagrad, "
            'name Lamb or Lion in the config, or pass update="workers", with which any optimizer works'
        )
    if any(float(state.get("step", 1)) > 0 for state in optimizer.state.values() if state):
        raise ValueError("the optimizer has already taken steps; the daemon keeps its state, and resumes it")
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        for option in UNSUPPORTED:
            if group.get(option):
                raise ValueError(
                    f"{option}=True, in the optimizer's group {index}, is not supported "
                    'by the daemons; pass update="workers"'
                )
        params = {key: plain(group[key]) for key in _OPTIONS[kind]}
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
        self._original, self._original_position = scheduler, self._position_of(scheduler)
        self._initial = [plain_options_of(group) for group in optimizer.param_groups]
        self.keys = {"lr"}  # These are the options that it is known to set.
        if "max_momentum" in optimizer.param_groups[0]:  # torch's cyclic schedulers leave this mark.
            self.keys |= {"momentum", "beta1"}
        with contextlib.suppress(Exception):  # It may have no second step.
            self._step(self._copy(scheduler))

    @staticmethod
    def _copy(scheduler: Any) -> Any:
        shared = {id(p): p for group in scheduler.optimizer.param_groups for p in group["params"]}
        return copy.deepcopy(scheduler, shared)

    @staticmethod
    def _position_of(scheduler: Any) -> list[Any]:
        parts = (scheduler, *getattr(scheduler, "_schedulers", ()))
        return [value for part in parts for value in vars(part).values() if isinstance(value, int)]

    def _step(self, scheduler: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
            scheduler.step()
        for group, initial in zip(scheduler.optimizer.param_groups, self._initial, strict=True):
            self.keys.update(key for key, _ in plain_options_of(group).items() - initial.items())

    def was_stepped(self) -> bool:
        """Whether the script has stepped the original since the last call, which is harmless."""
        before, self._original_position = self._original_position, self._position_of(self._original)
        return before != self._original_position

    def at(self, update: int) -> list[dict[str, Any]]:
        """Returns each group's values for `keys`."""
        if update < self._update:
            self._now, self._update = self._copy(self._first), 1
        for _ in range(update - self._update):
            self._step(self._now)
        self._update = update
        return [
            {key: plain(value) for key, value in options_of(group).items() if key in self.keys}
            for group in self._now.optimizer.param_groups
        ]
