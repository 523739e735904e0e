"""Wraps a struct dsp_worker so that it is safe in Python.

Calls that block run on a helper thread, so that Ctrl-C can interrupt them. A forked child, such as a
DataLoader's, closes its copy of the connection. The buffers stay mapped until no tensor refers to them.
"""

import ctypes as c
import json
import logging
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from . import _library as lib
from ._library import DsparamError, Kind, OptionalPath, Status

log = logging.getLogger("dsparam")


class Batch:
    """A copy of a struct dsp_batch, which stays valid after the library's next call."""

    def __init__(self, b: Any, tensor_count: int = 0) -> None:
        self.kind = Kind(b.kind)
        self.step: int = b.step
        self.samples: list[int] = b.samples[: b.sample_count]
        self.max_length: int | None = None if b.max_length == 2**32 - 1 else b.max_length
        self.loss_scale: float = b.loss_scale
        self.update: int = b.update
        self.record: dict[str, Any] = json.loads(b.record) if b.record else {}
        self.seed: int = b.seed
        self.layout: int = b.layout
        self.used: list[bool] = b.used[:tensor_count] if b.used else []
        self.wants_digest: bool = b.wants_digest
        self.ends_round: bool = b.ends_round


class _CallThread:
    """Makes blocking calls on a thread of its own, since Python runs no signal handler during a C call."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=[self._calls], name="dsparam", daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
        while one := calls.get():
            one()
            del one

    def call(self, cancel: Callable[[], object] | None, function: str, *args: Any) -> None:
        """If a signal interrupts the wait, this cancels the call, or without `cancel` abandons it."""
        done, failures = threading.Event(), []

        def run() -> None:
            try:
                lib.call(function, *args)
            except Exception as failure:
                failures.append(failure)
            done.set()

        try:
            self._calls.put(run)
            done.wait()
        except BaseException:
            if cancel:
                cancel()
                done.wait()
            raise
        if failures:
            raise failures.pop()


_workers: "weakref.WeakSet[Worker]" = weakref.WeakSet()


def _after_fork() -> None:
    for worker in _workers:
        lib.load().dsp_worker_disown(worker.handle)
    _workers.clear()


os.register_at_fork(after_in_child=_after_fork)


def _close(handle: c.c_void_p, pid: int) -> None:
    if os.getpid() == pid:
        lib.load().dsp_worker_close(handle)


def _log_line(_context: object, line: bytes) -> None:
    log.warning("dsparam: %s", line.decode(errors="replace"))


_LOG = lib.Log(_log_line)


def _path(value: OptionalPath) -> bytes | None:
    return None if value is None else os.fsencode(value)


class Worker:
    """Its buffers stay mapped for as long as this object lives, so every view of them must refer to it."""

    def __init__(
        self,
        job_dir: OptionalPath,
        server: str | None,
        key_file: OptionalPath,
        name: str | None,
        timeout_s: float | None,
        invitation: str | None = None,
    ) -> None:
        self.handle, self._thread = c.c_void_p(), _CallThread()
        self._tensor_count = 0
        options = lib.Options(
            job_dir=_path(job_dir),
            server=_path(server),
            key_file=_path(key_file),
            name=_path(name),
            connect_timeout_s=timeout_s or 0,
            log=_LOG,
            watches=True,
            invitation=_path(invitation),
        )
        self._thread.call(None, "dsp_worker_connect", c.byref(options), c.byref(self.handle))
        weakref.finalize(self, _close, self.handle, os.getpid()).atexit = False
        _workers.add(self)
        job = lib.load().dsp_worker_job(self.handle).contents
        self.config: dict[str, Any] = json.loads(job.config)
        self.seed: int = job.seed
        self.micro_batch: int = job.micro_batch
        self.reproducible: bool = job.reproducible
        self.is_guest: bool = job.is_guest
        self.local_steps: int = job.local_steps

    def call(self, verb: str, *args: Any) -> None:
        lib.call(f"dsp_worker_{verb}", self.handle, *args)

    def call_blocking(self, verb: str, *args: Any) -> None:
        """Makes a call that may block. If it is interrupted, the worker leaves the job."""
        self._thread.call(lambda: self.call_unchecked("cancel"), f"dsp_worker_{verb}", self.handle, *args)

    def call_unchecked(self, verb: str, *args: Any) -> Any:
        """Makes a call that cannot fail, and returns its result."""
        return getattr(lib.load(), f"dsp_worker_{verb}")(self.handle, *args)

    def declare(self, model: Any) -> None:
        self.call("declare", c.byref(model))
        self._tensor_count = model.tensor_count

    def standing(self) -> Any:
        standing = lib.Standing()
        self.call("standing", c.byref(standing))
        return standing

    def next(self, is_ready: bool) -> Batch:
        """`is_ready` is the library's word that the call will not block."""
        batch = lib.Batch()
        (self.call if is_ready else self.call_blocking)("next", c.byref(batch))
        return Batch(batch, self._tensor_count)

    def holds_lease_of(self, step: int) -> bool:
        """Whether the next lease that it has not begun is of this step."""
        batch = lib.Batch()
        return bool(self.call_unchecked("peek", lib.size_t(0), c.byref(batch)) and batch.step == step)

    def push_early(self, tensor: int | None, weight: float) -> bool:
        """With None, it only asks whether that is of any use."""
        first = self._tensor_count if tensor is None else tensor
        return bool(self.call_unchecked("push_early", lib.size_t(first), lib.real(weight)))

    def upcoming(self) -> Iterator[Batch]:
        batch, nth = lib.Batch(), 0
        while self.call_unchecked("peek", lib.size_t(nth), c.byref(batch)):
            yield Batch(batch)
            nth += 1

    def request(self, **request: Any) -> dict[str, Any]:
        reply = lib.text()
        self.call_blocking("request", json.dumps(request, allow_nan=False).encode(), c.byref(reply))
        answer: dict[str, Any] = json.loads(reply.value or b"{}")
        if "error" in answer:
            raise DsparamError(answer["error"], Status.INPUT if self.is_guest else Status.SYSTEM)
        return answer

    def set_state(self, name: str, address: int | c.c_void_p, size: int, **fields: Any) -> None:
        """`fields` are the rest of a struct dsp_state."""
        state = lib.State(name=name.encode(), bytes=address, byte_count=size, **fields)
        self.call("set_state", c.byref(state))

    def get_state(self, name: str) -> bytes | None:
        size = lib.size_t()
        found = self.call_unchecked("get_state", name.encode(), c.byref(size))
        return None if found is None else c.string_at(found, size.value)
