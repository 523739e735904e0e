"""Binds a model's tensors to the library's buffers, for an update by the daemons.

A contiguous fp32 parameter becomes a view of the buffer that the daemon updates, so it is never copied.
Parameters of other types or strides, such as channels_last, are copied to and from those buffers, which are
always fp32 and row-major. So are the weights of an RNN on a GPU, which cuDNN wants in a buffer of its own.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from . import _library as lib
from ._binding import Binding, find_flattened
from ._buffers import Buffers
from ._gradients import Entry, Gradients
from ._library import array
from ._worker import Worker, log


def _refuse_shared_memory(named: dict[str, nn.Parameter], trained: dict[str, nn.Parameter]) -> None:
    """Each would get a buffer of its own, which would untie them."""
    spans = sorted(
        (p.data_ptr(), p.nbytes if p.is_contiguous() else 1, name)
        for name, p in named.items()
        if type(p) is nn.Parameter and p.layout is torch.strided and p.data_ptr()
    )
    for (at, size, name), (next_at, _, other) in itertools.pairwise(spans):
        if next_at < at + size and (name in trained or other in trained):
            raise ValueError(
                f"{name} and {other} are two parameters with the same memory, which the daemons would train "
                'apart. Tie them by giving both modules one nn.Parameter, or pass update="workers"'
            )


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
        _refuse_shared_memory(named, trained)
        self._optimizer = optimizer
        self._buffers = Buffers(model)
        self._views: dict[str, int] = {}  # These parameters are views, at these addresses.
        self._copies: list[tuple[nn.Parameter, Tensor]] = []

    def declare(
        self, worker: Worker, groups: list[dict[str, Any]], offer: dict[str, Any], defaults: dict[str, Any]
    ) -> None:
        flattened = find_flattened(self.model)
        viewed = {n: p for n, p in self.trained.items() if self._can_be_view(p) and id(p) not in flattened}
        with self._making_room(list(viewed.values())):
            self._declare(
                worker,
                [(name, p, self._group_of[id(p)]) for name, p in self.trained.items()],
                offer,
                defaults,
                groups=array(lib.text, [json.dumps(group).encode() for group in groups]),
                group_count=len(groups),
            )
            entries = [self._bind(i, n, p, n in viewed) for i, (n, p) in enumerate(self.trained.items())]
        self.gradients = Gradients(entries, len(entries))

    @contextlib.contextmanager
    def _making_room(self, viewed: list[nn.Parameter]) -> Iterator[None]:
        """The parameters that are to be views wait on the host while the library allocates, so that the GPU
        never has them twice. Whatever state the optimizer has made stays there, since it is never stepped."""
        if self.buffer_device.type != "cuda":
            yield
            return
        states = self._optimizer.state.values() if self._optimizer else ()
        kept = [t for state in states for t in state.values() if isinstance(t, Tensor)]
        homes = [(t, t.device) for t in (*viewed, *kept)]
        try:
            for p in self.trained.values():
                p.grad = None
            for t, _ in homes:
                t.data = t.data.cpu()
            torch.cuda.empty_cache()
            yield
        except BaseException:
            try:
                for t, home in homes:
                    t.data = t.data.to(home)
            except torch.cuda.OutOfMemoryError:
                log.warning("dsparam: warning: the GPU is full, so some parameters are left on the CPU")
            raise

    def _bind(self, index: int, name: str, p: nn.Parameter, as_view: bool) -> Entry:
        values, gradient = self._view("parameters", index, p), self._view("gradient", index, p)
        assert values is not None and gradient is not None
        if as_view:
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
        self._buffers.send(self._worker)

    def load_buffers(self) -> None:
        self._buffers.load(self._worker)
