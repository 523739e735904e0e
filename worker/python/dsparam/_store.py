"""Small values that a job's workers share through its directory, as ranks do through torch's FileStore.

It works before a worker has joined, after the job has ended and while the head is away. Nothing in it is
needed for a step. A worker that cannot reach it is on its own: it finds nothing, and wins every claim.
"""

import contextlib
import os
import pickle
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")


class Store:
    def __init__(self, directory: Path | None) -> None:
        self.directory = directory

    def __truediv__(self, name: object) -> "Store":
        return Store(self.directory and self.directory / str(name))

    def in_turn(self) -> contextlib.AbstractContextManager[None]:
        """Stands in for a barrier among workers that have no marks to wait for."""
        return contextlib.nullcontext()

    def get(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self.directory / name).read_bytes() if self.directory else None
        return None

    def _write(self, name: str, content: bytes, publish: Callable[[Path, Path], None]) -> bool:
        """Readers see all of the content or none."""
        if not self.directory:
            return False
        draft = self.directory / f".{uuid.uuid4().hex}"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            publish(draft, self.directory / name)
            return True
        except OSError:
            return False
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def set(self, name: str, content: bytes) -> bool:
        return self._write(name, content, os.replace)

    def set_default(self, name: str, content: bytes) -> bytes:
        """Returns the content that came first."""
        first = None if self._write(name, content, os.link) else self.get(name)
        return content if first is None else first

    def agree(self, name: str, value: T) -> T:
        """Returns the value that came first. It is a pickle, from the job's directory, which is trusted."""
        return cast(T, pickle.loads(self.set_default(name, pickle.dumps(value))))

    def claim(self, name: str) -> bool:
        """Whether this is the first call with that name."""
        token = uuid.uuid4().bytes
        return self.set_default(name, token) == token

    def clear(self) -> None:
        if self.directory:
            shutil.rmtree(self.directory, ignore_errors=True)
