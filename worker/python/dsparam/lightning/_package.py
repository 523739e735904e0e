"""Lightning ships under two names, whose classes do not mix. This takes the one that the script has."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from . import package

_SEEMS_STANDALONE = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or (not find_spec("lightning") and find_spec("pytorch_lightning"))
)
_STANDALONE = package == "pytorch_lightning" if package else _SEEMS_STANDALONE

if TYPE_CHECKING or not _STANDALONE:
    import lightning.fabric as fabric
    import lightning.pytorch as pl
else:
    import lightning_fabric as fabric
    import pytorch_lightning as pl

# Importing either package imports every module of it that the strategy uses.
is_overridden = pl.utilities.model_helpers.is_overridden
MisconfigurationException = fabric.utilities.exceptions.MisconfigurationException

__all__ = ["MisconfigurationException", "fabric", "is_overridden", "pl"]
