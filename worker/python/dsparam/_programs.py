"""The wheel's commands, each of which becomes the program of its name."""

import contextlib
import os
import signal
import sys
from pathlib import Path

from ._library import NATIVE, DsparamError, load, locate, open_library, ucx_version, version


def _find_idle_rdma() -> list[str]:
    """The RDMA devices that are up, if the bundled UCX would ignore them and nobody has chosen that."""
    if os.environ.get("DSPARAM_UCX") or not (NATIVE / "lib/libdsparam-ucp.so.0").exists():
        return []
    devices = set()
    for state in Path("/sys/class/infiniband").glob("*/ports/*/state"):
        with contextlib.suppress(OSError):
            if ": ACTIVE" in state.read_text():
                devices.add(state.parents[2].name)
    return sorted(devices)


def _print_versions(name: str) -> None:
    print(name, version())
    try:
        print(ucx_version())
    except DsparamError as error:  # A guest's machine needs no UCX.
        print(f"no UCX: {error}")


def main() -> None:
    name = Path(sys.argv[0]).name
    try:
        # The system's loader would not name the package of a library that a program lacks.
        load()
        if name in ("dsparamd", "dsrun"):
            open_library("libmicrohttpd", locate("libmicrohttpd.so.12"))
    except DsparamError as error:
        sys.exit(f"{name}: error: {error}")
    if sys.argv[1:] == ["--version"]:
        _print_versions(name)
        return
    if name != "dsctl" and (devices := _find_idle_rdma()):
        print(
            f"{name}: warning: this machine has RDMA ({', '.join(devices)}), but the bundled UCX uses only "
            "TCP between machines; set DSPARAM_UCX=system on each for RDMA, or DSPARAM_UCX=bundled for TCP",
            file=sys.stderr,
        )
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("DSPARAM_PYTHON", sys.executable)
    os.execv(NATIVE / "bin" / name, [name, *sys.argv[1:]])
