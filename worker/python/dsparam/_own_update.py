"""Makes the script's own update the same on every worker, or tells it why it cannot be.

Steps calls these methods in the order in which they stand here. The code between two inner loops runs on
every worker, on the same gradient and with the same random numbers, so it leaves them all with the same
training state.
"""

import ctypes as c
import time
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from . import _library as lib
from ._gradients import note_gradients
from ._leftovers import parameters_of
from ._library import DsparamError, Kind, Status
from ._own_tensors import OwnTensors
from ._rng import SharedGenerators, derive_seed
from ._training_state import Drift, TrainingState
from ._user_state import Stateful
from ._worker import Batch, Worker


def _with_parts(holders: Iterable[Any]) -> Iterator[Any]:
    """A holder may wrap others, as Lookahead does an optimizer, and SequentialLR its schedulers."""
    for holder in holders:
        yield holder
        for value in getattr(holder, "__dict__", {}).values():
            yield from value if isinstance(value, list | tuple) else [value]


class ScriptsEpoch:
    """The pass of engine.epochs() that the script is in. A job that has ended at an epoch's end has saved its
    state before the script went on to the next."""

    number: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"number": self.number}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.number = state["number"]


class OwnUpdate:
    def __init__(
        self, worker: Worker, tensors: OwnTensors, optimizers: list[Optimizer], schedulers: list[Any]
    ) -> None:
        self._worker, self.tensors = worker, tensors
        self._state = TrainingState(tensors)
        self._generators = SharedGenerators(tensors.device)
        self.epoch = ScriptsEpoch()
        self.has_state = False  # The worker has, or has had, the job's training state.
        self._last_step = -1  # That it has ended or loaded.
        self._in_inner_loop = self._has_stepped = False
        # For each optimizer that has stepped: its number of groups, and its outsiders that our passes reach.
        self._seen: WeakKeyDictionary[Optimizer, tuple[int, list[Tensor]]] = WeakKeyDictionary()
        self._ours: WeakSet[Optimizer] = WeakSet()  # Those of them that step the model.
        self._hook: Any = None
        self._state.add("dsparam.generators", self._generators)
        self._state.add("dsparam.epoch", self.epoch)
        for kind, holders in (("optimizer", optimizers), ("scheduler", schedulers)):
            for index, holder in enumerate(holders):
                self.register(f"dsparam.{kind}.{index}", holder)

    def register(self, name: str, holder: Stateful) -> None:
        if isinstance(holder, Optimizer):
            self._refuse_outsiders(holder, [p for p in self._find_outsiders(holder) if p.requires_grad])
        self._state.add(name, holder)

    @property
    def optimizers(self) -> list[Optimizer]:
        return [holder for holder in self._state.holders.values() if isinstance(holder, Optimizer)]

    def start(self, has_leases: bool) -> None:
        """Workers that the script has seeded alike would all draw the same dropout. Streams are left so,
        since each may take its part of one shuffled order."""
        standing = self._worker.standing()
        seed = derive_seed(torch.initial_seed(), self._worker.seed, standing.index, standing.step)
        self._generators.start(seed if has_leases else None)
        on_step = torch.compiler.disable(self._on_optimizer_step)  # type: ignore[no-untyped-call]
        self._hook = self._hook or register_optimizer_step_pre_hook(on_step)

    def release(self) -> None:
        if self._hook:
            self._hook.remove()

    # Handovers.

    def hand_over(self, batch: Batch) -> Any:
        """Saves or loads the training state, and returns the report on that."""

        def move(tensor: Tensor) -> None:
            verb = "save" if batch.kind == Kind.SAVE else "load"
            self._worker.call_blocking(verb, c.c_void_p(tensor.data_ptr()), lib.size_t(tensor.nbytes))

        self._generators.use_own()
        drift = Drift()
        try:
            if batch.kind == Kind.SAVE:
                self._state.save(move)
            else:
                drift = self._state.load(move, measure=batch.step == self._last_step)
            self.has_state = True
        except DsparamError as error:
            if error.code != Status.UNANSWERED:
                raise
        return lib.Result(drift=drift.size, drifted_tensor=drift.name.encode())

    # A step.

    def await_step(self) -> None:
        self._generators.use_own()

    def begin_step(self, _news: Batch) -> None:
        self.has_state, self._has_stepped = True, False
        self._generators.use_shared()

    def begin_inner_loop(self) -> None:
        self._generators.use_own()
        self.tensors.prepare_step()
        self._in_inner_loop = True

    def end_inner_loop(self, news: Batch | None) -> None:
        """`news` is the step's end, or None if the worker has left the job."""
        self._in_inner_loop = False
        self._generators.use_shared()
        if news:
            self.tensors.follow_layout(news.layout)
            self.tensors.lend_gradients(news.used, self._find_sparse())

    def _find_sparse(self) -> set[int]:
        modules = [m for m in self.tensors.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        sparse = [
            p
            for one in self.optimizers
            if isinstance(one, torch.optim.SparseAdam)
            for p in parameters_of(one)
        ]
        return {id(p) for p in sparse} | {id(module.weight) for module in modules if module.sparse}

    @property
    def lacks_update(self) -> bool:
        """Whether the script steps optimizers, and has stepped none in this step."""
        return bool(self._ours) and not self._has_stepped

    def end_step(self, news: Batch) -> Any:
        """Returns the report on it."""
        self._generators.use_own()
        if self.tensors.uncleared and not self.optimizers:
            self._check_cleared(self.tensors.parameters.values())
        self.tensors.take_gradients_back()
        self.tensors.synchronize()
        self._last_step = news.step if news.record else -1
        began = time.monotonic()
        digest = self._state.digest() if news.wants_digest and not self.tensors.is_final else 0
        return lib.Result(digest=digest, digest_s=time.monotonic() - began)

    def end_loop(self) -> None:
        """The code between two epochs is part of the update."""
        self._generators.use_shared()

    # What cannot be the same on every worker.

    def _name_of(self, p: Tensor) -> str | None:
        return next((name for name, ours in self.tensors.parameters.items() if ours is p), None)

    def _find_outsiders(self, optimizer: Optimizer) -> list[Tensor]:
        ours = {id(p) for p in self.tensors.model.parameters()}
        return [p for p in parameters_of(optimizer) if id(p) not in ours]

    @staticmethod
    def _refuse_outsiders(optimizer: Optimizer, outsiders: list[Tensor]) -> None:
        if outsiders:
            raise ValueError(
                f"{type(optimizer).__name__} has a parameter of shape {list(outsiders[0].shape)} that is "
                "not the model's, and would get only this worker's gradient; pass one nn.ModuleDict of all"
            )

    def _check_cleared(self, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            if id(p) in self.tensors.uncleared and p.grad is not None:
                raise DsparamError(
                    f"{self._name_of(p)}.grad was not cleared after the last step. PyTorch would add to "
                    "it, and dsparam cannot: call zero_grad(), and for a larger batch raise batch_size"
                )

    def _check_registered(self, optimizer: Optimizer) -> None:
        known, kind = list(_with_parts(self._state.holders.values())), type(optimizer).__name__
        if all(one is not optimizer for one in known):
            raise DsparamError(
                f"{kind} steps the model, but a worker that joins, or a job that resumes, would not get its "
                "state; give it to dsparam.initialize(), which takes a list of optimizers"
            )
        is_scheduled = getattr(optimizer.step, "_wrapped_by_lr_sched", False)
        if is_scheduled and all(getattr(one, "optimizer", None) is not optimizer for one in known):
            raise DsparamError(
                f"{kind} has a scheduler that a worker which joins, or a job that resumes, would start "
                "from its beginning; give it to dsparam.initialize() as lr_scheduler"
            )

    def _on_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        """One that has nothing to do with the model or its loss is the script's own business. So is one that
        steps a micro-batch's own tensors, such as a perturbation of its inputs."""
        count, reached = self._seen.get(optimizer, (0, []))
        self._refuse_outsiders(
            optimizer, [p for p in reached if isinstance(p, nn.Parameter) or not self._in_inner_loop]
        )
        if count != len(optimizer.param_groups):
            outsiders = self._find_outsiders(optimizer)
            reached = note_gradients(outsiders, self.tensors.gradients.in_backward)
            self._seen[optimizer] = len(optimizer.param_groups), reached
            if len(outsiders) < len(parameters_of(optimizer)):
                self._check_registered(optimizer)
                self._ours.add(optimizer)
        if optimizer in self._ours:
            if self._in_inner_loop:
                raise DsparamError(
                    f"{type(optimizer).__name__}.step() comes after the inner loop has run to its end, since "
                    "only then is there the whole step's gradient"
                )
            self._has_stepped = True
            self._check_cleared(parameters_of(optimizer) if self.tensors.uncleared else ())
