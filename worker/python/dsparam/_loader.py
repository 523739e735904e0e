"""Loads leased samples, either on the spot or ahead of time in a DataLoader's processes.

The job chooses the samples only shortly before they are needed, so no sampler can list them in advance.
Prefetcher sends each process the indices as the leases arrive.
"""

import os
import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ._rng import reseed

Collate = Callable[[list[Any]], Any]


class Part(NamedTuple):
    """The samples of one micro-batch, and in a reproducible job its seed."""

    indices: tuple[int, ...]
    seed: int | None


def fetch(dataset: Any, part: Part, collate_fn: Collate | None) -> Any:
    """Augmentation draws from a seed of its own, so that the model's draws do not depend on who loads."""
    reseed(None if part.seed is None else part.seed + 2**31)
    many = getattr(dataset, "__getitems__", None)
    samples = many(list(part.indices)) if many else [dataset[i] for i in part.indices]
    batch = (collate_fn or default_collate)(samples)
    reseed(part.seed)
    return batch


class _Requests(IterableDataset[Any]):
    """Runs in each of a DataLoader's processes, and loads the parts that arrive on that process's queue."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, queues: list[Any]) -> None:
        self.dataset, self.collate_fn, self.queues = dataset, collate_fn, queues

    def __iter__(self) -> Iterator[Any]:
        info, parent = get_worker_info(), os.getppid()
        assert info
        while os.getppid() == parent:
            try:
                part = self.queues[info.id].get(timeout=1)
            except queue.Empty:
                continue
            if part is None:
                return
            yield fetch(self.dataset, part, self.collate_fn)


def unchanged(batch: Any) -> Any:
    return batch


class Prefetcher:
    """Sends requests round-robin. A DataLoader collects results likewise, so they come back in order."""

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, num_workers: int, seed: int, **options: Any
    ) -> None:
        context = options.get("multiprocessing_context")
        if context is None or isinstance(context, str):
            context = torch.multiprocessing.get_context(context)
        self._queues = [context.Queue() for _ in range(num_workers)]
        options.setdefault("generator", torch.Generator().manual_seed(seed))
        requests = _Requests(dataset, collate_fn, self._queues)
        self._results = iter(
            DataLoader(requests, batch_size=None, num_workers=num_workers, collate_fn=unchanged, **options)
        )
        self._requested = 0
        self._pending: deque[Part] = deque()
        self._ready: dict[Part, Any] = {}

    def get(self, wanted: list[Part]) -> Any:
        """Returns the first, and has the rest loaded meanwhile."""
        for key in wanted:
            if key not in self._ready and key not in self._pending:
                self._queues[self._requested % len(self._queues)].put(key)
                self._requested += 1
                self._pending.append(key)
        while wanted[0] not in self._ready:
            self._ready[self._pending.popleft()] = next(self._results)
        batch = self._ready.pop(wanted[0])
        # The job may have taken back leases that were loaded already.
        self._ready = {key: value for key, value in self._ready.items() if key in wanted}
        return batch

    def close(self) -> None:
        for requests in self._queues:
            requests.put(None)
        del self._results
