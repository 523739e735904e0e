"""Takes a script's loader apart into its two halves: which samples make each batch, and how they are loaded.

Every worker does the first for every batch, and the second only for the samples that it is leased. A loader
that cannot be taken apart is read whole by every worker, and each of its batches counts as one sample.
"""

import copy
import math
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ._library import DsparamError
from ._world import Caps

_LOADING = ("num_workers", "worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def count_tokens(batch: Any) -> int:
    """Counts the padding too, since that takes memory."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    for t in tensors_in([ids, batch]):
        if t.dim() >= 2 and t.dtype in (torch.int64, torch.int32):
            return t.shape[0] * t.shape[1]
    raise DsparamError("--max-tokens needs batches with token ids, and these have none; use --micro-batch")


def split_evenly(items: list[Any], count: int) -> list[list[Any]]:
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Batches:
    """A batch is a list of *items*: indices of a data set, samples of a stream, or one finished batch.
    `size` is the number of items in a full one, if that is fixed."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        is_ordinary = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
        sampler = self.loader.batch_sampler if is_ordinary else None
        self.can_split = sampler is not None
        self.is_indexed = self.can_split and not isinstance(self.loader.dataset, IterableDataset)
        self.size: int | None = sampler.batch_size if type(sampler) is BatchSampler else None
        self.drops_last = bool(getattr(sampler, "drop_last", False))
        self.count = length_of(loader)
        self.options = {name: getattr(loader, name) for name in _LOADING} if self.can_split else {}

    def read(self) -> Iterator[list[Any]]:
        """Draws the same random numbers as iterating the loader would."""
        loader = self.loader
        if self.is_indexed:
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # Its processes' seed.
            return map(list, loader.batch_sampler)
        if not self.can_split:
            return ([batch] for batch in loader)
        options: dict[str, Any] = self.options | {"drop_last": self.drops_last, "generator": loader.generator}
        return iter(DataLoader(loader.dataset, self.size, collate_fn=list, **options))

    def fetch(self, items: list[Any]) -> list[Any]:
        if not self.is_indexed:
            return items
        many = getattr(self.loader.dataset, "__getitems__", None)
        return many(items) if many else [self.loader.dataset[i] for i in items]

    def _collate(self, items: list[Any]) -> Any:
        """A collator may take its samples apart, and a stream's may be needed again."""
        if not self.can_split:
            return copy.copy(items[0]) if isinstance(items[0], MutableMapping) else items[0]
        if self.is_indexed:
            return self.loader.collate_fn(self.fetch(items))
        return self.loader.collate_fn(
            [copy.copy(one) if isinstance(one, MutableMapping) else one for one in items]
        )

    def load(self, items: list[Any], caps: Caps) -> list[tuple[int, Any]]:
        """Returns as few micro-batches as fit the caps, each with its number of items."""
        if not self.can_split and (caps.samples or caps.tokens):
            raise DsparamError(
                f"a cap on micro-batches needs a DataLoader that makes the batches, and this "
                f"{type(self.loader).__name__} gives finished ones; lower the script's batch size instead"
            )
        count = math.ceil(len(items) / (caps.samples or len(items)))
        if count == 1:
            batch = self._collate(items)
            count = math.ceil(count_tokens(batch) / caps.tokens) if caps.tokens else 1
            if count <= 1 or len(items) == 1:  # One sample cannot be cut, and may yet fit.
                return [(len(items), batch)]
        return [one for some in split_evenly(items, min(count, len(items))) for one in self.load(some, caps)]


class Divided:
    """Stands for a loader in a framework's loop, with the length that it would have under DDP."""

    def __init__(self, loader: Any, length: int | None) -> None:
        self._loader, self._length = loader, length

    def __getattr__(self, name: str) -> Any:
        if name in ("_loader", "state_dict", "load_state_dict"):  # The job keeps the place in the data.
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"this {type(self._loader).__name__} has no length")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        yield from self._loader
