"""Refuses a callback that changes a model, which would happen on the main worker only.

The engine itself refuses writes to the parameters. What is left is harmless in a job of one worker: freezing
a layer, changing a buffer or a module's setting, and changing another model that the trainer has, such as a
reference model.
"""

import operator
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import transformers
from torch import nn

from .._library import DsparamError
from .._watch import Watch


class _Runs:
    """A forward hook that counts its calls. Unlike a lambda, it lets a callback pickle the model."""

    count = 0

    def __call__(self, *_: Any) -> None:
        self.count += 1


class _Models:
    """The trainer's models. A callback may run at every step, so the usual case takes no walk over them."""

    def __init__(self, trainer: Any) -> None:
        roots = {name: one for name, one in vars(trainer).items() if isinstance(one, nn.Module)}
        roots.pop("model_wrapped", None)
        self._roots = list(roots.values())
        modules = dict(chain.from_iterable(one.named_modules(prefix=name) for name, one in roots.items()))
        self._attributes = {name: vars(module) for name, module in modules.items()}
        self._parameters = dict(
            chain.from_iterable(one.named_parameters(name) for name, one in roots.items())
        )
        buffers = dict(chain.from_iterable(one.named_buffers(name) for name, one in roots.items()))
        own = set(map(id, trainer.model.parameters()))
        self._watch = Watch({name: t for name, t in (self._parameters | buffers).items() if id(t) not in own})

    def _changed_settings(self, before: list[dict[str, Any]]) -> Iterator[str]:
        olds, news = (
            chain.from_iterable(map(dict.values, one)) for one in (before, self._attributes.values())
        )
        if all(map(operator.is_, olds, news)):
            return
        for (path, now), old in zip(self._attributes.items(), before, strict=True):
            for name, value in old.items():
                is_setting = name[0] != "_" and name != "training" and isinstance(value, int | float | str)
                if is_setting and repr(now.get(name)) != repr(value):
                    yield f"{path}.{name}"

    def changes_by(self, call: Callable[[], None]) -> list[str]:
        attributes = list(map(dict.copy, self._attributes.values()))
        trainable = [p.requires_grad for p in self._parameters.values()]
        self._watch.mark(thorough=False)
        runs = _Runs()
        hooks = [root.register_forward_pre_hook(runs) for root in self._roots]
        try:
            call()
        finally:
            for hook in hooks:
                hook.remove()

        changed = [*self._watch.changes(thorough=False).changed, *self._changed_settings(attributes)]
        if (
            runs.count
        ):  # A model that is run, say to generate samples, may change its own caches and statistics.
            changed = [name for name in changed if name in self._parameters]
        pairs = zip(self._parameters.items(), trainable, strict=True)
        return changed + [f"{name}.requires_grad" for (name, p), was in pairs if p.requires_grad != was]


class MainOnlyCheck:
    """Takes the place of the callback handler's `call_event`."""

    def __init__(self, trainer: transformers.Trainer, has_others: Callable[[], bool]) -> None:
        self._trainer, self._has_others = trainer, has_others
        self._call_event: Callable[..., Any] = trainer.callback_handler.call_event
        self._models: _Models | None = None

    def __call__(self, event: str, *args: Any, **options: Any) -> Any:
        callbacks = [
            type(callback).__name__
            for callback in self._trainer.callback_handler.callbacks
            if not getattr(getattr(callback, event), "__module__", "").startswith("transformers.")
        ]
        if not callbacks or event in ("on_train_end", "on_prediction_step") or not self._has_others():
            return self._call_event(event, *args, **options)

        self._models, results = self._models or _Models(self._trainer), []
        if changed := self._models.changes_by(
            lambda: results.append(self._call_event(event, *args, **options))
        ):
            raise DsparamError(
                f"{' or '.join(callbacks)} has changed {changed[0]} in {event}, but callbacks run on the "
                "main worker only, so the others would train something else. Set dsparam.update to "
                "workers, which runs them on all"
            )
        return results[0]
