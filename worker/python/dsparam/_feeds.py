"""The micro-batches of engine.steps(): leased samples of a data set, or the batches of this worker's
stream."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from . import _sharding
from ._leases import Leases, by_groups
from ._loader import Collate, Prefetcher, fetch
from ._member import Member, Source
from ._worker import log

_END = object()


@contextlib.contextmanager
def _warning_if_run(model: nn.Module) -> Iterator[None]:
    """A stream that samples from the model would give a step one batch from before the last update."""
    called: list[nn.Module] = []
    with register_module_forward_pre_hook(lambda module, _: called.append(module)):
        yield
    if not {*map(id, called)}.isdisjoint(map(id, model.modules())):
        log.warning(
            "dsparam: warning: the stream runs the model, but it is read one batch ahead, so a step's first "
            "batch is made before the last step's update. To avoid that, run the model in the inner loop"
        )


class LeasedFeed:
    """`end_micro_batch` is Engine.step."""

    def __init__(
        self,
        member: Member,
        leases: Leases,
        end_micro_batch: Callable[[], None],
        dataset: Any,
        collate_fn: Collate | None,
        groups: Sequence[Any] | None,
        ahead: Prefetcher | None,
    ) -> None:
        self._member, self._leases, self._end_micro_batch = member, leases, end_micro_batch
        self._dataset, self._collate_fn, self._groups, self._ahead = dataset, collate_fn, groups, ahead

    def await_step(self) -> None:
        self._member.wait_for_batch()

    def micro_batches(self) -> Iterator[Any]:
        for _ in self._leases.iterate(by_groups(self._groups), self._end_micro_batch):
            if self._ahead:
                yield self._ahead.get(self._leases.list_parts(self._groups))
            else:
                yield fetch(self._dataset, self._leases.part, self._collate_fn)

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()


class StreamFeed:
    """It reads a batch before it claims a place for it, so a step never begins for data that is not there.
    `on_batch` is told of each before the script gets it."""

    def __init__(
        self,
        member: Member,
        end_micro_batch: Callable[[], None],
        on_batch: Callable[[Any], None],
        loader: Iterable[Any],
        passes: float,
    ) -> None:
        self._member, self._end_micro_batch, self._on_batch = member, end_micro_batch, on_batch
        self.loader, self._passes = loader, passes
        self._batches = self._read_passes()
        self._batch: Any = None
        self._has_batch = self._has_read = False

    def _read_passes(self) -> Iterator[Any]:
        """A pass that is empty ends the stream, unless it is the rest of one that was restored."""
        for number in itertools.count():
            is_empty = True
            for batch in self.loader if number < self._passes else ():
                is_empty = False
                yield batch
            if is_empty and number > 0:
                return

    def _read(self) -> None:
        if not self._has_batch:
            with contextlib.nullcontext() if self._has_read else _warning_if_run(self._member.tensors.model):
                self._batch = next(self._batches, _END)
            self._has_batch = self._has_read = True

    def join(self) -> None:
        member = self._member
        member.expect_rewinds()
        if member.user_state.has_per_worker:
            member.join(Source.STREAM, follows=True)
            return
        self._read()
        with _sharding.check(member.worker, member.tensors.model, (self._batch,)):
            member.join(Source.STREAM, follows=True)

    def await_step(self) -> None:
        """Inside a step, it waits for a micro-batch too."""
        member = self._member
        while not (member.done or member.news or member.micro_batch.batch):
            if not member.has_claim:
                self._read()
                member.claim(ends=self._batch is _END)
            restores = member.restores
            member.wait_for_batch()
            if member.restores != restores and member.user_state.has_per_worker:
                self._batches, self._has_batch = self._read_passes(), False
            elif member.micro_batch.batch and not member.worker.call_unchecked("confirm"):
                member.micro_batch.clear()

    def micro_batches(self) -> Iterator[Any]:
        current = self._member.micro_batch
        while True:
            self.await_step()
            if not current.batch:
                return
            batch, self._batch, self._has_batch = self._batch, None, False
            current.start()
            self._on_batch(batch)
            yield batch
            if current.started:
                self._end_micro_batch()

    def close(self) -> None:
        """The batch that it has read stays for a later loop."""
