"""Finds out whether tensors have changed, for much less than it would cost to keep copies.

torch counts the writes to a tensor, but not those through `.data`, and it counts writes that change nothing
or are undone. So values decide. A few of every tensor are compared each time, which catches any write to a
whole tensor. A digest, with a norm for each row, catches the others. It takes a pass over the tensor, so it
is made only when the caller can afford it, and for tensors whose count has just moved.
"""

import io
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE = 16
_SMALL = 1024  # The digest of a tensor up to this size is a copy.
_LONG = 1 << 18  # So is that of a vector up to this length. A longer one is cut into rows.
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Changes(NamedTuple):
    changed: list[str]
    unsure: list[str]  # These were written to, and have the same sample, and had no digest.


def _can_watch(t: Tensor) -> bool:
    ordinary = type(t.data) is Tensor and t.layout is torch.strided and not (t.is_quantized or t.is_conj())
    return ordinary and t.numel() > 0 and not (t.is_meta or t.is_inference())


def _comparable(t: Tensor) -> Tensor:
    """Types of one byte, such as float8, lack most operations."""
    return t.data.view(torch.uint8) if t.element_size() == 1 else t.data


def _sample_of(t: Tensor) -> Tensor:
    """Returns a contiguous view. It is from the middle, since an embedding's first row is often padding."""
    dims = sorted(zip(t.stride(), t.shape, strict=True), key=lambda dim: (dim[1] == 1, dim[0]))
    count = min(_SAMPLE, dims[0][1]) if dims and dims[0][0] == 1 else 1
    offset = sum(stride * (size // 2) for stride, size in dims[1:])
    return _comparable(t).as_strided((count,), (1,), t.storage_offset() + offset)


class _Samples:
    """Reads a few values of each tensor. On the CPU that takes no call of torch's, which would cost more than
    the reading, and on a GPU it takes one."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        views = {name: _sample_of(t) for name, t in tensors.items()}
        devices: dict[torch.device, dict[str, Tensor]] = {}
        for name, view in views.items():
            devices.setdefault(view.device, {})[name] = view.view(torch.uint8)
        on_cpu = devices.pop(torch.device("cpu"), {})
        self._on_cpu = [view.numpy().data for view in on_cpu.values()]
        self._on_others = [list(one.values()) for one in devices.values()]
        self._views = {name: views[name] for one in (on_cpu, *devices.values()) for name in one}

    def read(self) -> bytes:
        return b"".join(self._on_cpu + [torch.cat(views).cpu().numpy().data for views in self._on_others])

    def split(self, content: bytes) -> dict[str, Tensor]:
        file = io.BytesIO(content)
        return {
            name: torch.frombuffer(bytearray(file.read(view.nbytes)), dtype=view.dtype)
            for name, view in self._views.items()
        }


def _digest_of(t: Tensor) -> Tensor:
    t = _comparable(t).squeeze()
    if t.numel() <= (_LONG if t.dim() < 2 else _SMALL):
        return t.clone()
    if t.dim() < 2:
        return torch.cat([_digest_of(t.unfold(0, _SMALL, _SMALL)), t[-_SMALL:]])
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
        self._samples = _Samples(self._tensors)

    def _read_stamps(self) -> list[tuple[int, int]]:
        return [(t._version, t.data_ptr()) for t in self._tensors.values()]

    def mark(self, thorough: bool) -> None:
        """Takes the present values as the ones to compare with."""
        self._marked = self._samples.read()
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
                before = self._samples.split(self._marked)
                self._samples = _Samples(self._tensors)

        content, changed = self._samples.read(), set()
        if before or content != self._marked:
            old, new = before or self._samples.split(self._marked), self._samples.split(content)
            changed = {name for name in old if _differ(old[name], new[name].to(old[name].dtype))}
            if before:  # A tensor has been moved or cast, so the marked bytes may no longer fit.
                self._marked = content
        for name in self._digests.keys() if thorough else self._digests.keys() & (self._written | suspects):
            digest = self._digests[name]
            if _differ(digest, _digest_of(self._tensors[name].data.to(digest.device)).to(digest.dtype)):
                changed.add(name)
        unsure = self._written - self._digests.keys() - changed
        if not changed and not unsure:
            return Changes([], [])
        return Changes(*([name for name in self._tensors if name in names] for names in (changed, unsure)))
