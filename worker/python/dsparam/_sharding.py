"""Notices streams that are not split among the workers as the script believes.

The job never sees a stream's data. But user state that the first worker sets before it joins is given to
every later one, so each can compare a digest of its first data with the first worker's.
"""

import contextlib
import ctypes as c
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._library import DsparamError
from ._worker import Worker, log

_NAME = "dsparam.first_data"


def contents(data: Any, floats: bool = True) -> Iterator[bytes]:
    """Leaves out what has no content that is the same in every process."""
    if isinstance(data, Tensor) and data.layout is torch.strided:
        if floats or not data.is_floating_point():
            yield data.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    elif isinstance(data, np.ndarray) and data.dtype != object:
        if floats or data.dtype.kind != "f":
            yield data.tobytes()
    elif isinstance(data, str | bytes | int) or (floats and isinstance(data, float)):
        yield repr(data).encode()
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from contents(item, floats)


class FirstData:
    """Make it before the worker joins, and ask it afterwards."""

    def __init__(self, worker: Worker, data: Any) -> None:
        self._worker, content = worker, b"".join(contents(data))
        self._digest = hashlib.sha256(content).digest() if content else b""
        self._ours = self._digest + str(worker.standing().index).encode()
        if self._digest:
            with contextlib.suppress(DsparamError):  # Joining will fail in the same way.
                worker.set_state(_NAME, c.cast(c.c_char_p(self._ours), c.c_void_p), len(self._ours))

    def is_as_first_workers(self) -> bool | None:
        """Returns None if there is no other worker's to compare with."""
        theirs = self._worker.get_state(_NAME) if self._digest else None
        if not theirs or theirs == self._ours:
            return None
        return theirs.startswith(self._digest)


@contextlib.contextmanager
def check(worker: Worker, model: nn.Module, inputs: tuple[Any, ...]) -> Iterator[None]:
    """Around the joining of a plain loop, whose model has been called with these inputs."""
    first = FirstData(worker, [one for one in inputs if not isinstance(one, str | int | float)])
    yield
    # A resumed job numbers its workers anew, so this one may have the stream that the first one had.
    repeats = first.is_as_first_workers() and worker.standing().step == 0
    advice = "give each worker its own part, by engine.worker_index, or let engine.loader(dataset) deal them"
    accelerate = (
        "Accelerate takes each worker for the only process, so its loaders give every worker all the "
        "samples, and is_main_process is true on all; run the script unchanged, with `dsrun SCRIPT.py`, or "
        f"use engine.is_main and {advice}"
    )
    if getattr(model, "_is_accelerate_prepared", False):
        if repeats:
            raise DsparamError(f"this worker has the same batches as the first: {accelerate}")
        if worker.standing().index > 0:
            log.warning("dsparam: warning: %s", accelerate)
    elif repeats:
        log.warning(
            "dsparam: warning: this worker's first batch is the same as the first worker's. If their streams "
            "are the same, every sample is trained on once for each worker; %s",
            advice,
        )
