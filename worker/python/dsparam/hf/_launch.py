"""Under the launcher, every trainer is also a dsparam.hf.Trainer."""

import importlib
import sys
from typing import Any

from .._patching import mix_in
from .._world import World


def install(_world: World) -> None:
    def ours(_kind: type) -> Any:
        return importlib.import_module("dsparam.hf._trainer").Trainer

    mix_in(sys.modules["transformers.trainer"].Trainer, ours)
