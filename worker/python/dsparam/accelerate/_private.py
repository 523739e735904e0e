"""Every private name of Accelerate that the adapters use. The other modules call these instead."""

from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer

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


def take_scaler(accelerator: Any) -> bool:
    """Returns whether there was one. The job scales the loss instead, alike for all workers."""
    had_one = accelerator.scaler is not None
    if had_one:
        accelerator.scaler = torch.amp.GradScaler(enabled=False)
    return had_one


def note_overflow(optimizer: Any, has_overflowed: bool) -> None:
    """A scheduler then skips the step."""
    optimizer.scaler, optimizer._is_overflow = None, has_overflowed
