"""Refuses what a script does in vain when the daemons make the update.

The daemons train the tensors that were declared, with the optimizer that was declared, and overwrite each
worker's copy after every step. Anything else that the script does to its model would be lost in silence.

Member calls `start` on joining, `mark` whenever the library has had the chance to write the parameters, and
`check` before it has the next. The engine calls `before_backward` and `after_backward`.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._gradients import note_gradients
from ._leftovers import parameters_of
from ._library import DsparamError
from ._live import Live
from ._pitfalls import Pitfalls
from ._tensors import Tensors
from ._watch import Watch

# Digests of the whole model may take this share of the time, and a little more at first, since a script's
# habits show in its first steps.
_THOROUGH_SHARE = 0.004
_THOROUGH_START_S = 0.02

_guards: "Live[Guard]" = Live()


def _refuse(what: str) -> DsparamError:
    return DsparamError(f'{what}. Pass update="workers" to dsparam.initialize(), with which this works')


def _on_any_optimizer_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    guards = _guards.now()
    if all(optimizer is not guard.optimizer for guard in guards):
        for guard in guards:
            guard.on_other_optimizer(optimizer)


register_optimizer_step_pre_hook(_on_any_optimizer_step)


class Guard:
    """`saved` returns the addresses of the tensors that are registered as user state."""

    def __init__(
        self, tensors: Tensors, optimizer: Optimizer | None, saved: Callable[[], set[int]], pitfalls: Pitfalls
    ) -> None:
        self.optimizer = optimizer
        self._tensors, self._saved, self._pitfalls = tensors, saved, pitfalls
        self._trained, self._frozen = tensors.trained, dict(tensors.frozen)
        self._names = {id(p): name for name, p in (self._trained | self._frozen).items()}
        self._groups = self._read_groups()
        self._shape: list[int] = []
        self._marked_step: int | None = None
        self._thorough, self._thorough_at = False, 0.0
        self._thread: int | None = None  # It has called backward().
        # Other optimizers, each with those of its parameters that engine.backward() has reached.
        self._others: weakref.WeakKeyDictionary[Optimizer, list[Tensor]] = weakref.WeakKeyDictionary()
        _guards.add(self)

    def release(self) -> None:
        _guards.discard(self)
        self._marked_step = None

    def start(self, step: int) -> None:
        """Until the worker joins, the script may still load the model's values."""
        self._check_modules()
        self._trained_watch = Watch(self._trained)
        self._watch_frozen()
        self._thorough_at = time.monotonic() - _THOROUGH_START_S / _THOROUGH_SHARE
        self._marked_step = step
        self._trained_watch.mark(thorough=False)

    # Values.

    def _watch_frozen(self) -> None:
        # Every worker's max_norm shortens the same rows in the same way, and does so again after a resume.
        renormed = {id(getattr(m, "weight", None)) for m in self._modules if getattr(m, "max_norm", None)}
        saved = self._saved() if self._frozen else set()
        self._frozen_watch = Watch(
            {
                name: p
                for name, p in self._frozen.items()
                if id(p) not in renormed and p.data_ptr() not in saved
            }
        )
        self._frozen_watch.mark(thorough=True)

    def _pay(self, since: float) -> None:
        if self._thorough:
            self._thorough_at += (time.monotonic() - since) / _THOROUGH_SHARE

    @property
    def is_marked(self) -> bool:
        return self._marked_step is not None

    def mark(self, step: int) -> None:
        """The model has the job's parameters, as of this step."""
        if self not in _guards:
            return
        now = time.monotonic()
        self._marked_step, self._thorough = step, now >= self._thorough_at
        self._thorough_at = max(self._thorough_at, now - _THOROUGH_START_S / _THOROUGH_SHARE)
        self._trained_watch.mark(self._thorough)
        self._pay(now)

    def check(self, step: int) -> None:
        """Raises if the script has changed the model since `mark`. `step` is the job's last."""
        marked_step, self._marked_step = self._marked_step, None
        if self._read_shape() != self._shape:
            self._check_modules()
        self._check_groups()
        began = time.monotonic()
        if step == marked_step:  # Otherwise a hold may have brought newer parameters.
            self._check_trained()
        if self._frozen:
            self._check_frozen()
        self._pay(began)

    def _check_trained(self) -> None:
        changed, unsure = self._trained_watch.changes(self._thorough)
        if changed:
            raise DsparamError(
                f"{changed[0]} has been written to, by the script or by a layer such as an Embedding with "
                'max_norm, and the daemons would overwrite that with their own copy. Pass update="workers" '
                "to dsparam.initialize(), and write after the inner loop"
            )
        if unsure := [name for name in unsure if id(self._trained[name]) not in self._pitfalls.flattened]:
            self._pitfalls.warn_once(
                "%s has been written to in place. If that left it changed, the change is lost, since the "
                'daemons have their own copy; update="workers" would keep it',
                unsure[0],
            )

    def _check_frozen(self) -> None:
        changed = self._frozen_watch.changes(self._thorough).changed
        for name in changed:
            if self._frozen[name].data_ptr() not in self._saved():
                raise self._frozen_changed(name)
        if changed:  # They have been registered since the worker joined.
            self._watch_frozen()

    @staticmethod
    def _frozen_changed(name: str) -> DsparamError:
        return _refuse(
            f"{name} has changed, but the job does not train it, so the change would reach no other worker "
            "and be lost on resuming, unless its module is given to engine.register_state()"
        )

    # Which parameters there are, and which are trained.

    def _read_shape(self) -> list[int]:
        """Returns the identity of every submodule and parameter, much faster than named_parameters()."""
        return list(map(id, itertools.chain.from_iterable(self._members)))

    def _check_modules(self) -> None:
        """A module may be wrapped, moved or removed, if its parameters are not replaced with others."""
        model = self._tensors.model
        now = {id(p): name for name, p in model.named_parameters()}
        added = [(name, p) for name, p in model.named_parameters() if id(p) not in self._names]
        gone = [name for key, name in self._names.items() if key not in now]
        for name in gone if added else ():
            if name in self._trained:
                raise _refuse(f"{name} has been replaced, and the daemons would go on training the old one")
            if self._shape and any(p.data_ptr() not in self._saved() for _, p in added):
                raise self._frozen_changed(name)
        self._frozen = {name: p for name, p in self._frozen.items() if name not in gone} | dict(added)
        self._names = {id(p): name for name, p in (self._trained | self._frozen).items()}
        # These lists also keep their members alive, so that no other object can get the same identity.
        self._modules = list(model.modules())
        self._members = [of.values() for m in self._modules for of in (m._modules, m._parameters) if of]
        self._held = list(itertools.chain.from_iterable(self._members))
        self._shape = self._read_shape()

    def _read_groups(self) -> list[list[int]]:
        return [list(map(id, g["params"])) for g in self.optimizer.param_groups] if self.optimizer else []

    def _check_groups(self) -> None:
        groups = self._read_groups()
        if groups == self._groups:
            return
        before, now = (
            {key: i for i, keys in enumerate(one) for key in keys} for one in (self._groups, groups)
        )
        for key, _ in sorted(before.items() ^ now.items(), key=lambda item: self._names.get(item[0], "~")):
            name = self._names.get(key, "a parameter that is not the model's")
            if name not in self._frozen:
                raise _refuse(
                    f"{name} has changed its place in the optimizer, and the job's groups are fixed"
                )
        self._groups = groups  # `after_backward` refuses a newcomer when it gets a gradient.

    def before_backward(self) -> None:
        self._thread = threading.get_ident()
        if name := self._tensors.find_moved():
            raise _refuse(f"{name} has been moved or replaced since dsparam.initialize(); do that before")

    def after_backward(self) -> None:
        reached = [(name, p) for name, p in self._frozen.items() if p.grad is not None]
        if not reached:
            return
        optimized = set(map(id, parameters_of(self.optimizer))) if self.optimizer else None
        for name, p in reached:
            p.grad = None
            if p.requires_grad and p.numel() > 0 and (optimized is None or id(p) in optimized):
                raise _refuse(
                    f"{name} has been unfrozen or added to the optimizer, but the daemons train only what "
                    "was trainable at dsparam.initialize()"
                )

    # Other optimizers.

    def on_other_optimizer(self, other: Optimizer) -> None:
        """One that has nothing to do with the model or its loss is the script's own business."""
        parameters = parameters_of(other)
        if not self.optimizer and {id(p) for p in parameters} >= {id(p) for p in self._trained.values()}:
            return  # The config's optimizer has taken this one's place, and its step finds no gradients.
        if other not in self._others and threading.get_ident() == self._thread:
            outsiders = [p for p in parameters if id(p) not in self._names]
            self._others[other] = note_gradients(outsiders, self._tensors.gradients.in_backward)
        names = [self._names[id(p)] for p in parameters if id(p) in self._names and p.requires_grad]
        for p in self._others.get(other, ()):
            if isinstance(p, nn.Parameter):
                names.append(f"a parameter of shape {list(p.shape)} outside the model")
            else:  # It may be a micro-batch's own, such as a perturbation of the inputs.
                self._pitfalls.warn_once(
                    "%s steps a tensor of shape %s outside the model, with only this worker's gradient of "
                    "the summed loss. If all workers are to learn it, make it a parameter of the model",
                    type(other).__name__,
                    list(p.shape),
                )
        if names:
            raise _refuse(
                f"a second optimizer, {type(other).__name__}, steps {names[0]}, but the daemons run only the "
                "one that was given to dsparam.initialize()"
            )
