"""What binutils say of an ELF file."""

import re
import subprocess
from pathlib import Path

# The parts of glibc. The manylinux list has more, such as libstdc++, but a bare system may lack those.
GLIBC = {"ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}


def binutil(name: str, *args: str | Path) -> str:
    return subprocess.check_output([f"x86_64-conda-linux-gnu-{name}", *args], text=True)


def files_under(directory: Path) -> list[Path]:
    files = (path for path in sorted(directory.rglob("*")) if path.is_file())
    return [path for path in files if path.read_bytes().startswith(b"\x7fELF")]


def needs(file: Path) -> list[str]:
    """The libraries that it names, other than glibc's."""
    names = re.findall(r"\(NEEDED\).*\[(.*)\]", binutil("readelf", "--dynamic", file))
    return [name for name in names if name not in GLIBC]


def search_path(file: Path) -> list[str]:
    paths = re.findall(r"\((?:RPATH|RUNPATH)\).*\[(.*)\]", binutil("readelf", "--dynamic", file))
    return [entry for path in paths for entry in path.split(":")]


def glibc_versions(file: Path) -> set[str]:
    """Those that it needs: numbers such as 2.17, or names such as ABI_DT_RELR."""
    return set(re.findall(r"Name: GLIBC_(\S+)", binutil("readelf", "--version-info", "--wide", file)))


def exports(file: Path) -> set[str]:
    """The functions and variables that it defines. Type A is the name of a version."""
    rows = (line.split() for line in binutil("nm", "--dynamic", "--defined-only", file).splitlines())
    return {name.partition("@")[0] for _, kind, name in rows if kind != "A"}
