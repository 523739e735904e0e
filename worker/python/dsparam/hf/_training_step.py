"""Runs the trainer's own training_step on a micro-batch, and gives its loss and its counts to the job."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _means
from .._patching import patched
from ..engine import Engine
from . import _private

_TRL_TAG, _TRL_TOKENS = "trl", "num_tokens"


class _Divisor(Tensor):
    """A `num_items_in_batch` that notes whether the loss has used it."""

    was_used = False

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), options: Any = None) -> Any:
        def unwrap(divisor: _Divisor) -> Tensor:
            divisor.was_used = True
            with torch._C.DisableTorchFunctionSubclass():
                return divisor.as_subclass(Tensor)

        args, options = tree_map_only(cls, unwrap, (args, options or {}))
        return function(*args, **options)


class TrainingStep:
    """`stock` is the trainer's training_step, which may be the script's."""

    def __init__(self, trainer: Any, engine: Engine, stock: Callable[..., Tensor]) -> None:
        self._trainer, self._engine, self._stock = trainer, engine, stock
        self._samples = 0  # Of the present micro-batch.

    def _run(self, inputs: Any, divisor: Tensor | None, first: Callable[[Tensor], dict[str, Any]]) -> None:
        """`first` gives engine.backward its arguments. Any further loss is added to the first."""
        trainer, engine, count = self._trainer, self._engine, 0

        def backward(loss: Tensor, **options: Any) -> None:
            nonlocal count
            arguments, count = first(loss), count + 1
            engine.backward(**(arguments if count == 1 else {"loss": arguments["loss"]}), **options)

        lists, tokens = _private.get_trl_metrics(trainer, "train"), _private.get_trl_tokens(trainer)
        earlier = dict(lists)
        lists.clear()
        try:
            with patched(trainer.accelerator, backward=backward):
                self._stock(trainer.model_wrapped, inputs, divisor)
            self._report_trl(lists, (_private.get_trl_tokens(trainer) or 0) - (tokens or 0))
        finally:
            if tokens is not None:
                _private.set_trl_tokens(trainer, tokens)
            lists.clear()
            lists.update(earlier)

    def run_weighted(self, inputs: Any, **size: int) -> None:
        """The loss is a mean over the trainer's count_targets()."""
        trainer = self._trainer
        inputs, as_they_are = _private.prepare_inputs_once(trainer, inputs)
        targets = trainer.count_targets(inputs)
        divides = targets is not None and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func)
        divisor = torch.tensor(targets, device=trainer.args.device) if divides else None
        self._samples = size.get("samples") or len(self._engine.indices)
        with as_they_are, patched(trainer, current_gradient_accumulation_steps=1):
            self._run(inputs, divisor, lambda loss: {"loss": loss, "weight": targets, **size})

    def run_as_stock(
        self, inputs: Any, samples: int, weight: float, scale: float, divides: bool | None
    ) -> bool:
        """Gives the loss the place that it has in the stock loop, which adds up a step's losses. One that is
        divided by the step's items is a mean over this micro-batch's. Any other is a mean over samples,
        whatever else it has been divided by. `divides` says which, or is None. Returns what it has found."""
        trainer, self._samples = self._trainer, samples
        _, items = type(trainer).get_batch_samples(trainer, iter([inputs]), 1, trainer.args.device)
        count = None if items is None else float(items)
        spy = torch.as_tensor(items).as_subclass(_Divisor) if divides is None and items is not None else None

        def is_divided() -> bool:
            return count is not None and bool(divides if spy is None else spy.was_used)

        def first(loss: Tensor) -> dict[str, Any]:
            if is_divided():
                return {"loss": loss, "weight": count, "samples": samples}
            return {"loss": loss * scale, "weight": weight, "samples": samples}

        with patched(trainer, **{"current_gradient_accumulation_steps": 1} if is_divided() else {}):
            self._run(inputs, items if spy is None else spy, first)
        return is_divided()

    # TRL's figures.

    def _report_trl(self, lists: Mapping[str, list[float]], tokens: int) -> None:
        metrics: dict[str, Any] = {_TRL_TOKENS: tokens} if tokens else {}
        for name, values in lists.items():
            if name != _TRL_TOKENS and values:
                metrics |= _means.encode(name, sum(values) / len(values), self._samples, _TRL_TAG)
        self._engine.add_metrics(metrics)

    def absorb(self, metrics: Mapping[str, Any]) -> None:
        """Gives TRL a step's figures as those of one batch."""
        lists = _private.get_trl_metrics(self._trainer, "train")
        sums = {name: float("nan" if value is None else value) for name, value in metrics.items()}
        for name, mean, _, tag in _means.decode(sums):
            if tag == _TRL_TAG:
                lists.setdefault(name, []).append(mean)
        if _TRL_TOKENS in sums:
            before = _private.get_trl_tokens(self._trainer) or 0
            _private.set_trl_tokens(self._trainer, before + int(sums[_TRL_TOKENS]))
