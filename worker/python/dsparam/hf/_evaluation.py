"""Shares an evaluation among the workers.

Each runs the stock loop over all the batches, and so ends with the metrics of one process. But it computes
only the predictions that it is the first to claim, and reads the others from the store. It never waits: once
all are claimed, it also computes those that are still missing. The first result for a batch is everyone's.
"""

import collections
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import find_batch_size
from torch.utils.data import DataLoader

from .. import _rng
from .._batches import Batches
from .._patching import patched
from .._world import World
from . import _private


class _Result(NamedTuple):
    prediction: tuple[Any, Any, Any]
    inputs: Any  # The whole batch if the metrics need it, and otherwise just its size.
    trl_metrics: dict[str, list[float]]


def _sign(model: torch.nn.Module, batches: list[list[int]]) -> str:
    """A worker that is scoring another model or other data shares nothing. Rounding makes no difference."""
    norms = [p.detach().norm().float() for p in model.parameters() if p.requires_grad]
    return f"{len(batches)}-{sum(map(sum, batches))}-{float(sum(norms)):.3e}"


class _Predictions:
    def __init__(self, trainer: Any, world: World, batches: Batches, prefix: str) -> None:
        self._trainer, self._batches = trainer, batches
        self._predict, self._preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._indices = list(batches.read())
        self._store = world.place("evaluation") / f"{prefix}-{_sign(trainer.model, self._indices)}".replace(
            "/", "-"
        )
        self._claimed = self._load_claimed()
        self._next = 0

    def _load_claimed(self) -> Iterator[tuple[int, Any]]:
        numbers: collections.deque[int] = collections.deque()

        def claim() -> Iterator[list[int]]:
            for number in range(len(self._indices)):
                if self._store.claim(f"{number}.claim"):
                    numbers.append(number)
                    yield self._indices[number]

        loader = self._batches.loader
        for batch in DataLoader(
            loader.dataset, batch_sampler=claim(), collate_fn=loader.collate_fn, **self._batches.options
        ):
            yield numbers.popleft(), batch

    def _compute(self, inputs: Any, predict: Callable[[Any], Any]) -> bytes:
        args, lists = self._trainer.args, _private.get_trl_metrics(self._trainer, "eval")
        keeps_inputs = "inputs" in args.include_for_metrics
        kept = dict(inputs) if keeps_inputs else {"size": torch.empty(find_batch_size(inputs) or 0, 0)}
        earlier = dict(lists)
        lists.clear()
        loss, logits, labels = predict(inputs)
        if self._preprocess and logits is not None:
            logits = self._preprocess(logits, labels)
        torch.save(tuple(_Result((loss, logits, labels), kept, dict(lists))), file := io.BytesIO())
        lists.clear()
        lists.update(earlier)
        return file.getvalue()

    def _load(self, number: int) -> Any:
        return self._batches.loader.collate_fn(self._batches.fetch(self._indices[number]))

    def _take(self, number: int, predict: Callable[[Any], Any]) -> bytes:
        while (content := self._store.get(str(number))) is None:
            other, inputs = next(self._claimed, None) or (number, self._load(number))
            content = self._store.set_default(str(other), self._compute(inputs, predict))
            if other == number:
                break
        return content

    def take(self, model: Any, inputs: dict[str, Any], *args: Any, **options: Any) -> Any:
        """Stands for prediction_step, and fills `inputs` in."""

        def predict(batch: Any) -> Any:
            with patched(self._trainer.accelerator, gather_for_metrics=lambda value, **_: value):
                return self._predict(model, batch, *args, **options)

        number, self._next = self._next, self._next + 1
        content = self._take(number, predict)
        # It is a pickle, from the job's directory, which is trusted.
        result = _Result(*torch.load(io.BytesIO(content), self._trainer.args.device, weights_only=False))
        inputs.clear()
        inputs.update(result.inputs)
        lists = _private.get_trl_metrics(self._trainer, "eval")
        for name, values in result.trl_metrics.items():
            lists[name] = values if name == "num_tokens" else lists.get(name, []) + values
        return result.prediction


def _is_stock(trainer: Any) -> bool:
    """A script's own code may count what it sees, and must then see every batch."""
    modules = [getattr(trainer, name).__module__ for name in ("prediction_step", "compute_loss")]
    return (
        all(module.startswith(("transformers.", "trl.")) for module in modules)
        and not trainer.compute_loss_func
    )


def share(trainer: Any, world: World, loader: Any, stock: Callable[[Any], Any], prefix: str) -> Any:
    """`stock` is the trainer's evaluation_loop, which lacks only its loader."""
    batches = Batches(getattr(loader, "base_dataloader", loader))
    with world.hold(), _rng.using(_rng.get_states(trainer.args.device), trainer.args.device):
        if not (
            batches.is_indexed and batches.size and isinstance(loader, DataLoaderShard) and _is_stock(trainer)
        ):
            return stock(loader)
        predictions = _Predictions(trainer, world, batches, prefix)
        # Accelerate cuts the last batch's losses to size by what its loader knows.
        sizes = DataLoaderShard(
            range(len(loader.dataset)),
            batch_size=batches.size,
            collate_fn=lambda some: {"size": torch.empty(len(some), 0)},
            drop_last=batches.drops_last,
            **{_private.DROPS_LAST: batches.drops_last},
        )
        with patched(trainer, prediction_step=predictions.take, preprocess_logits_for_metrics=None):
            output = stock(sizes)
        trainer.callback_handler.eval_dataloader = loader
        return output
