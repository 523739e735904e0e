"""Hugging Face's trainers, as workers of a job. docs/scripts.md is the manual."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Trainer"]


def __getattr__(name: str) -> Any:
    """The launcher imports parts of this package while transformers is still being imported."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _trainer

    return getattr(_trainer, name)
