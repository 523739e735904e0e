"""Lets a worker's push begin during its last backward pass of the step.

A pass reaches the tensors in about the reverse of their declared order. Earlier passes show how often each
one's hook fires, which is more than once under reentrant checkpointing, and never for one that is not used.
When the hooks of the last tensors have all fired that often, those tensors are released to the library.

That is only a guess. If a released gradient may have been written again before the report, the push is
retracted, and all workers push again.
"""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ._gradients import Entry
from ._worker import Worker

_BUCKETS = 32  # A pass releases at most this many.
_MEMORY = 16  # A pass is expected to do the most that any of this many earlier ones did.
# A retraction delays the whole job. So guessing ends once it has been wrong this often, and in this share of
# its tries.
_MOST_WRONG, _MOST_WRONG_SHARE = 3, 0.1


class _Watched(Tensor):
    """A `p.grad` that counts its uses in Python, since torch does not count writes through `.data`."""

    uses = 0

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), options: Any = None) -> Any:
        _Watched.uses += 1
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(options or {}))


def _make_event() -> Any:
    """A thread that waits for it sleeps, where it would otherwise spin."""
    return torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]


class _Sender:
    """Makes one pass's calls of the library. A hook runs before the GPU has done its work, so there `helper`
    waits for that work and makes the call."""

    def __init__(self, worker: Worker, weight: float, helper: ThreadPoolExecutor) -> None:
        self._worker, self._weight, self._helper = worker, weight, helper
        self._streams: set[torch.cuda.Stream] = set()
        self._lock = threading.RLock()
        self._is_open, self._has_sent = True, False

    def note_write(self, gradient: Tensor) -> None:
        if gradient.is_cuda:
            self._streams.add(torch.cuda.current_stream(gradient.device))

    def release(self, tensor: int) -> None:
        if self._streams:
            events = [one.record_event(_make_event()) for one in self._streams]
            self._helper.submit(self._send, tensor, events)
        else:
            self._send(tensor, ())

    def _send(self, tensor: int, events: Sequence[Any]) -> None:
        for event in events:
            event.synchronize()
        with self._lock:
            if self._is_open:
                self._has_sent = True
                self._is_open = self._worker.push_early(tensor, self._weight)

    def close(self, retracts: bool) -> None:
        """No call is made after this, when it would be taken as one for the next micro-batch."""
        with self._lock:
            self._is_open = False
            if retracts and self._has_sent:
                self._worker.call_unchecked("retract_push")


class _Pass:
    """Counts one pass's hooks, and releases the entries whose counts have reached the `expected` ones."""

    def __init__(
        self, entries: list[Entry], views: Sequence[Tensor], expected: list[int] | None, sender: _Sender
    ) -> None:
        self.views, self.sender = views, sender
        self.counts = [0] * len(entries)
        self._entries, self._expected = entries, expected
        self._bucket = sum(entry.gradient.numel() for entry in entries) / _BUCKETS
        # The entries from these places on are complete, and are released. `_size` counts what lies between.
        self._complete = self._released = len(entries)
        self._size = 0
        self._versions: list[tuple[Tensor, int]] = []
        self._uses = _Watched.uses

    @property
    def has_released(self) -> bool:
        return bool(self._versions)

    @property
    def was_touched(self) -> bool:
        """Whether a hook of the script's has used a `p.grad`."""
        return _Watched.uses != self._uses

    @property
    def was_written_again(self) -> bool:
        return any(gradient._version != version for gradient, version in self._versions)

    def on_added(self, place: int) -> None:
        self.counts[place] += 1
        if place >= self._released or self.was_touched:
            self._expected = None
        if not self._expected:
            return
        self.sender.note_write(self._entries[place].gradient)
        # The first entry is left to the report, which follows it at once.
        while (at := self._complete - 1) > 0 and self.counts[at] >= self._expected[at]:
            self._complete = at
            self._size += self._entries[at].gradient.numel()
        if self._size >= self._bucket:
            bucket = self._entries[self._complete : self._released]
            self._versions += [(entry.gradient, entry.gradient._version) for entry in bucket]
            self._released, self._size = self._complete, 0
            self.sender.release(bucket[0].number)


class EarlyPush:
    """Call `begin_pass` before every backward pass, and `end_micro_batch` before the worker reports or drops
    its sum."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._helper = ThreadPoolExecutor(1, "dsparam")
        self._entries: list[Entry] = []
        self._views: list[Tensor] = []
        # For each earlier micro-batch: its number of passes, and the counts of the last.
        self._history: deque[tuple[int, list[int]]] = deque(maxlen=_MEMORY)
        self._pass: _Pass | None = None
        self._passes = self._tries = self._wrong = 0
        self._has_run = self._has_given_up = False

    def begin_pass(self, entries: list[Entry], weight: float | None) -> _Pass | None:
        """`weight` is what the report will say if this pass is its last, or None if nothing may be released.
        Returns a listener for the pass, if that is of use."""
        self.retract()
        has_run, self._has_run = self._has_run, True
        if weight is None or self._has_given_up:
            return None
        self._passes += 1
        if not self._worker.push_early(None, weight):
            return None
        if entries is not self._entries:
            self._entries, self._views = entries, [entry.gradient.as_subclass(_Watched) for entry in entries]
            self._history.clear()
        expected = None
        if self._history and self._passes >= max(passes for passes, _ in self._history):
            expected = list(map(max, zip(*(counts for _, counts in self._history), strict=True)))
            if has_run and entries[0].gradient.is_cuda:  # An earlier pass may be busy on another stream.
                torch.cuda.synchronize(entries[0].gradient.device)
        self._pass = _Pass(entries, self._views, expected, _Sender(self._worker, weight, self._helper))
        return self._pass

    def _end_pass(self, is_wrong: bool) -> None:
        if not (last := self._pass):
            return
        self._pass = None
        last.sender.close(retracts=is_wrong)
        self._tries += last.has_released
        self._wrong += last.has_released and is_wrong
        is_hopeless = self._wrong >= max(_MOST_WRONG, _MOST_WRONG_SHARE * self._tries)
        self._has_given_up = is_hopeless or last.was_touched

    def retract(self) -> None:
        """Comes when the sum is to be written by anything but the present pass."""
        self._end_pass(is_wrong=True)

    def end_micro_batch(self) -> None:
        if last := self._pass:
            self._history.append((self._passes, last.counts))
            self._end_pass(is_wrong=last.was_touched or last.was_written_again)
        self._passes, self._has_run = 0, False
