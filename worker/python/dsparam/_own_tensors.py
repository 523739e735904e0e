"""Binds a model whose update is on the workers. Its parameters stay the script's own.

The library has a buffer only for the gradient of each tensor that has ever been trained. During a step that
holds the worker's sum. After the step it holds the mean over all workers, and is lent to the script as
`p.grad`.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from . import _library as lib
from ._binding import Binding
from ._gradients import Entry, Gradients, is_zero
from ._library import DsparamError, array
from ._stand_in import StandIn
from ._worker import Worker, log


def _describe_device(device: torch.device) -> str:
    kind = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability()
    )
    return f"{device.type} ({kind}) with torch {torch.__version__}"


def _users_of(tensor: Tensor) -> int:
    """Counts the tensors that share its memory."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


class OwnTensors(Binding):
    def __init__(self, model: nn.Module) -> None:
        named = {name: p for name, p in model.named_parameters() if p.numel() > 0}
        super().__init__(model, {name: p for name, p in named.items() if p.requires_grad})
        self.parameters = named  # In the declared order.
        self._numbers = {name: number for number, name in enumerate(named)}  # Of those that are declared.
        self.ever_trained = set(self.trained)
        self._shapes = {name: p.shape for name, p in named.items()}
        self._layout = 0
        self._forms: list[tuple[int, bool]] = []
        self._unbuffered: list[tuple[str, nn.Parameter]] = []
        self._lent: list[tuple[Entry, weakref.ref[Tensor], int]] = []
        self._spent: list[nn.Parameter] = []  # These were given stand-ins for the last step's gradients.
        self.uncleared: set[int] = set()  # These parameters had a gradient left when this step's first came.
        self.is_final = False  # The script has ended, so the model is not looked at again.
        self._warned = False

    def declare(self, worker: Worker, offer: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._declare(
            worker,
            [(name, p, 0) for name, p in self.parameters.items()],
            offer,
            defaults,
            update_on_workers=True,
            frozen=array(lib.flag, [name not in self.trained for name in self.parameters]),
            device=_describe_device(self.device).encode(),
        )
        self._bind()

    # Which tensors are trained.

    def _bind(self) -> None:
        entries = [
            Entry(number, name, self.parameters[name], view)
            for name, number in self._numbers.items()
            if (view := self._view("gradient", number, self.parameters[name])) is not None
        ]
        buffered = {entry.name for entry in entries}
        self._unbuffered = [(name, p) for name, p in self.parameters.items() if name not in buffered]
        self.ever_trained |= buffered
        self.gradients = Gradients(entries, len(self._numbers))
        self._forms = self._read_forms()

    def _bind_again(self) -> None:
        left = [(p, p.grad) for p in self.parameters.values()]
        old = self.gradients
        old.release()
        self._bind()
        self.gradients.in_backward, self.gradients.zeroed = old.in_backward, old.zeroed
        for p, gradient in left:
            p.grad = gradient

    def _read_forms(self) -> list[tuple[int, bool]]:
        return [(id(p), self._can_be_view(p)) for p in self.parameters.values()]

    def find_parameters(self) -> None:
        """A parameter may have been replaced with another of the same name and shape."""
        if self.is_final:
            return
        now = {name: p for name, p in self.model.named_parameters() if p.numel() > 0}
        shapes = {name: p.shape for name, p in now.items()}
        if shapes != self._shapes:
            name = min(name for name, _ in shapes.items() ^ self._shapes.items())
            raise DsparamError(
                f"{name} has been added, removed or resized, but a job's tensors are fixed. Build the whole "
                "model before dsparam.initialize(), and freeze what is not to be trained yet"
            )
        self.parameters = {name: now[name] for name in self._shapes}

    def prepare_step(self) -> None:
        """Asks for buffers for whatever the script has unfrozen."""
        self.find_parameters()
        if self._read_forms() != self._forms:
            self._bind_again()
        for name, p in self._unbuffered:
            if p.requires_grad:
                self._unfreeze(name)
        self.uncleared = set()

    def _unfreeze(self, name: str) -> None:
        p = self.parameters[name]
        if p.device != self.device or not p.is_floating_point():
            raise DsparamError(f"{name} is {p.dtype} on {p.device}, and cannot be trained on {self.device}")
        self._worker.call("unfreeze", lib.size_t(self._numbers[name]))

    def follow_layout(self, layout: int) -> None:
        if layout != self._layout:
            self._layout = layout
            self._bind_again()

    def check_frozen(self) -> None:
        """Comes after a backward pass."""
        for name, p in self._unbuffered:
            if p.grad is not None:
                raise DsparamError(
                    f"{name} has been unfrozen inside the inner loop, which some workers may not run; "
                    "do it in the outer loop"
                )

    # The step's mean gradient.

    def lend_gradients(self, used: list[bool], sparse: set[int]) -> None:
        """`sparse` has the identities of the parameters whose gradients torch would give as rows."""
        self._spent = []
        if any(used):
            self.gradients.zeroed[:] = False
        for entry in self.gradients.entries:
            p = entry.parameter
            if not (used and used[entry.number]):
                p.grad = None
            elif id(p) in sparse:
                p.grad = entry.gradient.to_sparse(1).to(p.device, p.dtype)
            elif self._can_be_view(p):
                users = _users_of(entry.gradient)
                p.grad = entry.gradient.detach().as_strided(p.shape, p.stride())
                self._lent.append((entry, weakref.ref(p.grad), users))
            else:
                p.grad = torch.empty_like(p).copy_(entry.gradient)

    def take_gradients_back(self) -> None:
        """A gradient that the script has not cleared gets a stand-in, on which a later zero_grad() shows."""
        for number, name, p, _ in self.gradients.entries:
            if p.grad is None:
                continue
            note_zeroed = functools.partial(self.gradients.zeroed.put, number, True)
            if is_zero(p.grad):
                note_zeroed()
                p.grad = None
            else:
                why = (
                    f"{name}.grad lasts only to the end of its step's body, since the next step uses its "
                    "memory. Use it or clone() it there, and call zero_grad() before another backward()"
                )
                p.grad = StandIn(p, why, note_zeroed)
                self._spent.append(p)
        for entry, reference, users in self._lent:
            if (kept := reference()) is not None:
                kept.data = kept.clone()
            if _users_of(entry.gradient) > users and not self._warned:
                self._warned = True
                log.warning(
                    "dsparam: warning: the script still has a view of %s.grad, whose memory the next step "
                    "uses again. If it is to keep its values, clone() it",
                    entry.name,
                )
        self._lent = []

    def note_uncleared(self) -> None:
        """Comes before a backward pass."""
        self.uncleared |= {id(p) for p in self._spent if isinstance(p.grad, StandIn)}
        self._spent = []
