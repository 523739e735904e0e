"""Lets workers wait for the main one, which is all that a script's barriers and broadcasts are for.

The main worker never waits. It leaves a mark in the store at each point that it passes, and the others wait
for that mark. They also go on if it has ended the step without passing there, or if one of them has become
the main worker. So a worker's death blocks nobody.
"""

import collections
import contextlib
import fcntl
import math
import os
import pickle
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar, cast

from ._store import Store
from ._worker import log

T = TypeVar("T")

BEFORE_TRAINING, AFTER_TRAINING = -1, math.inf
_POLL_S, _REMINDER_S = 0.005, 30
_STEPS_KEPT = 2  # Of those that have marks. No worker is further behind.


class Barriers:
    """`is_main` asks the job. `waiting` is entered for as long as a wait lasts."""

    def __init__(
        self,
        store: Store,
        is_main: Callable[[], bool],
        waiting: Callable[[], contextlib.AbstractContextManager[Any]],
    ) -> None:
        self._store, self._is_main, self._waiting = store, is_main, waiting
        self._step: float = BEFORE_TRAINING
        self._counts: collections.Counter[str] = collections.Counter()
        self._used: collections.deque[Store] = collections.deque()
        self._lock: IO[bytes] | None = None

    # Where the script is.

    def enter(self, step: float) -> None:
        self._step = step
        self._counts.clear()

    def leave(self) -> None:
        """Ends the main worker's part in this step."""
        if not self._is_main():
            return
        self._take_lock()
        self._store.set("ended", str(self._step).encode())
        if self._counts and self._step != BEFORE_TRAINING:
            self._used.append(self._store / self._step)
        while len(self._used) > _STEPS_KEPT:
            self._used.popleft().clear()

    def skip_set_up(self) -> None:
        """For a worker that finds the job training. The main worker's marks may have gone with a head."""
        self._store.set_default("ended", str(BEFORE_TRAINING).encode())

    @property
    def has_main_finished(self) -> bool:
        """Whether the main worker's script has ended."""
        return self._store.get("ended") == str(AFTER_TRAINING).encode()

    def place(self, kind: str) -> Store:
        """Returns the same part of the store on each worker that has got to the same point."""
        self._counts[kind] += 1
        return self._store / self._step / f"{kind}-{self._counts[kind]}"

    # After the job has ended, only a lock can tell whether the main worker is alive.

    def _take_lock(self) -> None:
        """A head that restarts has removed the file."""
        has_it = self._lock and os.fstat(self._lock.fileno()).st_nlink > 0
        if has_it or not self._store.directory or not self._store.set("main.lock", b""):
            return
        with contextlib.suppress(OSError):
            self._lock = (self._store.directory / "main.lock").open("r+b")
            fcntl.lockf(self._lock, fcntl.LOCK_EX)

    def _is_main_alive(self) -> bool:
        assert self._store.directory
        with contextlib.suppress(FileNotFoundError), (self._store.directory / "main.lock").open("rb") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return isinstance(error, BlockingIOError | PermissionError)
        return False

    # Waiting.

    def _is_past(self, place: Store) -> bool:
        if self._is_main() or not place.directory or place.get("passed") is not None:
            return True
        ended = self._store.get("ended")
        return (ended is not None and float(ended) >= self._step) or (
            self._step == AFTER_TRAINING and not self._is_main_alive()
        )

    def _wait(self, place: Store, kind: str) -> None:
        if self._is_past(place):
            return
        began = reminded = time.monotonic()
        with self._waiting():
            while not self._is_past(place):
                time.sleep(_POLL_S)
                if time.monotonic() > reminded + _REMINDER_S:
                    reminded = time.monotonic()
                    if not self._store.set("waiting", b""):  # The main worker cannot write there either.
                        return
                    log.info("dsparam: waiting for the main worker's %s, for %.0f s", kind, reminded - began)

    @contextlib.contextmanager
    def main_first(self, kind: str) -> Iterator[None]:
        """If the main worker is lost inside, its successor is the main one by the time that it enters."""
        place = self.place(kind)
        self._wait(place, kind)
        with self._store.in_turn() if self._step == BEFORE_TRAINING else contextlib.nullcontext():
            yield
        if self._is_main():
            place.set("passed", b"")

    def broadcast(self, kind: str, value: T) -> T:
        place = self.place(kind)
        self._wait(place, kind)
        if self._is_main():
            place.set("passed", pickle.dumps(value))
            return value
        content = place.get("passed")
        return cast(T, pickle.loads(content)) if content else value
