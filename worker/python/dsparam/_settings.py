"""Reads what the package needs of a job's config, and lets a script's arguments stand in for its keys."""

from collections.abc import Mapping
from typing import Any

import torch

from ._library import whole

# A config that has any of these says what a step is.
_STEP_KEYS = (
    "train_batch_size",
    "batch.train_batch_size",
    "dsparam.train_batch_tokens",
)


def get(key: str, *configs: Mapping[str, Any]) -> Any:
    """Returns the first value that any of them has for a dotted key, or None. "auto" is no value."""
    for config in configs:
        value: Any = config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None and value != "auto":
            return value
    return None


def is_on(key: str, *configs: Mapping[str, Any]) -> bool:
    return str(get(key, *configs)).lower() in ("true", "yes", "on", "1")


def precision(*configs: Mapping[str, Any]) -> torch.dtype | None:
    sections = (("fp16", torch.float16), ("bf16", torch.bfloat16), ("bfloat16", torch.bfloat16))
    return next((dtype for section, dtype in sections if is_on(f"{section}.enabled", *configs)), None)


def make_defaults(
    configs: list[Mapping[str, Any]],
    batch_size: int | None,
    batch_tokens: int | None,
    whole_micro_batches: bool | None,
    **durations: int | None,
) -> dict[str, Any]:
    """Returns the config that those arguments stand for, without whatever `configs` decide."""
    for name, value in {"batch_size": batch_size, "batch_tokens": batch_tokens, **durations}.items():
        if value is not None and whole(name, value, 2**53) == 0:
            raise ValueError(f"{name} must be at least 1")
    if batch_size and batch_tokens:
        raise ValueError("a step is batch_size samples or batch_tokens tokens; give one of them")
    ours: dict[str, Any] = {
        name: int(value)
        for name, value in durations.items()
        if value and get(f"dsparam.{name}", *configs) is None
    }
    defaults: dict[str, Any] = {}
    if whole_micro_batches and get("dsparam.whole_micro_batches", *configs) is None:
        ours["whole_micro_batches"] = True
    if (batch_size or batch_tokens) and all(get(key, *configs) is None for key in _STEP_KEYS):
        defaults = {"train_batch_size": int(batch_size)} if batch_size else {}
        ours |= {"train_batch_tokens": int(batch_tokens)} if batch_tokens else {}
        if batch_size and get("dsparam.boundary", *configs) is None:
            ours["boundary"] = "samples"
    return defaults | ({"dsparam": ours} if ours else {})
