"""The script's own order of its data, cut into the job's steps.

Under DDP, one iteration takes a *group* of batches, one for each rank, and a step takes as many groups as the
script accumulates. Every worker works out the same groups, with generators that all have agreed on. The job
leases positions in that order, and never learns which samples stand there.
"""

import collections
import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from . import _rng
from ._batches import Batches
from ._library import DsparamError
from ._sharding import contents
from ._world import World

_PEEKED = 4
_STREAM_STEPS = 1024  # In an epoch of the job's. A stream's epochs are not known to it.

Group = list[list[Any]]
Measure = Callable[[list[Any]], list[int]]  # It gives each item's length.


class Start(NamedTuple):
    """Where the job's first step is, and the states of the generators before that epoch."""

    states: dict[str, Any]
    generator: bytes | None
    epoch: int = 0
    groups: int = 0

    @staticmethod
    def now(loader: Any, epoch: int = 0, groups: int = 0) -> "Start":
        own = getattr(loader, "generator", None)
        state = own.get_state().numpy().tobytes() if isinstance(own, torch.Generator) else None
        return Start(_rng.get_states(_rng.CPU), state, epoch, groups)

    def is_as(self, other: "Start") -> bool:
        return self[1:] == other[1:] and (
            bool(self.generator) or torch.equal(self.states["cpu"], other.states["cpu"])
        )


class _Step(NamedTuple):
    epoch: int
    groups: list[Group]
    ends_epoch: bool


def count_groups(batches: Batches, ranks: int) -> int | None:
    rounding = math.floor if batches.drops_last else math.ceil
    return None if batches.count is None else rounding(batches.count / ranks)


def _digest(samples: Any) -> int:
    """Labels, token ids and text are enough to tell samples apart, and augmentation seldom changes them."""
    content = b"".join(contents(samples, floats=False)) or b"".join(contents(samples))
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


class Order:
    """After `advance`, `groups` are those of the next step. `limit` is the most groups in an epoch. With
    `measure`, each step's samples are sorted, longest first, so that its batches need less padding."""

    def __init__(
        self,
        world: World,
        batches: Batches,
        start: Start,
        *,
        accumulation: int,
        set_epoch: Callable[[int], object],
        splits_batches: bool = False,
        limit: int | None = None,
        measure: Measure | None = None,
    ) -> None:
        self.world, self.batches, self.accumulation = world, batches, accumulation
        self.start = world.store.agree("order", start)
        self.ranks = 1 if splits_batches else world.size
        self.size = batches.size or 1  # The positions of a batch.
        self.lease_size = max(self.size * self.ranks // world.size, 1)
        self.step_size = self.size * self.ranks * accumulation
        self._epoch_read = self.start.epoch - 1
        self._next_read: list[
            Group
        ] = []  # The step after the last that was read, unless that ended its epoch.
        # With local steps, a lease may have the samples of any step in the round.
        self.window = world.connection.worker.local_steps
        self._past: collections.deque[list[Group]] = collections.deque(maxlen=self.window)
        self._future: collections.deque[_Step] = collections.deque()
        self._set_epoch, self._limit, self._states = set_epoch, limit, dict(self.start.states)
        self._rest: Iterator[Group] = iter(())
        self._steps, self._measure = 0, measure
        if self.start.generator:
            batches.loader.generator.set_state(torch.tensor(list(self.start.generator), dtype=torch.uint8))
        with self._drawing():
            self._begin_epoch(self.start.groups)
        self.epoch, self.groups, self.ends_epoch = _Step(self._epoch_read, [], not self._next_read)
        self.fingerprint = self._take_fingerprint()

    @contextlib.contextmanager
    def _drawing(self) -> Iterator[None]:
        with _rng.using(self._states), self.world.alone():
            yield

    def _read_groups(self) -> Iterator[Group]:
        batches = self.batches.read()
        while group := list(itertools.islice(batches, self.ranks)):
            if len(group) == self.ranks or not self.batches.drops_last:
                yield group

    def _read_step(self) -> list[Group]:
        groups = list(itertools.islice(self._rest, self.accumulation))
        if not (groups and self._measure):
            return groups
        items = [item for group in groups for batch in group for item in batch]
        pairs = iter(sorted(zip(self._measure(items), items, strict=True), reverse=True))
        return [[[next(pairs)[1] for _ in batch] for batch in group] for group in groups]

    def _begin_epoch(self, skipped: int = 0) -> None:
        self._epoch_read += 1
        self._set_epoch(self._epoch_read)
        self._rest = itertools.islice(self._read_groups(), skipped, self._limit)
        self._next_read = self._read_step()

    def _read_on(self) -> _Step:
        with self._drawing():
            if not self._next_read and (self._steps or self.start.groups):
                self._begin_epoch()
            groups, self._next_read = self._next_read, self._read_step()
        self._steps += bool(groups)
        return _Step(self._epoch_read, groups, not self._next_read)

    def advance(self) -> bool:
        """Returns False if it has begun an epoch that has no data."""
        self._past.append(self.groups)
        self.epoch, self.groups, self.ends_epoch = self._future.popleft() if self._future else self._read_on()
        return bool(self.groups)

    @property
    def ahead(self) -> list[Group]:
        """The next step's groups, unless this one ends the epoch."""
        return [] if self.ends_epoch else self._future[0].groups if self._future else self._next_read

    def groups_at(self, offset: int) -> list[Group]:
        """Those of the step that is so many after the present one, within `window`."""
        while len(self._future) < offset:
            self._future.append(self._read_on())
        return (
            self.groups
            if offset == 0
            else self._past[offset]
            if offset < 0
            else self._future[offset - 1].groups
        )

    def end_epoch(self) -> bool:
        """Drops the rest of it. Returns False if the job cannot, since it expects a short step there."""
        if self.window:
            raise DsparamError("the script has left an epoch early, which cannot go with dsparam.local_steps")
        self._next_read, self.ends_epoch = [], True
        return self.sample_count % self.step_size == 0

    # What the job is told.

    @property
    def sample_count(self) -> int:
        """The job's epochs are the script's where they can be. Otherwise all its steps are full, and the
        positions that a short step lacks are empty."""
        batches, groups = self.batches, count_groups(self.batches, self.ranks)
        if groups is None:
            return self.step_size * _STREAM_STEPS
        groups = min(groups, self._limit or groups)
        if batches.is_indexed and batches.size and not self.start.groups:
            return min(len(batches.loader.batch_sampler.sampler), groups * self.ranks * self.size)
        return math.ceil(groups / self.accumulation) * self.step_size

    def _take_fingerprint(self) -> int:
        """A data set that gives other samples each time is known by its indices alone."""
        items = self.ahead[0][0][:_PEEKED] if self.ahead else []
        if not self.batches.is_indexed:
            return _digest(items)
        digests = set()
        for _ in range(2):
            with _rng.using(dict(self.start.states)):
                digests.add(_digest(self.batches.fetch(items)))
        return _digest([items, digests.pop() if len(digests) == 1 else 0])

    def digest_step(self) -> int:
        """It is small enough to be added up exactly as a metric."""
        return _digest(self.groups[0][0][:1]) % 2**20

    # Positions.

    def _count_positions(self, group: Group) -> int:
        return sum(map(len, group)) if self.batches.size else len(group)

    def items_at(self, positions: list[int], groups: list[Group]) -> list[Any]:
        batches = [batch for group in groups for batch in group]
        places = (divmod(position % self.step_size, self.size) for position in positions)
        if not self.batches.size:
            return [item for number, _ in places if number < len(batches) for item in batches[number]]
        return [batches[n][i] for n, i in places if n < len(batches) and i < len(batches[n])]

    def offset_of(self, position: int, step: int) -> int:
        """By how many steps a position of the same epoch comes after `step`, which counts from 1."""
        return position // self.step_size - (step - 1) % math.ceil(self.sample_count / self.step_size)

    def scale_at(self, position: int, groups: list[Group]) -> float:
        """A framework adds up its groups' means and divides by `accumulation`. The job takes one mean over
        all positions. With this factor on a position's loss, the two agree in an epoch's short last step
        too."""
        group = groups[position % self.step_size // (self.size * self.ranks)]
        total = sum(map(self._count_positions, groups))
        return total / (self.accumulation * self._count_positions(group))
