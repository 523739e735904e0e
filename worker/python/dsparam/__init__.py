"""Makes a PyTorch model a worker of a dsparam job. Start with `initialize`."""

from typing import TYPE_CHECKING, Any

from ._library import DsparamError, JobEnded, ucx_version, version

if TYPE_CHECKING:
    from .batching import MaxTokensSampler, batch_by_size
    from .engine import Connection, Engine, initialize

    __version__: str

__all__ = [
    "Connection",
    "DsparamError",
    "Engine",
    "JobEnded",
    "MaxTokensSampler",
    "batch_by_size",
    "initialize",
    "ucx_version",
    "version",
]


def _find_version() -> str:
    """meson.build has it. A checkout reads it there, and an installed package has it from the build."""
    import re
    from importlib import metadata
    from pathlib import Path

    project = Path(__file__).resolve().parent.parent.parent.parent / "meson.build"
    if project.is_file() and (found := re.search(r"'dsparam', 'c',\s+version: '(.+)'", project.read_text())):
        return found[1]
    try:
        return metadata.version(__name__)
    except metadata.PackageNotFoundError:  # It is a bare copy, which goes with the library that it is given.
        return version()


def __getattr__(name: str) -> Any:
    """PyTorch takes seconds to import, and the samplers do without it. The programs do without numpy too."""
    from importlib import import_module

    if name in ("Connection", "Engine", "initialize"):
        return getattr(import_module(".engine", __name__), name)
    if name in ("MaxTokensSampler", "batch_by_size"):
        return getattr(import_module(".batching", __name__), name)
    if name in ("batching", "hf", "lightning"):
        return import_module(f".{name}", __name__)
    if name == "__version__":
        return _find_version()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
