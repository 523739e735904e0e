"""Binds a model's tensors to the library's buffers.

A contiguous fp32 parameter becomes a view of the buffer that the daemon updates, so it is never copied.
Parameters of other types or strides, such as channels_last, are copied to and from those buffers, which are
always fp32 and row-major. The model's own buffers, such as BatchNorm's statistics, travel as user state.
"""

import ctypes as c
import json
import os
import zlib
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _library as lib
from ._export import Export
from ._gradients import Entry, Gradients, can_be_view
from ._library import array
from ._worker import Worker

_TYPES = {
    torch.bool: b"BOOL",
    torch.uint8: b"U8",
    torch.int8: b"I8",
    torch.int16: b"I16",
    torch.int32: b"I32",
    torch.int64: b"I64",
    torch.float16: b"F16",
    torch.bfloat16: b"BF16",
    torch.float32: b"F32",
    torch.float64: b"F64",
    torch.complex64: b"C64",
}

# A kernel that updates a buffer, as BatchNorm's does, need not count that as a change. So those up to this
# size are compared after every micro-batch, and larger ones only when torch has noticed.
_SMALL_BUFFER = 1 << 16


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def _view(worker: Worker, address: int, like: Tensor) -> Tensor:
    """The view refers to the worker, which keeps the memory mapped."""
    if like.is_cuda:
        interface = {"shape": (like.numel(),), "typestr": "<f4", "data": (address, False), "version": 2}
        owner = SimpleNamespace(worker=worker, __cuda_array_interface__=interface)
        return torch.as_tensor(owner, device=like.device).view(like.shape)
    memory = (c.c_float * like.numel()).from_address(address)
    memory.worker = worker  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=torch.float32).view(like.shape)




class Tensors:
    gradients: Gradients  # declare() makes it.

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._model: nn.Module = getattr(model, "_orig_mod", model)  # This unwraps torch.compile.
        named = dict(self._model.named_parameters())
        groups = [group["params"] for group in optimizer.param_groups] if optimizer else [named.values()]
        self._group_of = {id(p): i for i, group in enumerate(groups) for p in group}
        if self._group_of.keys() - map(id, named.values()):
            raise ValueError("the optimizer has a parameter that is not the model's")
        self._named = {
            name: p
            for name, p in named.items()
            if p.requires_grad and id(p) in self._group_of and p.numel() > 0
        }
        self._frozen = [p for name, p in named.items() if name not in self._named]
        self.model, self.trained = self._model, self._named
        self.frozen = {name: p for name, p in named.items() if name not in self._named}

        devices = {p.device for p in self._named.values()}
        if len(devices) != 1 or not all(p.is_floating_point() for p in self._named.values()):
            raise ValueError(
                f"a model needs real parameters to train, on one device, not on {sorted(map(str, devices))}"
            )
        self.device = devices.pop()
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the model is on {self.device}, and must be on the CPU or a CUDA device")

        saved = self._model.state_dict(keep_vars=True).keys()
        self._buffers = {name: (0, -1) for name, _ in self._model.named_buffers() if name in saved}
        self._views: dict[str, int] = {}  # These parameters are views, at these addresses.
        self._copies: list[tuple[nn.Parameter, Tensor]] = []

    def declare(self, worker: Worker, groups: list[dict[str, Any]], offer: dict[str, Any]) -> None:
        self._worker = worker
        fingerprint = 0
        for p in self._frozen:
            fingerprint = zlib.crc32(_bytes_of(p).numpy().data, fingerprint)
        if self.device.type == "cuda" and (module := lib.NATIVE / "cuda/libdsparam-cuda.so").exists():
            os.environ.setdefault("DSPARAM_CUDA_MODULE", str(module))
        tensors = [
            lib.Tensor(name.encode(), array(lib.u64, p.shape), p.dim(), self._group_of[id(p)])
            for name, p in self._named.items()
        ]
        export = Export(self._model, self._named)
        model = lib.Model(
            tensors=array(lib.Tensor, tensors),
            tensor_count=len(tensors),
            tensor_size=c.sizeof(lib.Tensor),
            groups=array(lib.text, [json.dumps(group).encode() for group in groups]),
            group_count=len(groups),
            config_offer=json.dumps(offer).encode(),
            export_config=export.config,
            export_plan=export.plan,
            frozen_fingerprint=fingerprint,
            gpu=self.device.index + 1 if self.device.type == "cuda" else 0,
        )
        worker.call("declare", c.byref(model))
        export.send_frozen(worker)
        entries = [self._bind(index, name, p) for index, (name, p) in enumerate(self._named.items())]
        self.gradients = Gradients(entries, len(entries))

    def _bind(self, index: int, name: str, p: nn.Parameter) -> Entry:
        values, gradient = (
            _view(self._worker, self._worker.call_unchecked(which, lib.size_t(index)), p)
            for which in ("parameters", "gradient")
        )
        if can_be_view(p):
            # Dimensions of size 1 keep their strides, from which a convolution chooses its memory format.
            p.data = values.copy_(p.detach()).as_strided(p.shape, p.stride())
            self._views[name] = p.data_ptr()
        else:
            self._copies.append((p, values))
        return Entry(index, name, p, gradient)

    def find_moved(self) -> str | None:
        """Returns the name of a parameter that is no longer the view that it was made."""
        return next((name for name, at in self._views.items() if self._named[name].data_ptr() != at), None)

    # Between the model and the job.

    def write_initial_values(self) -> None:
        """Comes before joining, since the first worker's values become the job's."""
        for p, values in self._copies:
            values.copy_(p.detach())
        self.send_buffers()
        self.synchronize()

    def load_parameters(self) -> None:
        for p, values in self._copies:
            p.data.copy_(values)

    def send_buffers(self) -> None:
        for name, last in self._buffers.items():
            buffer = self._model.get_buffer(name)
            version = (id(buffer), 0 if buffer.is_inference() else buffer._version)
            if buffer.numel() > _SMALL_BUFFER and version == last:
                continue
            if buffer.dtype not in _TYPES:
                raise ValueError(f"the buffer {name} is {buffer.dtype}, which cannot be saved")
            self._buffers[name], content = version, _bytes_of(buffer)
            shape, kind = array(lib.u64, buffer.shape), _TYPES[buffer.dtype]
            self._worker.set_state(
                name, content.data_ptr(), content.numel(), type=kind, shape=shape, rank=len(shape)
            )

    def load_buffers(self) -> None:
        for name in self._buffers:
            buffer = self._model.get_buffer(name)
            if content := self._worker.get_state(name):
                buffer.data.copy_(torch.frombuffer(bytearray(content), dtype=buffer.dtype).view(buffer.shape))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def checksums(self) -> list[float]:
        """Returns each parameter's sum, which is enough to show whether they have changed."""
        return [float(p.detach().sum(dtype=torch.float64)) for p in self._named.values()]
