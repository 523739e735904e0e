"""A Lightning Trainer as a worker of a dsparam job. docs/scripts.md is the manual."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._strategy import DsparamStrategy

__all__ = ["DsparamStrategy"]

package: str | None = None  # The launcher names the one whose Trainer the script has made.


def __getattr__(name: str) -> Any:
    """The strategy is made for one of Lightning's two packages, so that is put off until it is needed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._strategy import DsparamStrategy

    return DsparamStrategy
