"""A trainer's part of the training state: all that its loop and its callbacks have counted so far."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_callback import ExportableState

from .._training_state import checksums
from .._variables import Variables
from . import _private

_OF_THE_ARGUMENTS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
_OF_THIS_WORKER = ("is_local_process_zero", "is_world_process_zero")


def is_stock(callback: object) -> bool:
    return type(callback).__module__.startswith("transformers.")


def _is_trainers_state(name: str, _value: Any) -> bool:
    return "dataset" not in name and name != "lr_scheduler"


def _is_callbacks_count(name: str) -> bool:
    """A checkpoint can restore early stopping's."""
    return name.endswith("_counter")


class TrainerStates:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.running_loss: Tensor | None = None
        self._variables = {
            "trainer": Variables(vars(trainer), trainer.model, _is_trainers_state, _private.is_count)
        }
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState) or not is_stock(callback):
                name = type(callback).__name__
                name += "+" * sum(key.rstrip("+") == name for key in self._variables)
                self._variables[name] = Variables(vars(callback), trainer.model, is_count=_is_callbacks_count)

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": {
                name: value
                for name, value in vars(self._trainer.state).items()
                if name not in _OF_THIS_WORKER
            },
            "loss": torch.zeros(()) if self.running_loss is None else self.running_loss,
            "variables": {name: one.state_dict() for name, one in self._variables.items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = vars(self._trainer.state)
        state |= {name: value for name, value in saved["state"].items() if name not in _OF_THE_ARGUMENTS}
        if self.running_loss is not None:
            self.running_loss.copy_(saved["loss"])
        for name in self._variables.keys() & saved["variables"].keys():
            self._variables[name].load_state_dict(saved["variables"][name])

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what the block does to the callbacks' counts, and to the model."""
        parameters = list(self._trainer.model.parameters())
        trained, memo = [p.requires_grad for p in parameters], {id(p): p for p in parameters}
        saved = {name: one.state_dict() for name, one in self._variables.items() if name != "trainer"}
        saved = copy.deepcopy(saved, memo)
        values = {
            name: t.to("cpu", copy=True)
            for name, t in self._trainer.model.state_dict().items()
            if isinstance(t, Tensor)
        }
        yield
        for name, t in self._trainer.model.state_dict().items():
            if name in values and checksums([t]) != checksums([values[name]]):
                t.copy_(values[name])
        for name, state in saved.items():
            self._variables[name].load_state_dict(state)
        for p, was_trained in zip(parameters, trained, strict=True):
            p.requires_grad_(was_trained)
