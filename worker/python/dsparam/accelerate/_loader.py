"""A prepared loader. It leaves its length and its batches to the loop."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from accelerate.utils import find_batch_size
from torch import Tensor
from torch.utils.data import DataLoader

from .._batches import Batches, Divided, count_tokens
from .._order import count_groups
from .._world import Caps


class Loader(Divided):
    """`prepared` is Accelerate's own. `skipped` counts the iterations that the script has asked to skip."""

    def __init__(
        self,
        prepared: Any,
        ranks: int,
        iterate: Callable[["Loader"], Iterator[Any]],
        measure: Callable[["Loader"], int],
        skipped: int = 0,
    ) -> None:
        super().__init__(prepared, None)
        self.prepared, self.ranks, self.skipped = prepared, ranks, skipped
        self.batches = Batches(prepared.base_dataloader)
        self._iterate, self._measure = iterate, measure

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return DataLoader

    def skip(self, count: int) -> "Loader":
        return Loader(self.prepared, self.ranks, self._iterate, self._measure, self.skipped + count)

    @property
    def groups(self) -> int | None:
        return count_groups(self.batches, self.ranks)

    def __len__(self) -> int:
        return max(self._measure(self) - self.skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self)


def _slice(batch: Any, size: int, rows: slice) -> Any:
    if isinstance(batch, Mapping):
        return type(batch)({key: _slice(value, size, rows) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, list | tuple) and find_batch_size(batch):
        return type(batch)(_slice(value, size, rows) for value in batch)
    has_rows = (
        batch.shape[:1] == (size,)
        if isinstance(batch, Tensor)
        else isinstance(batch, list | tuple) and len(batch) == size
    )
    return batch[rows] if has_rows else batch


def cut_to_fit(batch: Any, caps: Caps) -> list[Any]:
    """For a batch that is collated already."""
    size = find_batch_size(batch) if caps.samples or caps.tokens else None
    if not size:
        return [batch]
    rows = min(
        caps.samples or size,
        max(math.floor(caps.tokens * size / count_tokens(batch)), 1) if caps.tokens else size,
    )
    return (
        [batch]
        if rows >= size
        else [_slice(batch, size, slice(at, at + rows)) for at in range(0, size, rows)]
    )
