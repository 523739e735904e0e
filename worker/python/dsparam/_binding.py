"""What both places of the update need of a model: declaring it, and views of the library's buffers."""

import ctypes as c
import json
import os
import weakref
import zlib
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from . import _cuda_module
from . import _library as lib
from ._export import Export
from ._gradients import Gradients, can_be_view
from ._library import DsparamError, array
from ._worker import Worker, log


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the bytes of each. Those on one GPU come in one copy, since the host waits for every copy."""
    raw = [t.detach().contiguous().reshape(-1).view(torch.uint8) for t in tensors]
    for device in {t.device for t in raw if not t.is_cpu}:
        places = [i for i, t in enumerate(raw) if t.device == device]
        parts = torch.split(torch.cat([raw[i] for i in places]).cpu(), [len(raw[i]) for i in places])
        for i, part in zip(places, parts, strict=True):
            raw[i] = part
    return raw


def find_flattened(model: nn.Module) -> set[int]:
    """Returns the identities of the parameters that flatten_parameters() moves, each time that it is called,
    into a new buffer for cuDNN."""
    rnns = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    return {id(p) for rnn in rnns for p in rnn.parameters(recurse=False) if p.is_cuda}


def _choose_buffer_device(device: torch.device) -> torch.device:
    if device.type == "cuda" and (obstacle := _cuda_module.find_obstacle(device.index)):
        log.warning(
            "dsparam: warning: the model is on %s, but its gradients will be copied through host memory, "
            "which is much slower, because dsparam cannot use that GPU: %s",
            device,
            obstacle,
        )
        return torch.device("cpu")
    return device


def _synchronize_unless_forked(device: torch.device, pid: int) -> None:
    if os.getpid() == pid:
        torch.cuda.synchronize(device)


class Binding:
    """`trained` and `frozen` are the parameters by name, as they are at first. The library's buffers are on
    `buffer_device`, which is the model's `device` if the library can use that."""

    gradients: Gradients  # These two come with declaring.
    _worker: Worker

    def __init__(self, model: nn.Module, trained: Mapping[str, nn.Parameter]) -> None:
        self.model, self.trained = model, dict(trained)
        self.frozen = {name: p for name, p in model.named_parameters() if name not in trained}
        devices = {p.device for p in trained.values()}
        if len(devices) != 1 or not all(p.is_floating_point() for p in trained.values()):
            raise ValueError(
                f"a model needs real parameters to train, on one device, not on {sorted(map(str, devices))}"
            )
        self.device = devices.pop()
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the model is on {self.device}, and must be on the CPU or a CUDA device")
        self.buffer_device = _choose_buffer_device(self.device)

    def _can_be_view(self, p: Tensor) -> bool:
        return can_be_view(p) and self.buffer_device == self.device

    def _declare(
        self,
        worker: Worker,
        tensors: list[tuple[str, Tensor, int]],
        offer: dict[str, Any],
        defaults: dict[str, Any],
        **fields: Any,
    ) -> None:
        """`tensors` have their groups. `fields` are the rest of a struct dsp_model."""
        self._worker = worker
        fingerprint = 0
        for p in self.frozen.values():
            fingerprint = zlib.crc32(bytes_of(p).numpy().data, fingerprint)
        declared = [lib.Tensor(name.encode(), array(lib.u64, p.shape), p.dim(), i) for name, p, i in tensors]
        export = Export(self.model, self.trained)
        worker.declare(
            lib.Model(
                tensors=array(lib.Tensor, declared),
                tensor_count=len(declared),
                tensor_size=c.sizeof(lib.Tensor),
                config_offer=json.dumps(offer).encode(),
                config_defaults=json.dumps(defaults).encode() if defaults else None,
                export_config=export.config,
                export_plan=export.plan,
                frozen_fingerprint=fingerprint,
                gpu=self.device.index + 1 if self.buffer_device.type == "cuda" else 0,
                **fields,
            )
        )
        if self.buffer_device.type == "cuda":  # Finalizers run newest first, so the buffers outlast this one.
            weakref.finalize(worker, _synchronize_unless_forked, self.device, os.getpid()).atexit = False
        export.send_blobs(worker)

    def _view(
        self, buffer: str, index: int, like: Tensor, device: torch.device | None = None
    ) -> Tensor | None:
        """Returns a tensor's "parameters" or "gradient". It refers to the worker, which keeps that mapped."""
        device = device or self.buffer_device
        address = self._worker.call_unchecked(buffer, lib.size_t(index))
        if not address:
            return None
        if device.type == "cuda":
            interface = {"shape": (like.numel(),), "typestr": "<f4", "data": (address, False), "version": 2}
            owner = SimpleNamespace(worker=self._worker, __cuda_array_interface__=interface)
            with torch.cuda.device(self.device):
                flat = torch.as_tensor(owner, device=self.device)
        else:
            memory = (c.c_float * like.numel()).from_address(address)
            memory.worker = self._worker  # type: ignore[attr-defined]
            flat = torch.frombuffer(memory, dtype=torch.float32)
        if flat.data_ptr() != address:
            raise DsparamError(
                f"torch {torch.__version__} has copied a buffer on {device} where it should have "
                "made a view, so nothing would be trained"
            )
        return flat.view(like.shape)

    def synchronize(self) -> None:
        """Waits for the whole device, since a script may have run its backward pass on any stream."""
        if self.buffer_device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def checksums(self) -> list[float]:
        """Returns each parameter's sum, which is enough to show whether they have changed."""
        return torch.stack([p.detach().sum(dtype=torch.float64) for p in self.trained.values()]).tolist()

    # Between the model and the job. These do nothing if the worker keeps the model itself.

    def write_initial_values(self) -> None:
        """Comes before joining, since the first worker's values become the job's."""

    def load_parameters(self) -> None:
        pass

    def send_buffers(self) -> None:
        pass

    def load_buffers(self) -> None:
        pass


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the module that torch.compile was given."""
    return getattr(model, "_orig_mod", model)
