"""Binds a model that its script updates, in a job with local steps.

The parameters stay the script's own, as with the update on the workers. Once in a round they are copied to
the library's buffers on the host, and the job's are copied back.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ._buffers import Buffers
from ._library import DsparamError
from ._own_tensors import OwnTensors
from ._training_state import checksums
from ._worker import Worker, log


class LocalTensors(OwnTensors):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._numbers = {name: number for number, name in enumerate(self.trained)}
        self._buffers = Buffers(model)
        self._values: dict[str, Tensor] = {}
        self._frozen_sums: dict[str, int] = {}

    def declare(self, worker: Worker, offer: dict[str, Any], defaults: dict[str, Any]) -> None:
        self._declare(
            worker, [(name, p, 0) for name, p in self.trained.items()], offer, defaults, own_optimizer=True
        )
        for name, number in self._numbers.items():
            values = self._view("parameters", number, self.trained[name], torch.device("cpu"))
            assert values is not None
            self._values[name] = values
        self._bind()

    def _unfreeze(self, name: str) -> None:
        raise DsparamError(
            f"{name} has been unfrozen, but with dsparam.local_steps a job trains only what was trainable "
            "when it began. Leave it trainable with a learning rate of 0 until it is due"
        )

    def _sum_frozen(self) -> dict[str, int]:
        frozen = {name: p for name, p in self.parameters.items() if name not in self._numbers}
        return dict(zip(frozen, checksums(frozen.values()), strict=True))

    # Between the model and the job.

    def write_initial_values(self) -> None:
        for name, values in self._values.items():
            values.copy_(self.parameters[name].detach())
        self._frozen_sums = self._sum_frozen()
        self.send_buffers()

    def store_parameters(self) -> None:
        """A 16-bit parameter gives only its change, so that the job's keeps the bits that it lacks."""
        self.find_parameters()
        for name, values in self._values.items():
            now = self.parameters[name].detach().cpu()
            if now.element_size() < values.element_size():
                values.add_(now.float() - values.to(now.dtype))
            else:
                values.copy_(now)
        if self._frozen_sums and (changed := self._sum_frozen().items() - self._frozen_sums.items()):
            self._frozen_sums = {}
            log.warning(
                "dsparam: warning: %s is frozen and has changed. With dsparam.local_steps that reaches no "
                "other worker, and is lost on resuming",
                min(changed)[0],
            )

    def load_parameters(self) -> None:
        for name, values in self._values.items() if not self.is_final else ():
            self.parameters[name].data.copy_(values)

    def send_buffers(self) -> None:
        self._buffers.send(self._worker)

    def load_buffers(self) -> None:
        if not self.is_final:
            self._buffers.load(self._worker)
