"""Every private name of Accelerate that the adapters use. The other modules call these instead."""

from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch.amp.grad_scaler import GradScaler

from .._patching import require_names

require_names(
    "accelerate",
    accelerate.__version__,
    "1.10",
    "1.16",
    {AcceleratedOptimizer: "step_was_skipped", accelerate.PartialState: "on_last_process"},
)


def get_models(accelerator: Any) -> list[torch.nn.Module]:
    return list(accelerator._models)


def get_optimizers(accelerator: Any) -> list[Any]:
    return list(accelerator._optimizers)


def get_schedulers(accelerator: Any) -> list[Any]:
    return list(accelerator._schedulers)


def unwrap_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


class _IdleScaler(GradScaler):
    """It scales nothing. It saves the state of the one that it replaces, since a plain process would refuse
    the empty state of a disabled scaler, and so could not resume from the job's checkpoints."""

    def __init__(self, replaced: GradScaler) -> None:
        super().__init__(enabled=False)
        self._replaced = replaced

    def state_dict(self) -> dict[str, Any]:
        return self._replaced.state_dict()


def take_scaler(accelerator: Any) -> bool:
    """Returns whether there was one. The job scales the loss instead, alike for all workers."""
    had_one = accelerator.scaler is not None
    if had_one:
        accelerator.scaler = _IdleScaler(accelerator.scaler)
    return had_one


def note_overflow(optimizer: Any, has_overflowed: bool) -> None:
    """A scheduler then skips the step."""
    optimizer.scaler, optimizer._is_overflow = None, has_overflowed
