"""Warns, once each, of things in a script that may not mean in a job what they mean in one process.

None can be refused, since each also has a harmless form that looks the same from here.
"""

import gc
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from ._binding import find_flattened
from ._training_state import checksums
from ._worker import log

_IDLE_STEPS = 5  # Running statistics that miss fewer steps than this are still close.

Versions = list[tuple[str, Tensor, int]]


def _note_versions(tensors: Iterable[tuple[str, Tensor]]) -> Versions:
    return [(name, t, t._version) for name, t in tensors if not t.is_inference()]


def _find_written(versions: Versions) -> str | None:
    return next((name for name, t, version in versions if t._version != version), None)


class Pitfalls:
    def __init__(self, model: nn.Module, trained: Mapping[str, nn.Parameter]) -> None:
        self._model, self._trained = model, trained
        self.flattened = find_flattened(model)  # Moving them counts as a write.
        self._said: set[str] = set()
        self._largest = max(trained, key=lambda name: trained[name].numel())
        self._first_checksum: list[int] = []
        self._buffers: Versions = []
        self._parameters: Versions = []
        self._idle_steps = 0

    def warn_once(self, text: str, *args: object) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning(f"dsparam: warning: {text}", *args)

    def before_joining(self) -> None:
        self._first_checksum = checksums([self._trained[self._largest]])
        self._buffers = _note_versions(self._model.named_buffers())

    def after_loading_step_0(self) -> None:
        """Under DDP a copy of the wrapped model has the first worker's values. Here it has this one's."""
        p = self._trained[self._largest]
        if checksums([p]) == self._first_checksum:
            return
        alike = [t for t in gc.get_objects() if type(t) in (Tensor, nn.Parameter) and t.dtype == p.dtype]
        if self._first_checksum[0] in checksums(t for t in alike if not t.is_nested and t.shape == p.shape):
            self.warn_once(
                "this worker began with other values than the first, and the script still has a copy of its "
                "own %s. To have the same copy on every worker, seed the model alike, or give the copy to "
                "engine.register_state()",
                self._largest,
            )

    def before_backward(self) -> None:
        if name := next((name for name, p in self._trained.items() if p._backward_hooks), None):
            self.warn_once(
                "a hook on %s sees the gradient of one micro-batch's summed loss, and not the step's mean. "
                'That is right for a mask; to clip or to log, pass update="workers" and use p.grad',
                name,
            )

    def note_parameters(self, parameters: Mapping[str, Tensor]) -> None:
        """`after_inner_loop` and `after_the_job` look for writes since this call."""
        self._parameters = _note_versions(
            one for one in parameters.items() if id(one[1]) not in self.flattened
        )

    def after_inner_loop(self) -> None:
        if name := _find_written(self._parameters):
            self.warn_once(
                "%s has been written to in the inner loop, by the script or by a layer such as an Embedding "
                "with max_norm. Unless that was undone, the workers now differ: write after the inner loop",
                name,
            )
        self._parameters = []

    def after_the_job(self) -> None:
        if name := _find_written(self._parameters):
            self.warn_once(
                "%s has been written to since the last step, which is what the job has saved and exported. "
                "To keep the model as it is now, save it in the script",
                name,
            )

    def count_idle_step(self, is_idle: bool) -> None:
        """`is_idle` says that this is the main worker, and that it has had no share in the step."""
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
        if self._idle_steps != _IDLE_STEPS:
            return
        statistics = (name for name, _, _ in self._buffers if name.endswith("running_mean"))
        if name := next(statistics, None) or _find_written(self._buffers):
            self.warn_once(
                "the main worker has had no share in %d steps, so buffers such as %s are out of date in the "
                "model that it evaluates and saves. If it is too slow for a share, drain it with dsctl",
                _IDLE_STEPS,
                name,
            )
