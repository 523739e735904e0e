"""The micro-batches of an unchanged script: positions in its own order are leased, loaded and cut to fit."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._batches import Batches
from ._leases import Leases
from ._library import DsparamError
from ._loader import Part, Prefetcher
from ._member import Member
from ._order import Group, Order
from ._rng import reseed
from ._worker import Batch, log
from ._world import Caps

_DIGEST, _DIGESTS = "dsparam.order", "dsparam.order.count"
_SAME_DATA = (
    "Every worker must make the same data in the same order, and the job deals it out: do not split it by "
    "rank, and seed whatever shuffles it"
)


class Loaded(NamedTuple):
    """A micro-batch. If its loss is a mean over samples, it counts as `weight`, and is to be multiplied by
    `scale`. `position` is that of its lease's first sample, from the step's beginning."""

    batch: Any
    samples: int
    weight: float
    scale: float
    position: int


class _Loading:
    """The data set of a Prefetcher's processes, whose one sample for some items is their micro-batches."""

    def __init__(self, batches: Batches, caps: Caps) -> None:
        self._batches, self._caps = batches, caps

    def __getitems__(self, items: list[Any]) -> Any:
        return self._batches.load(items, self._caps)


class OrderFeed:
    """The caller advances the order before each step. `end_micro_batch` is Engine.step."""

    def __init__(
        self, member: Member, leases: Leases, end_micro_batch: Callable[[], None], order: Order, seed: int
    ) -> None:
        self._member, self._leases, self._end_micro_batch = member, leases, end_micro_batch
        self._order, self._caps, self._seed = order, order.world.caps, seed
        self._ahead: Prefetcher | None = None
        self._loaded: list[Loaded] = []  # The rest of the present lease.
        self._previewed: tuple[list[int], list[Loaded]] = ([], [])
        self._ahead_epoch = order.epoch
        self._samples = 0  # Of the present micro-batch.

    def join(self) -> None:
        order = self._order
        self._member.caps |= {"micro_batch": order.lease_size, "max_tokens": 0}
        try:
            self._leases.join(
                order.sample_count, None, order.fingerprint, follows=True, is_cut_into_steps=True
            )
        except DsparamError as error:
            if "data is not the job's" not in str(error):
                raise
            raise DsparamError(f"{error}. {_SAME_DATA}") from None

    def await_step(self) -> None:
        self._member.wait_for_batch()

    # Loading.

    def _find(self, lease: Batch, step: int) -> list[tuple[int, list[Group], list[Any]]]:
        """Returns a lease's items, in one part for each step that they are of. Each part comes after its
        first position and that step's groups. The order is at `step`."""
        order, parts = self._order, []
        for offset, run in itertools.groupby(
            lease.samples, lambda one: order.offset_of(one, step) if order.window else 0
        ):
            positions = list(run)
            groups = order.groups_at(offset) if order.window or lease.step == step else order.ahead
            if items := order.items_at(positions, groups):
                parts.append(
                    (
                        offset * order.step_size + min(one % order.step_size for one in positions),
                        groups,
                        items,
                    )
                )
        return parts

    def _prefetch(self, items: list[Any], step: int) -> list[tuple[int, Any]]:
        order, batches = self._order, self._order.batches
        if self._ahead_epoch != order.epoch and not batches.loader.persistent_workers:
            self.close()  # As a DataLoader's, its processes begin each epoch with the data set as it is then.
        self._ahead_epoch = order.epoch
        if not self._ahead:
            options = batches.options | {"pin_memory": batches.loader.pin_memory}
            self._ahead = Prefetcher(_Loading(batches, self._caps), list, seed=self._seed + step, **options)
        later = [
            [item for _, _, items in self._find(lease, step) for item in items]
            for lease in self._member.worker.upcoming()
        ]
        loaded: list[tuple[int, Any]] = self._ahead.get(
            [Part(tuple(one), None) for one in [items, *later] if one]
        )
        return loaded

    def _load(self, lease: Batch) -> list[Loaded]:
        order, batches = self._order, self._order.batches
        if not (parts := self._find(lease, lease.step)):
            return []
        items = [item for _, _, some in parts for item in some]
        is_reproducible = self._member.worker.reproducible
        reseed(lease.seed + 2**31 if is_reproducible else None)
        is_ahead = batches.is_indexed and batches.options["num_workers"] and not is_reproducible
        loaded = self._prefetch(items, lease.step) if is_ahead else batches.load(items, self._caps)
        position, groups, _ = parts[0]
        per_item, scale = 1 if batches.size else 1 / len(items), order.scale_at(position, groups)
        return [Loaded(batch, count, count * per_item, scale, position) for count, batch in loaded]

    def preview(self, step: int) -> Loaded | None:
        """Returns what is likely to be this worker's first micro-batch of that step."""
        lease = next((one for one in self._member.worker.upcoming() if one.step == step + 1), None)
        self._previewed = (lease.samples, self._load(lease)) if lease else ([], [])
        return self._previewed[1][0] if self._previewed[1] else None

    def _split(self, lease: Batch) -> list[list[int]]:
        (samples, previewed), self._previewed = self._previewed, ([], [])
        self._loaded = list(previewed) if samples == lease.samples else self._load(lease)
        return [lease.samples] * max(len(self._loaded), 1)

    def micro_batches(self) -> Iterator[Loaded]:
        order, member = self._order, self._member
        is_checked = not order.batches.is_indexed  # A stream can go astray at any time.
        digest = order.digest_step() if is_checked else 0
        for _ in self._leases.iterate(self._split, self._end_micro_batch):
            if is_checked:
                member.micro_batch.add_metrics({_DIGEST: digest, _DIGESTS: 1})
            if self._loaded:
                self._samples = self._loaded[0].samples
                yield self._loaded.pop(0)
        self._previewed = ([], [])
        sums = member.news.record.get("metrics", {}) if member.news else {}
        if sums.get(_DIGEST, 0) != digest * sums.get(_DIGESTS, 0):
            raise DsparamError(
                f"the workers' streams have come to differ in epoch {order.epoch}. {_SAME_DATA}"
            )

    def shrink(self) -> bool:
        """Comes when the present micro-batch has run out of memory. Returns False if it is one sample."""
        if self._samples <= 1:
            return False
        self._caps.samples = self._samples // 2
        log.warning(
            "dsparam: warning: out of memory; going on with micro-batches of %d samples", self._caps.samples
        )
        self.close()
        return True

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        self._ahead = None


def load_spare(order: Order) -> Any:
    """Returns a micro-batch for a worker that has no share, but whose script needs one to get to its
    update."""
    return order.batches.load(order.groups[0][0], order.world.caps)[0][1]
