"""Finds out whether tensors have changed, for much less than it would cost to keep copies.

torch counts the writes to a tensor, but not those through `.data`, and it counts writes that change nothing
or are undone. So values decide. A few of every tensor are compared each time, which catches any write to a
whole tensor. A digest, with a norm for each row, catches the others. It takes a pass over the tensor, so it
is made only when the caller can afford it, and for tensors whose count has just moved.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE = 16
_SMALL = 1024  # The digest of a tensor up to this size is a copy.
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Changes(NamedTuple):
    changed: list[str]
    unsure: list[str]  # These were written to, and have the same sample, and had no digest.


def _can_watch(t: Tensor) -> bool:
    ordinary = type(t.data) is Tensor and t.layout is torch.strided and not t.is_quantized
    return ordinary and t.numel() > 0 and not (t.is_meta or t.is_inference())


def _comparable(t: Tensor) -> Tensor:
    """Types of one byte, such as float8, lack most operations."""
    return t.data.view(torch.uint8) if t.element_size() == 1 else t.data


def _sample_of(t: Tensor) -> Tensor:
    """Returns a view. The first row would be a poor choice, since an embedding's is often for padding."""
    t = torch.atleast_1d(_comparable(t).squeeze())
    return t[tuple(size // 2 for size in t.shape[:-1])][:_SAMPLE]  # type: ignore[no-any-return]


def _digest_of(t: Tensor) -> Tensor:
    t = _comparable(t).squeeze()
    if t.dim() < 2 or t.numel() <= _SMALL:
        return t.clone()
    within_rows = tuple(range(1, t.dim()))
    return torch.linalg.vector_norm(t, dim=within_rows) if t.dtype in _FLOATS else t.sum(within_rows)


def _differ(before: Tensor, now: Tensor) -> bool:
    """A write that is undone by arithmetic, as in sharpness-aware minimization, leaves rounding errors."""
    if before.shape != now.shape:
        return True
    if torch.equal(before, now):
        return False
    if before.dtype not in _FLOATS:
        return True
    rounding = torch.finfo(before.dtype).eps * (2 if before.element_size() == 2 else 16)
    scale = max(float(before.nan_to_num(0, 0, 0).abs().max()), 0.01)
    return not torch.allclose(before, now, rtol=0, atol=rounding * scale, equal_nan=True)


class Watch:
    """Call `mark`, and then `changes` any number of times."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = {name: t for name, t in tensors.items() if _can_watch(t)}
        self._stamps = self._read_stamps()
        self._written: set[str] = set()
        self._digests: dict[str, Tensor] = {}
        self._find_samples()

    def _read_stamps(self) -> list[tuple[int, int]]:
        return [(t._version, t.data_ptr()) for t in self._tensors.values()]

    def _find_samples(self) -> None:
        """Those of one type and device are read together, in one operation."""
        kinds: dict[tuple[torch.dtype, torch.device], dict[str, Tensor]] = {}
        for name, t in self._tensors.items():
            kinds.setdefault((t.dtype, t.device), {})[name] = _sample_of(t)
        self._names = [list(kind) for kind in kinds.values()]
        self._views = [list(kind.values()) for kind in kinds.values()]

    def _split(self, samples: list[Tensor]) -> dict[str, Tensor]:
        return {
            name: sample
            for names, views, joined in zip(self._names, self._views, samples, strict=True)
            for name, sample in zip(names, joined.split([len(view) for view in views]), strict=True)  # type: ignore[no-untyped-call]
        }

    def mark(self, thorough: bool) -> None:
        """Takes the present values as the ones to compare with."""
        self._samples = [torch.cat(views) for views in self._views]
        names = self._tensors if thorough else self._written
        self._digests = {name: _digest_of(self._tensors[name]) for name in names}

    def changes(self, thorough: bool) -> Changes:
        stamps, suspects, before = self._read_stamps(), self._written, None
        self._written = set()
        if stamps != self._stamps:
            pairs = list(zip(self._tensors, stamps, self._stamps, strict=True))
            self._written = {name for name, new, old in pairs if new != old}
            self._stamps = stamps
            if any(new[1] != old[1] for _, new, old in pairs):
                before = self._split(self._samples)
                self._find_samples()

        samples = [torch.cat(views) for views in self._views]
        changed = set()
        if before or not all(map(torch.equal, samples, self._samples)):
            old, new = before or self._split(self._samples), self._split(samples)
            changed = {name for name in old if _differ(old[name], new[name].to(old[name]))}
            if before:
                self._samples = samples
        for name in self._digests.keys() if thorough else self._digests.keys() & (self._written | suspects):
            digest = self._digests[name]
            if _differ(digest, _digest_of(self._tensors[name].data.to(digest.device)).to(digest.dtype)):
                changed.add(name)
        unsure = self._written - self._digests.keys() - changed
        if not changed and not unsure:
            return Changes([], [])
        return Changes(*([name for name in self._tensors if name in names] for names in (changed, unsure)))
