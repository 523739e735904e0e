"""Usage: python deploy/bundle/audit.py WHEEL

Fails, naming each fault, unless the wheel needs nothing of a system but the glibc that its name gives.
"""

import re
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import elf


def is_within(version: str, limit: tuple[int, ...]) -> bool:
    return version[0].isdigit() and tuple(map(int, version.split("."))) <= limit


def find_faults(file: Path, glibc: tuple[int, ...]) -> Iterator[str]:
    for version in sorted(elf.glibc_versions(file)):
        if not is_within(version, glibc):
            yield f"needs GLIBC_{version}"
    directories = []
    for entry in elf.search_path(file):
        if entry.startswith("$ORIGIN"):
            directories.append(Path(entry.replace("$ORIGIN", str(file.parent))))
        else:
            yield f"seeks libraries in {entry}"
    for name in elf.needs(file):
        if not any((directory / name).is_file() for directory in directories):
            yield f"needs {name}, which it does not find in the wheel"


def main(wheel: str) -> None:
    if not (tag := re.search(r"-manylinux_(\d+)_(\d+)_x86_64\.whl$", wheel)):
        sys.exit(f"{wheel} is not named as a manylinux wheel for x86-64")
    glibc = tuple(map(int, tag.groups()))
    with tempfile.TemporaryDirectory() as top, zipfile.ZipFile(wheel) as archive:
        archive.extractall(top)
        if not (files := elf.files_under(Path(top))):
            sys.exit(f"{wheel} has no programs or libraries")
        faults = [f"{file.relative_to(top)} {fault}" for file in files for fault in find_faults(file, glibc)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
