"""The wheel's commands, each of which becomes the program of its name."""

import os
import signal
import sys
from pathlib import Path

from ._library import NATIVE, DsparamError, load, open_library


def main() -> None:
    name = Path(sys.argv[0]).name
    try:
        # The system's loader would not name the package of a library that a program lacks.
        load()
        if name in ("dsparamd", "dsrun"):
            open_library("libmicrohttpd", "libmicrohttpd.so.12")
    except DsparamError as error:
        sys.exit(f"{name}: error: {error}")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("DSPARAM_PYTHON", sys.executable)
    os.execv(NATIVE / "bin" / name, [name, *sys.argv[1:]])
