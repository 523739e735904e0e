"""Refuses a callback that changes a model, which would happen on the main worker only.

The engine itself refuses writes to the parameters. What is left is harmless in a job of one worker: freezing
a layer, changing a buffer or a module's setting, and changing another model that the trainer has, such as a
reference model.
"""

import itertools
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from .._library import DsparamError
from .._watch import Watch


def _settings_of(models: dict[str, nn.Module]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for root, model in models.items():
        for path, module in model.named_modules(prefix=root):
            for name, value in vars(module).items():
                if name[0] != "_" and name != "training" and isinstance(value, int | float | str):
                    settings[f"{path}.{name}"] = repr(value)
        settings |= {f"{name}.requires_grad": p.requires_grad for name, p in model.named_parameters(root)}
    return settings


class MainOnlyCheck:
    """Takes the place of the callback handler's `call_event`."""

    def __init__(self, trainer: transformers.Trainer, has_others: Callable[[], bool]) -> None:
        self._trainer, self._has_others = trainer, has_others
        self._call_event = trainer.callback_handler.call_event

    def _callbacks_of_the_script(self, event: str) -> list[str]:
        return [
            type(callback).__name__
            for callback in self._trainer.callback_handler.callbacks
            if not getattr(getattr(callback, event), "__module__", "").startswith("transformers.")
        ]

    def __call__(self, event: str, *args: Any, **options: Any) -> Any:
        callbacks = self._callbacks_of_the_script(event)
        if not callbacks or event in ("on_train_end", "on_prediction_step") or not self._has_others():
            return self._call_event(event, *args, **options)

        trainer: Any = self._trainer
        models = {name: one for name, one in vars(trainer).items() if isinstance(one, nn.Module)}
        models.pop("model_wrapped", None)
        own = set(map(id, trainer.model.parameters()))
        tensors = {
            name: tensor
            for root, model in models.items()
            for name, tensor in itertools.chain(model.named_parameters(root), model.named_buffers(root))
            if id(tensor) not in own
        }
        settings, watch = _settings_of(models), Watch(tensors)
        watch.mark(thorough=False)
        result = self._call_event(event, *args, **options)

        now = _settings_of(models)
        changed = [name for name, value in settings.items() if now.get(name, value) != value]
        if changed := changed + watch.changes(thorough=False).changed:
            raise DsparamError(
                f"{' or '.join(callbacks)} has changed {changed[0]} in {event}, but callbacks run on the "
                "main worker only, so the others would train something else. Make the change on every "
                'worker, in compute_loss or in a loop of your own with update="workers"'
            )
        return result
