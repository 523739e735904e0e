"""Warns of what a script changes in each micro-batch.

Under DDP every rank runs as many of them, so a count or a list stays the same everywhere. Here it would not.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import nn

from ._training_state import checksums
from ._variables import Variables
from ._world import World


def _is_count_or_list(name: str, value: Any) -> bool:
    """Private containers are a framework's or torch's own."""
    return type(value) is int or (isinstance(value, list | dict) and name[0] != "_" and "dataset" not in name)


class PerBatchChanges:
    """`owners` are the objects whose attributes are watched, by the names that the script knows them by.
    Looking takes time, so it is done ever more seldom."""

    def __init__(self, world: World, model: nn.Module, owners: dict[str, object]) -> None:
        self._world, self._model, self._count = world, model, 0
        self._owners: dict[str, MutableMapping[str, Any]] = {name: vars(one) for name, one in owners.items()}

    def watch(self, micro_batches: Iterator[Any]) -> Iterator[Any]:
        world = self._world
        for one in micro_batches:
            self._count += 1
            if self._count.bit_count() > 1 or not world.is_uneven:
                yield one
                continue
            before = {
                name: Variables(space, self._model, _is_count_or_list) for name, space in self._owners.items()
            }
            parameters = dict(self._model.named_parameters())
            sums = checksums(parameters.values())
            yield one
            changed = [f"{owner}.{name}" for owner, each in before.items() for name in each.find_changed()]
            pairs = zip(parameters, sums, checksums(parameters.values()), strict=True)
            for name in changed + [name for name, old, new in pairs if old != new][:1]:
                world.warn_once(
                    f"{name} changes in each micro-batch, and workers run unequal numbers of them, so it is "
                    "not what it would be in one process. Count by the global step, and update in a hook at "
                    "a step's end"
                )
