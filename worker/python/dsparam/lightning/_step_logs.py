"""Makes what training_step logs for each micro-batch into one figure for the whole step, on every worker."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _means
from .._patching import patched
from .._steps import Step
from .._world import Phase, World
from . import _private

# These travel in a metric's name, as a letter each: yes, no, or a dash if it is not given.
_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "sync_dist")


class StepLogs:
    def __init__(self, world: World, module: Any) -> None:
        self._world, self._module, self._stock = world, module, module.log
        self._signature = inspect.signature(self._stock)
        self.epoch_sums: dict[str, float] = {}

    def taking(self, step: Step, samples: int) -> contextlib.AbstractContextManager[None]:
        """Around a training_step. A spare has no samples, and adds nothing to the step's figures."""

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def log(*args: Any, **options: Any) -> None:
            given, engine = self._signature.bind(*args, **options).arguments, self._world.engine
            name, value = given["name"], given["value"]
            is_mean = isinstance(value, Tensor | int | float) and given.get("reduce_fx", "mean") in (
                "mean",
                torch.mean,
            )
            assert engine
            is_in_share = self._world.phase is Phase.IN_MICRO_BATCH
            if is_mean and samples and is_in_share:
                tag = "".join("-" if (one := given.get(key)) is None else "ny"[bool(one)] for key in _OPTIONS)
                engine.add_metrics(_means.encode(name, value, given.get("batch_size") or samples, tag))
                return
            if is_mean and not samples and (step.is_past or name in step.metrics):
                return
            if self._world.is_uneven and self._world.phase is not Phase.ENDED:
                self._world.warn_once(
                    f"{name!r} is logged from the main worker's batches alone. For the whole step's figure, "
                    "log a number that is a mean over the batch, before any optimizer's step()"
                )
            self._stock(*args, **options)

        return patched(self._module, log=log)

    def log(self, metrics: Mapping[str, float]) -> None:
        with _private.as_training_step(self._module):
            for name, mean, weight, tag in _means.decode(metrics):
                if len(tag) == len(_OPTIONS) and set(tag) <= set("yn-"):
                    options = {
                        key: letter == "y" for key, letter in zip(_OPTIONS, tag, strict=True) if letter != "-"
                    }
                    self._stock(name, mean, batch_size=round(weight), **options)
        for name, value in metrics.items():
            self.epoch_sums[name] = self.epoch_sums.get(name, 0) + value
