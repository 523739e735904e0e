"""Gives a wheel the licences of others' code in it, and a list that says where each part came from."""

import json
import shutil
from pathlib import Path
from typing import Any

# A library under any other licence stops the build, until somebody has read it and added it here.
ACCEPTED = {
    "Apache-2.0",
    "BSD-3-Clause",
    "ISC",
    "LGPL-2.0-only",
    "LGPL-2.0-or-later",
    "LGPL-2.1-or-later",
    "LGPL-3.0-only",
    "LGPL-3.0-or-later",
    "LicenseRef-NVIDIA-End-User-License-Agreement",  # It lists the CUDA runtime as distributable.
    "MIT",
    "Zlib",
}

INTRODUCTION = """\
This wheel has the following work of others in dsparam/native/lib. Each folder here has a part's licence.
Where a part offers a choice of the GPL or the LGPL, it is distributed under the LGPL. The licences' names
are conda-forge's. The packages of libidn2 and libtasn1 come with only the GPL's text, which covers their
tools; the LGPL, which covers their libraries, is in the folders of nettle (version 3) and gnutls (2.1).

The LGPL libraries are shared objects with their usual names: to replace one, copy your own build over it.
The `recipe` in its folder gives the address and checksum of its source, its patches, and how it was built.
"""


def package_of(file: str, tools: Path) -> dict[str, Any]:
    for record in (tools / "conda-meta").glob("*.json"):
        package: dict[str, Any] = json.loads(record.read_text())
        if (
            f"lib/{file}" in package["files"]
            and Path(package["extracted_package_dir"], "info/licenses").is_dir()
        ):
            return package
    raise SystemExit(f"no package in micromamba's cache has a licence for {file}; remove {tools}, and retry")


def add(package: dict[str, Any], out: Path) -> str:
    """Returns its heading in the list."""
    name, offered = package["name"], package["license"]
    if not (chosen := sorted(ACCEPTED.intersection(offered.split(" OR ")))):
        raise SystemExit(f"{name} is under {offered}, which is not among the accepted licences")
    info = Path(package["extracted_package_dir"], "info")
    shutil.copytree(info / "licenses", out / name, dirs_exist_ok=True)
    if chosen[0].startswith("LGPL"):
        shutil.copytree(info / "recipe", out / name / "recipe", dirs_exist_ok=True)
    return f"{name} {package['version']} (conda-forge's build {package['build']}), {chosen[0]}"


def collect(tools: Path, libraries: dict[str, str], out: Path) -> None:
    """`libraries` has their names in the wheel, by their usual ones."""
    places = libraries | {"libcudart_static.a": "linked into dsparam/libdsparam-cuda.so"}
    parts = {"stb_image, MIT": ["linked into ../bin/dsworker"]}
    (out / "stb_image").mkdir(parents=True)
    shutil.copy(tools / "stb/LICENSE", out / "stb_image")
    for file, place in sorted(places.items()):
        parts.setdefault(add(package_of(file, tools), out), []).append(place)
    entries = (f"\n{part}\n    {', '.join(files)}\n" for part, files in sorted(parts.items()))
    (out / "README").write_text(INTRODUCTION + "".join(entries))
