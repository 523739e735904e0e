"""Keeps the screen for the main worker. What the others print goes to files in the job directory."""

import contextlib
import logging
import os
import sys

from ._worker import log
from ._world import World

_TAIL_BYTES = 4000


class Output:
    """It moves the descriptors, so libraries in C and child processes follow. dsparam's own warnings reach
    the screen from every worker."""

    def __init__(self, world: World, name: str) -> None:
        self._world, self._is_diverted, self._start = world, False, 0
        self._screen = [os.dup(1), os.dup(2)]
        self.path = world.connection.job_dir and world.connection.job_dir / "worker-logs" / f"{name}.log"
        log.addHandler(warnings := logging.StreamHandler(os.fdopen(self._screen[1], "w", closefd=False)))
        warnings.setLevel(logging.WARNING)
        log.addHandler(others := logging.StreamHandler())
        others.addFilter(lambda record: record.levelno < logging.WARNING)
        log.setLevel(logging.INFO)
        log.propagate = False
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        world.on_role.append(self._follow_role)
        self._follow_role()

    def _follow_role(self) -> None:
        if self._is_diverted != self._world.is_main or not self.path:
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
        fd = int(os.environ.get("DSPARAM_FAILURE_FD", self._screen[1]))
        with os.fdopen(fd, "w", errors="replace", closefd=False) as file:
            file.write(text)
