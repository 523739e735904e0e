"""The store as a guest sees it. It has no job directory, so the head reads for it what the others have
agreed on, and it can write nothing."""

import contextlib
import fcntl
import os
import pickle
import time
from collections.abc import Iterator
from typing import TypeVar, cast

from ._connection import exit_if_ended
from ._store import Store
from ._worker import Worker, log

T = TypeVar("T")

_POLL_S = 0.5


class GuestStore(Store):
    def __init__(self, worker: Worker) -> None:
        super().__init__(None)
        self._worker = worker

    @contextlib.contextmanager
    def in_turn(self) -> Iterator[None]:
        """A guest's workers share their files, so they prepare them one after another."""
        folder = os.open(".", os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):  # A child that was forked inside would keep the lock.
                fcntl.flock(folder, fcntl.LOCK_UN)
            os.close(folder)

    def agree(self, name: str, value: T) -> T:
        """It waits for the others' value. Once the job has begun, they have chosen all that they will."""
        has_said = False
        while True:
            with exit_if_ended():
                status = self._worker.request(cmd="agreed")
            if name in status["agreed"]:  # It is a pickle from the job's owner, whose script this runs.
                return cast(T, pickle.loads(bytes.fromhex(status["agreed"][name])))
            if status["workers"] or status["step"]:
                return value
            if not has_said:
                log.warning("dsparam: waiting for a worker with the job's key to begin the job")
            has_said = True
            time.sleep(_POLL_S)
