"""Reads what the package needs of a job's config, and lets a script's arguments stand in for its keys."""

from collections.abc import Mapping
from typing import Any

import torch

from ._library import whole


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
    batch_size: int | None,
    batch_tokens: int | None,
    whole_micro_batches: bool | None,
    **durations: int | None,
) -> dict[str, Any]:
    """Returns the config that those arguments stand for. The head leaves out whatever its own decides."""
    for name, value in {"batch_size": batch_size, "batch_tokens": batch_tokens, **durations}.items():
        if value is not None and whole(name, value, 2**53) == 0:
            raise ValueError(f"{name} must be at least 1")
    if batch_size and batch_tokens:
        raise ValueError("a step is batch_size samples or batch_tokens tokens; give one of them")
    ours: dict[str, Any] = {name: int(value) for name, value in durations.items() if value}
    ours |= {"whole_micro_batches": True} if whole_micro_batches else {}
    ours |= {"train_batch_tokens": int(batch_tokens)} if batch_tokens else {}
    if batch_size:
        return {"train_batch_size": int(batch_size), "dsparam": ours | {"boundary": "samples"}}
    return {"dsparam": ours} if ours else {}
