"""Copies libraries into a wheel, where they must neither need the system's nor be confused with them.

libdsparam is loaded into other people's processes, which may have their own OpenSSL or UCX. A private file
name is not enough there, since the loader binds each symbol to the first global definition of its name. So
what libdsparam brings gets private symbols too. RTLD_DEEPBIND would protect them as well, but it would also
part them from a preloaded allocator.

What only the programs load keeps its names. The LGPL libraries are among those, so a user can replace one
by copying another build over it.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import elf

# These are opened by hand, so no file names them. proto/ucx_library.c knows UCX's private names.
UCX, OPENBLAS = "libucp.so.0", "libopenblas.so.0"
FILE_PREFIX, SYMBOL_PREFIX = "libdsparam-", "dsparam_"

# Where pip puts nvidia-cublas-cu12, as seen from the CUDA module.
PIP_CUBLAS = "$ORIGIN/../../../../nvidia/cublas/lib"


def with_needs(names: list[str], source: Path) -> set[str]:
    """Those libraries, and all that they need in turn."""
    return set(names).union(*(with_needs(elf.needs(source / name), source) for name in names))


def patchelf(file: Path, *options: str) -> None:
    subprocess.run(["patchelf", *options, file], check=True)


def rename_symbols(file: Path, symbols: set[str]) -> None:
    with tempfile.NamedTemporaryFile("w") as table:
        table.writelines(f"{symbol} {SYMBOL_PREFIX}{symbol}\n" for symbol in sorted(symbols))
        table.flush()
        patchelf(file, "--rename-dynamic-symbols", table.name)


def forget_prefix(file: Path, tools: Path) -> None:
    """OpenSSL and UCX seek settings and plugins under the prefix that they were installed in. On a user's
    machine, that path might be anybody's. Its replacement is as long, so that no string moves."""
    prefix = os.fsencode(tools)
    file.write_bytes(file.read_bytes().replace(prefix, b"/nonexistent".ljust(len(prefix), b"/")))


def bundle(tools: Path, native: Path) -> dict[str, str]:
    """Returns the libraries' names in the wheel, by their usual ones."""
    source, lib = tools / "lib", native / "lib"
    linked = {name for file in elf.files_under(native) for name in elf.needs(file)} - {"libdsparam.so.0"}
    private = with_needs([*elf.needs(lib / "libdsparam.so.0"), UCX], source)
    names = {name: name for name in with_needs([*linked, OPENBLAS], source)}
    names |= {name: FILE_PREFIX + name.removeprefix("lib") for name in private}
    symbols = {symbol for name in private for symbol in elf.exports(source / name)}
    for usual, name in names.items():
        shutil.copy(source / usual, lib / name)

    for file in elf.files_under(native):
        elf.binutil("strip", file)  # It goes first, since it may break a file that patchelf has rearranged.
        if file.name.startswith(FILE_PREFIX) and file.parent == lib:
            patchelf(file, "--set-soname", file.name)
        for name in private.intersection(elf.needs(file)):
            patchelf(file, "--replace-needed", name, names[name])
        if file.name.startswith(FILE_PREFIX) or any(n.startswith(FILE_PREFIX) for n in elf.needs(file)):
            rename_symbols(file, symbols)
        path = [f"$ORIGIN/{os.path.relpath(lib, file.parent)}"]
        if file.name == "libdsparam-cuda.so":
            path.append(PIP_CUBLAS)
        patchelf(file, "--force-rpath", "--set-rpath", ":".join(path))  # An RPATH beats LD_LIBRARY_PATH.
        forget_prefix(file, tools)
    return names
