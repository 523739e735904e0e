"""The loop over leased data, in which the job chooses each micro-batch's samples.

A lease is normally one micro-batch. If its samples belong to several of the user's groups, such as image
resolutions, or do not fit this worker at once, it is run as one part for each group and reported after the
last.
"""

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ._library import DsparamError, whole
from ._loader import Part, Prefetcher
from ._member import Member, Source
from ._rng import reseed
from ._worker import Batch
from .batching import as_lengths

T = TypeVar("T")
Groups = Sequence[Any] | None
Split = Callable[[Batch], list[list[int]]]  # It returns the samples of each of a lease's parts.


def by_groups(groups: Groups) -> Split:
    def split(batch: Batch) -> list[list[int]]:
        if groups is None:
            return [batch.samples]
        parts: dict[Any, list[int]] = {}
        for sample in batch.samples:
            group = groups[sample]
            parts.setdefault(group.item() if isinstance(group, Tensor) else group, []).append(sample)
        return list(parts.values())

    return split


class Passes(Iterator[T]):
    """As with a DataLoader, each loop over it is a new pass."""

    def __init__(self, begin: Callable[[], Iterator[T]]) -> None:
        self._begin = begin
        self._pass: Iterator[T] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._begin()

    def __next__(self) -> T:
        self._pass = self._pass or self._begin()
        return next(self._pass)


class Leases:
    def __init__(self, member: Member) -> None:
        self._member = member
        self._lengths_crc = 0
        self.part = Part((), None)
        self.parts: deque[Part] = deque()  # These are the lease's parts that come after `part`.

    def _split(self, batch: Batch, split: Split) -> list[Part]:
        seeded = self._member.worker.reproducible
        return [Part(tuple(ids), batch.seed + i if seeded else None) for i, ids in enumerate(split(batch))]

    def join(self, given: Any, groups: Groups, fingerprint: int, **flags: bool) -> None:
        member = self._member
        lengths = np.ones(given, np.uint32) if isinstance(given, int | np.integer) else as_lengths(given)
        if groups is not None and len(groups) != len(lengths):
            raise ValueError(f"there are {len(groups)} groups for {len(lengths)} samples")
        if member.streams:
            raise DsparamError(
                "this worker has joined with a stream, since its model ran with gradients before there "
                "was a lease; put such a call under torch.no_grad()"
            )
        crc = zlib.crc32(lengths.data)
        if not member.source:
            member.join(
                Source.LEASES,
                lengths=lengths.ctypes.data,
                sample_count=len(lengths),
                fingerprint=whole("fingerprint", fingerprint, 2**64),
                **flags,
            )
            self._lengths_crc = crc
        elif crc != self._lengths_crc:
            raise ValueError("these are not the lengths that the worker joined with; a job has one data set")

    def iterate(self, split: Split, step: Callable[[], None]) -> Iterator[list[int]]:
        member, current = self._member, self._member.micro_batch
        while True:
            # The user may have left an earlier loop in the middle of a micro-batch.
            if current.has_gradient:
                step()
            elif current.started and current.batch:
                self.parts.appendleft(self.part)
                current.stop()
            member.wait_for_batch()
            if not current.batch:
                return
            if not self.parts:
                self.parts.extend(self._split(current.batch, split))
            self.part = self.parts.popleft()
            current.start()
            reseed(self.part.seed)
            yield list(self.part.indices)
            if current.started:  # The loop has not called step(). Without a backward(), it has no targets.
                step()

    def list_parts(self, groups: Groups) -> list[Part]:
        """Returns the present one, and then those that are likely to follow."""
        later = [
            part for one in self._member.worker.upcoming() for part in self._split(one, by_groups(groups))
        ]
        return [self.part, *self.parts, *later]

    def load_ahead(self, batches: Iterator[list[int]], groups: Groups, ahead: Prefetcher) -> Iterator[Any]:
        with contextlib.closing(ahead):
            for _ in batches:
                yield ahead.get(self.list_parts(groups))
