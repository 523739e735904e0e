"""Connects to a job, which lets a script read its config and status before it declares a model."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._library import DsparamError, JobEnded, OptionalPath, Status
from ._worker import Worker, log

launched: "Connection | None" = None  # The launcher's. A process is one worker, so its script shares that.


class Connection:
    """A job that has been found and not yet joined, for a caller that must know it before `initialize`, such
    as to size a schedule. The arguments are those of `initialize`."""

    def __init__(
        self,
        job_dir: OptionalPath = None,
        server: str | None = None,
        key_file: OptionalPath = None,
        name: str | None = None,
        connect_timeout_s: float | None = None,
        invitation: str | None = None,
    ) -> None:
        self.worker: Worker
        if launched and not (job_dir or server or name or invitation):
            self.worker = launched.worker
        else:
            if launched:  # It would keep a number, and perhaps the main role.
                launched.worker.call_unchecked("abandon", b"its script has made another connection")
            with exit_if_ended():
                self.worker = Worker(job_dir, server, key_file, name, connect_timeout_s, invitation)
        if launched:
            launched.worker = self.worker
        directory = job_dir or (None if server or self.worker.is_guest else os.environ.get("DSPARAM_JOB_DIR"))
        self.job_dir = Path(directory).absolute() if directory else None
        self.config: dict[str, Any] = self.worker.config

    def status(self) -> dict[str, Any]:
        """As `dsctl status --json`."""
        with exit_if_ended():
            return self.worker.request(cmd="status")


@contextlib.contextmanager
def exit_if_ended() -> Iterator[None]:
    """A worker that comes after the job's end has nothing to do, so it exits with status 0."""
    try:
        yield
    except DsparamError as error:
        if error.code != Status.DONE:
            raise
        log.warning(
            "dsparam: %s, so the rest of the script is not run here; the job's directory has its model", error
        )
        raise JobEnded from None
