"""Carries a model's own buffers, such as BatchNorm's statistics, to and from the job as user state."""

import torch
from torch import nn

from . import _library as lib
from ._binding import bytes_of, download
from ._export import TYPES
from ._library import array
from ._worker import Worker

# A kernel that updates a buffer, as BatchNorm's does, need not count that as a change. So those up to this
# size are compared after every micro-batch, and larger ones only when torch has noticed.
_SMALL_BUFFER = 1 << 16


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict(keep_vars=True).keys()
        self._model = model
        self._versions = {name: (0, -1) for name, _ in model.named_buffers() if name in saved}

    def send(self, worker: Worker) -> None:
        due = {}
        for name, last in self._versions.items():
            buffer = self._model.get_buffer(name)
            version = (id(buffer), 0 if buffer.is_inference() else buffer._version)
            if buffer.numel() > _SMALL_BUFFER and version == last:
                continue
            if buffer.dtype not in TYPES:
                raise ValueError(f"the buffer {name} is {buffer.dtype}, which cannot be saved")
            due[name] = buffer, version
        small = {name: buffer for name, (buffer, _) in due.items() if buffer.numel() <= _SMALL_BUFFER}
        downloaded = dict(zip(small, download(list(small.values())), strict=True))
        for name, (buffer, version) in due.items():
            self._versions[name], content = version, downloaded[name] if name in small else bytes_of(buffer)
            shape, kind = array(lib.u64, buffer.shape), TYPES[buffer.dtype].encode()
            worker.set_state(
                name, content.data_ptr(), content.numel(), type=kind, shape=shape, rank=len(shape)
            )

    def load(self, worker: Worker) -> None:
        for name in self._versions:
            buffer = self._model.get_buffer(name)
            if content := worker.get_state(name):
                buffer.data.copy_(torch.frombuffer(bytearray(content), dtype=buffer.dtype).view(buffer.shape))
