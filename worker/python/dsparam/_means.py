"""Turns what a framework logs for each micro-batch into one mean over the whole step, by the step's
metrics."""

from collections.abc import Iterator, Mapping
from typing import Any

_WEIGHT = ".weight"


def encode(name: str, value: Any, weight: float, tag: str = "mean") -> dict[str, Any]:
    """`tag` comes back from `decode`, also on a worker that has had no micro-batch. It has no dot."""
    return {name: value * weight, f"{name}.{tag}{_WEIGHT}": weight}


def decode(metrics: Mapping[str, float]) -> Iterator[tuple[str, float, float, str]]:
    """Yields each name with its mean, its whole weight and its tag."""
    for key, weight in sorted(metrics.items()):
        name, _, tag = key.removesuffix(_WEIGHT).rpartition(".")
        if key.endswith(_WEIGHT) and name in metrics and weight > 0:
            yield name, metrics[name] / weight, weight, tag
