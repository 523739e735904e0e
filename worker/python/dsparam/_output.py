"""Keeps the screen for the main worker. What the others print goes to files in the job directory."""

import contextlib
import logging
import os
import stat
import sys
import zlib

from ._worker import log
from ._world import World

_TAIL_BYTES = 4000
_ERASE_LINE = b"\r\033[K"  # A progress bar may be on it.


def take_failure_pipe() -> int | None:
    """Call it before opening anything. A wrapper may have passed on dsrun's variable without its
    descriptor."""
    with contextlib.suppress(KeyError, OSError):
        fd = int(os.environ.pop("DSPARAM_FAILURE_FD"))
        os.set_inheritable(fd, False)
        return fd if stat.S_ISFIFO(os.fstat(fd).st_mode) else None
    return None


class _Lines(logging.Handler):
    """A warning reaches the screen from any worker, but once. Other lines go with the worker's output, except
    for those about leaving, which dsrun and the head say better."""

    def __init__(self, world: World, screen: int) -> None:
        super().__init__()
        self._world, self._screen = world, screen

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{record.getMessage()}\n".encode(errors="replace")
        is_warning = line.startswith(b"dsparam: warning:")
        is_new = is_warning and self._world.run_store.claim(f"warning-{zlib.crc32(line)}")
        if is_new or not (is_warning or b"interrupted by SIG" in line or b"leaving the job" in line):
            fd = self._screen if is_new else 2
            os.write(fd, _ERASE_LINE + line if os.isatty(fd) else line)


class Output:
    """It moves the descriptors, so libraries in C and child processes follow."""

    def __init__(self, world: World, name: str, failures: int | None) -> None:
        self._world, self._is_diverted, self._start = world, False, 0
        self._screen = [os.dup(1), os.dup(2)]
        self._failures = failures or self._screen[1]
        self.path = world.connection.job_dir and world.connection.job_dir / "worker-logs" / f"{name}.log"
        log.addHandler(_Lines(world, self._screen[1]))
        log.setLevel(logging.INFO)
        log.propagate = False
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        world.on_role.append(self._follow_role)
        self._follow_role()

    def _follow_role(self) -> None:
        should_divert = not self._world.is_main
        if should_divert == self._is_diverted or not self.path:
            return
        sys.stdout.flush()
        sys.stderr.flush()
        if self._is_diverted:
            for fd, screen in enumerate(self._screen, 1):
                os.dup2(screen, fd)
            self._is_diverted = False
            return
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                self._start = file.tell()
                os.dup2(file.fileno(), 1)
                os.dup2(file.fileno(), 2)
            self._is_diverted = True

    def read_unseen(self) -> str:
        """Returns the end of what has been kept off the screen."""
        if not (self._is_diverted and self.path):
            return ""
        sys.stderr.flush()
        with self.path.open("rb") as file:
            file.seek(max(self._start, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace")

    def report_failure(self, text: str) -> None:
        """dsrun takes it, to show it once and last."""
        with os.fdopen(self._failures, "w", errors="replace", closefd=False) as file:
            file.write(text)
