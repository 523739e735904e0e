"""Binds a model's tensors to the library's buffers, for an update by the daemons.

A contiguous fp32 parameter becomes a view of the buffer that the daemon updates, so it is never copied.
Parameters of other types or strides, such as channels_last, are copied to and from those buffers, which are
always fp32 and row-major. The model's own buffers, such as BatchNorm's statistics, travel as user state.
"""

import json
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _library as lib
from ._binding import Binding, bytes_of
from ._export import TYPES
from ._gradients import Entry, Gradients, can_be_view
from ._library import array
from ._worker import Worker

# A kernel that updates a buffer, as BatchNorm's does, need not count that as a change. So those up to this
# size are compared after every micro-batch, and larger ones only when torch has noticed.
_SMALL_BUFFER = 1 << 16


class Tensors(Binding):
    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        named = dict(model.named_parameters())
        groups = [group["params"] for group in optimizer.param_groups] if optimizer else [named.values()]
        self._group_of = {id(p): i for i, group in enumerate(groups) for p in group}
        if self._group_of.keys() - map(id, named.values()):
            raise ValueError("the optimizer has a parameter that is not the model's")
        trained = {
            n: p for n, p in named.items() if p.requires_grad and id(p) in self._group_of and p.numel() > 0
        }
        super().__init__(model, trained)
        saved = model.state_dict(keep_vars=True).keys()
        self._buffers = {name: (0, -1) for name, _ in model.named_buffers() if name in saved}
        self._views: dict[str, int] = {}  # These parameters are views, at these addresses.
        self._copies: list[tuple[nn.Parameter, Tensor]] = []

    def declare(
        self, worker: Worker, groups: list[dict[str, Any]], offer: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        self._declare(
            worker,
            [(name, p, self._group_of[id(p)]) for name, p in self.trained.items()],
            offer,
            defaults,
            groups=array(lib.text, [json.dumps(group).encode() for group in groups]),
            group_count=len(groups),
        )
        entries = [self._bind(index, name, p) for index, (name, p) in enumerate(self.trained.items())]
        self.gradients = Gradients(entries, len(entries))

    def _bind(self, index: int, name: str, p: nn.Parameter) -> Entry:
        values, gradient = self._view("parameters", index, p), self._view("gradient", index, p)
        assert values is not None and gradient is not None
        if can_be_view(p):
            # Dimensions of size 1 keep their strides, from which a convolution chooses its memory format.
            p.data = values.copy_(p.detach()).as_strided(p.shape, p.stride())
            self._views[name] = p.data_ptr()
        else:
            self._copies.append((p, values))
        return Entry(index, name, p, gradient)

    def find_moved(self) -> str | None:
        """Returns the name of a parameter that is no longer the view that it was made."""
        return next((name for name, at in self._views.items() if self.trained[name].data_ptr() != at), None)

    # Between the model and the job.

    def write_initial_values(self) -> None:
        for p, values in self._copies:
            values.copy_(p.detach())
        self.send_buffers()
        self.synchronize()

    def load_parameters(self) -> None:
        for p, values in self._copies:
            p.data.copy_(values)

    def send_buffers(self) -> None:
        for name, last in self._buffers.items():
            buffer = self.model.get_buffer(name)
            version = (id(buffer), 0 if buffer.is_inference() else buffer._version)
            if buffer.numel() > _SMALL_BUFFER and version == last:
                continue
            if buffer.dtype not in TYPES:
                raise ValueError(f"the buffer {name} is {buffer.dtype}, which cannot be saved")
            self._buffers[name], content = version, bytes_of(buffer)
            shape, kind = array(lib.u64, buffer.shape), TYPES[buffer.dtype].encode()
            self._worker.set_state(
                name, content.data_ptr(), content.numel(), type=kind, shape=shape, rank=len(shape)
            )

    def load_buffers(self) -> None:
        for name in self._buffers:
            buffer = self.model.get_buffer(name)
            if content := self._worker.get_state(name):
                buffer.data.copy_(torch.frombuffer(bytearray(content), dtype=buffer.dtype).view(buffer.shape))
