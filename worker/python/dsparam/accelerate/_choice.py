"""Finds out which prepared loader is for training. Nothing says so, until a backward pass follows its batch.

It matters before that too, since only the training loader's length is divided among the workers. Until it is
known, the first loader that was prepared is taken for it, unless that has made a pass without training.
"""

import contextlib
import copy
import itertools
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from .._library import DsparamError
from .._order import Start
from .._world import World
from ._counters import Line
from ._loader import Loader, cut_to_fit
from ._script import list_lines


@dataclass
class FirstBatch:
    """`is_whole` says that it is the first of the epoch, and has not been cut."""

    loader: Loader
    start: Start
    copy: Any
    is_whole: bool
    lines: list[Line]


class LoaderChoice:
    def __init__(self, world: World) -> None:
        self._world = world
        self.chosen: FirstBatch | None = None
        self._guess: Any = None
        self._candidates: list[FirstBatch] = []
        self._given_whole: set[int] = set()

    def add(self, prepared: Any) -> None:
        self._guess = prepared if self._guess is None else self._guess

    def measure(self, loader: Loader) -> int:
        whole = len(loader.prepared)
        if loader.prepared is self._guess:
            return loader.groups or 0
        self._given_whole.add(id(loader.prepared))
        return whole

    def try_out(self, loader: Loader, may_cut: bool) -> Generator[Any, None, bool]:
        """Yields the stock batches. If the first leads to `choose`, it returns True after that one."""
        start = Start.now(loader.batches.loader, loader.prepared.iteration, loader.skipped)
        with contextlib.closing(iter(loader.prepared)) as stock, self._world.gathering():
            for batch in itertools.islice(stock, 1):
                parts = cut_to_fit(batch, self._world.caps) if may_cut else [batch]
                is_whole = len(parts) == 1 and not loader.skipped
                first = FirstBatch(loader, start, copy.deepcopy(parts[0]), is_whole, list_lines())
                self._candidates.append(first)
                try:
                    yield parts[0]
                finally:
                    self._candidates = [one for one in self._candidates if one is not first]
                if self.chosen is first:
                    return True
                if self._guess is loader.prepared and not self.chosen:
                    self._guess = None
                yield from parts[1:]
            yield from stock
        return False

    def choose(self) -> FirstBatch:
        """Comes in the first backward pass."""
        if len(self._candidates) != 1:
            raise DsparamError(
                "accelerator.backward() needs each batch to come straight from one prepared DataLoader, "
                f"whose samples the job deals out, and this comes after {len(self._candidates) or 'none'}. "
                "Do not read batches ahead, and join several data sets into one"
            )
        first = self.chosen = self._candidates[0]
        self._guess = first.loader.prepared
        if id(self._guess) in self._given_whole and first.loader.ranks > 1:
            raise DsparamError(
                "the training loader has told the script its whole length, since it was taken for an "
                "evaluation's. Prepare it before any other loader, and ask for its length before any pass "
                "without training"
            )
        return first
