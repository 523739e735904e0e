"""Makes it cheap for a script's loop to go through the steps that the job has taken without this worker."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._batches import tensors_in
from .._patching import patched

_MOST_OUTPUTS = 8


def _remember(forward: Callable[..., Any]) -> Callable[..., Any]:
    outputs: dict[Any, Any] = {}

    def call(*args: Any, **options: Any) -> Any:
        inputs = list(tensors_in([args, options]))
        flags = [one for one in (*args, *options.values()) if isinstance(one, bool | str | None)]
        key = (*options, *flags, *(t.shape for t in inputs))
        if any(t.requires_grad for t in inputs) or (key not in outputs and len(outputs) == _MOST_OUTPUTS):
            return forward(*args, **options)
        if key not in outputs:
            with torch.no_grad():
                outputs[key] = forward(*args, **options)
        return tree_map_only(Tensor, Tensor.clone, outputs[key])

    return call


def skip_forward_passes(models: list[nn.Module], stack: contextlib.ExitStack) -> None:
    """Until the stack is closed, a model gives its first output again for inputs of the same shapes."""
    for model in models:
        stack.enter_context(patched(model, forward=_remember(model.forward)))
