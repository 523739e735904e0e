"""Finds out which elements of its inputs a function of tensors moves where, without any of their values.

The function runs on meta tensors. A slice or a transposition of one shows in its strides. A copy or a
concatenation makes new storage, for which the tracer notes the views of the inputs that it would hold.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_VIEWS = 1 << 14  # For one tensor.
_aten = torch.ops.aten

Axes = list[tuple[int, int]]  # The size and stride of each, outermost first.


class View(NamedTuple):
    """Some elements of an input, in row-major order."""

    source: str
    offset: int
    axes: Axes

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.axes)


class NoViewError(Exception):
    """A result is not just elements of the inputs."""


def _simplified(axes: Axes) -> Axes:
    merged: Axes = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return merged


def _reach(axes: Axes) -> int:
    return sum((size - 1) * stride for size, stride in axes)


def _compose(inner: View, offset: int, axes: Axes) -> View | None:
    """Views a copy of `inner`, if one view can say it. A position in the copy is a number whose digits are
    indices along inner's axes, so it can if no step along `axes` carries from one digit to the next."""
    places = [math.prod(size for size, _ in inner.axes[i + 1 :]) for i in range(len(inner.axes))]
    digits = [offset // place % size for place, (size, _) in zip(places, inner.axes, strict=True)]
    start = inner.offset + sum(digit * stride for digit, (_, stride) in zip(digits, inner.axes, strict=True))
    composed: Axes = []
    for size, stride in reversed(axes):
        while size > 1:
            i = next((i for i, place in enumerate(places) if place <= stride), None)
            if i is None or stride % places[i]:
                return None
            step = stride // places[i]
            part = min(size, -(-inner.axes[i][0] // step))
            digits[i] += (part - 1) * step
            if part < 2 or size % part or digits[i] >= inner.axes[i][0]:
                return None
            composed.insert(0, (part, step * inner.axes[i][1]))
            size, stride = size // part, stride * part
    return View(inner.source, start, _simplified(composed))


def _select(storage: Sequence[View], offset: int, axes: Axes) -> Iterator[View]:
    """Views storage that holds those views one after another. What takes more than one view is cut along its
    outermost axis."""
    axes, within = _simplified(axes), offset
    for inner in storage:
        if within < inner.size:
            break
        within -= inner.size
    room = inner.size - 1 - within
    if _reach(axes) <= room and (view := _compose(inner, within, axes)):
        yield view
        return
    (size, stride), rest = axes[0], axes[1:]
    fitting = (room - _reach(rest)) // max(stride, 1) + 1
    first = fitting if 0 < fitting < size else size // 2
    yield from _select(storage, offset, [(first, stride), *rest])
    yield from _select(storage, offset + first * stride, [(size - first, stride), *rest])


def _limited(views: Iterator[View]) -> list[View]:
    listed = [view for view, _ in zip(views, range(_MOST_VIEWS + 1), strict=False)]
    if len(listed) > _MOST_VIEWS:
        raise NoViewError(f"it takes more than {_MOST_VIEWS} views")
    return listed


class _Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._contents: dict[torch.UntypedStorage, list[View]] = {}

    def make(self, like: Tensor, views: list[View]) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self._contents[tensor.untyped_storage()] = views
        return tensor

    def views_of(self, tensor: Tensor) -> Iterator[View]:
        if tensor.untyped_storage() not in self._contents:
            raise NoViewError("it computes new values")
        if tensor.numel() > 0:
            axes = list(zip(tensor.shape, tensor.stride(), strict=True))
            yield from _select(self._contents[tensor.untyped_storage()], int(tensor.storage_offset()), axes)

    def _joined(self, parts: Sequence[Tensor], dim: int) -> Iterator[View]:
        if dim == 0:
            for part in parts:
                yield from self.views_of(part)
        else:
            for row in range(len(parts[0])):
                yield from self._joined([part[row] for part in parts], dim - 1)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view not in func.tags and func._schema.is_mutable:
            raise NoViewError(f"it changes values in place, by {func}")
        result = func(*args, **kwargs or {})
        if func is _aten.clone.default:
            return self.make(result, _limited(self.views_of(args[0])))
        if func in (_aten.cat.default, _aten.stack.default):
            dim = args[1] % result.dim() if len(args) > 1 else 0
            return self.make(result, _limited(self._joined(args[0], dim)))
        return result


def trace(
    function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]], inputs: Mapping[str, Tensor]
) -> dict[str, tuple[torch.Size, list[View]]]:
    """Returns each result's shape, and the views of the inputs that make it up, one after another."""
    tracer = _Tracer()
    stand_ins = {
        name: tracer.make(tensor, [View(name, 0, _simplified([(tensor.numel(), 1)]))])
        for name, tensor in inputs.items()
    }
    with tracer:
        results = function(stand_ins)
    traced = {}
    for name, result in results.items():
        try:
            traced[name] = result.shape, _limited(tracer.views_of(result))
        except NoViewError as error:
            raise NoViewError(f"{name}: {error}") from None
    return traced
