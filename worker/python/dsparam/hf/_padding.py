"""Finds out whether a causal model's samples may share any micro-batch, and measures them for sorting."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _rng
from .._batches import Batches
from .._order import Measure
from .._world import Caps
from ._data import IGNORED_LABEL

_PEEKED = 16


def is_harmless(batches: Batches) -> bool:
    """Whether the first samples have the same targets together as apart, and at the same places. They do not
    if the collator labels its padding, or puts it on the left. A stream cannot be looked at twice."""
    if not batches.is_indexed:
        return False
    items = list(range(min(_PEEKED, len(batches.loader.dataset))))
    with _rng.using(_rng.get_states(_rng.CPU)):
        together, *apart = (
            batch for caps in (Caps(), Caps(samples=1)) for _, batch in batches.load(items, caps)
        )
    if not isinstance(together, Mapping) or "labels" not in together:
        return False

    def count_targets(batch: Any) -> int:
        return int((torch.as_tensor(batch["labels"]) != IGNORED_LABEL).sum())

    mask = together.get("attention_mask")
    is_on_the_right = mask is None or bool(torch.as_tensor(mask)[..., 0].all())
    return is_on_the_right and count_targets(together) == sum(map(count_targets, apart))


def find_measure(dataset: Any) -> Measure | None:
    """Only stored tokens will do, since every worker measures all of a step and must find the same."""
    if type(dataset) is list and isinstance(dataset[0], Mapping) and "input_ids" in dataset[0]:
        return lambda items: [len(dataset[i]["input_ids"]) for i in items]
    is_table = type(dataset).__module__ == "datasets.arrow_dataset" and dataset.format["type"] != "custom"
    if is_table and "input_ids" in dataset.column_names:
        table = dataset.with_format("arrow", columns=["input_ids"])
        return lambda items: list(map(len, table[items]["input_ids"]))
    return None
