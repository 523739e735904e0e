"""What is in the wheel, and that its audit would refuse what should not be."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from installed import TOOLS, WHEEL, output
from rig import ROOT

VERSION = re.search(r"version: '(.+)'", (ROOT / "meson.build").read_text())[1]
MODULE = "dsparam/libdsparam-cuda.so"


def binaries(wheel):
    return [*wheel.native.glob("bin/*"), *wheel.lib.rglob("*.so*")]


def test_it_is_for_any_python_and_small_enough_for_pypi(wheel):
    assert WHEEL.name == f"dsparam-{VERSION}-py3-none-manylinux_2_28_x86_64.whl"
    tags = re.findall("Tag: (.*)", (wheel.packages / f"dsparam-{VERSION}.dist-info/WHEEL").read_text())
    assert tags == ["py3-none-manylinux_2_28_x86_64"] and WHEEL.stat().st_size < 100e6
    assert output(wheel.python, "-c", "import dsparam; print(dsparam.__version__)").strip() == VERSION


def test_the_loader_takes_only_glibc_from_the_system_whatever_the_library_path(wheel):
    [system] = re.findall(r"(\S+)/libc\.so\.6", output("ldd", "/bin/sh"))
    opened = ("libdsparam.so.0", "libdsparam-ucp.so.0", "libopenblas.so.0", MODULE)
    for file in [*wheel.native.glob("bin/*"), *(wheel.lib / name for name in opened)]:
        listing = output("ldd", "-r", file, env={"LD_LIBRARY_PATH": system})
        assert "not found" not in listing and "undefined symbol" not in listing
        outside = [
            name for name, path in re.findall(r"(\S+) => (\S+)", listing) if str(wheel.native) not in path
        ]
        assert {name.split(".")[0] for name in outside} <= {"libc", "libdl", "libm", "libpthread", "librt"}


def test_no_file_looks_for_anything_where_it_was_built(wheel):
    assert os.fsencode(TOOLS) in (TOOLS / "lib/libcrypto.so").read_bytes()
    assert [file for file in binaries(wheel) if os.fsencode(TOOLS) in file.read_bytes()] == []


def test_every_library_has_its_licence_and_none_is_only_under_the_gpl(wheel):
    [folder] = wheel.packages.glob("dsparam-*/licenses/bundled")
    parts = re.findall(r"^(\w[\w-]+).*, (\S+)\n    (.*)", (folder / "README").read_text(), re.MULTILINE)
    listed = {file for _, _, files in parts for file in files.split(", ")}
    assert {file.name for file in wheel.lib.glob("*.so*")} - listed == {"libdsparam.so.0"}
    assert {"stb_image", "ucx", "openssl", "libmicrohttpd"} < {name for name, _, _ in parts}
    for name, licence, files in parts:
        assert not licence.startswith(("GPL", "AGPL"))
        assert max(file.stat().st_size for file in (folder / name).iterdir() if file.is_file()) > 500
        if licence.startswith("LGPL"):
            assert "libdsparam-" not in files and any((folder / name).glob("recipe/*.yaml"))


def test_the_cuda_module_has_every_kernel_for_every_card_and_fits_turings_shared_memory(wheel):
    def dump(option):
        return output(TOOLS / "bin/cuobjdump", option, wheel.lib / MODULE)

    kernels = {}
    for section in dump("--dump-resource-usage").split("Fatbin elf code:")[1:]:
        found = re.findall(r"Function (\S+):\s+.*SHARED:(\d+)", section)
        kernels.setdefault(int(re.search(r"arch = sm_(\d+)", section)[1]), {}).update(found)
    assert sorted(kernels) == [75, 80, 90, 100, 120] and len(kernels[75]) > 20
    assert all(each.keys() == kernels[75].keys() for each in kernels.values())
    assert 0 < max(map(int, kernels[75].values())) <= 48 << 10
    assert set(re.findall(r"sm_(\d+)\.ptx", dump("--list-ptx"))) == {"120"}


def test_the_cuda_module_seeks_cublas_12_where_pip_puts_it(wheel):
    module = wheel.lib / MODULE
    [path] = re.findall(r"\(RPATH\).*\[(.*)\]", output("readelf", "--dynamic", module))
    places = [os.path.normpath(entry.replace("$ORIGIN", str(module.parent))) for entry in path.split(":")]
    assert str(wheel.packages / "nvidia/cublas/lib") in places
    assert b"libcublas.so.12\0" in module.read_bytes()


def test_the_shared_files_keep_their_execute_bits(wheel):
    shared = {file.name: file for file in (wheel.native / "share/dsparam").iterdir()}
    assert {"fortunes.json", "submit", "train.sbatch", "workers.sbatch"} <= shared.keys()
    assert os.access(shared["submit"], os.X_OK) and not os.access(shared["fortunes.json"], os.X_OK)


@pytest.mark.parametrize(
    "options, fault",
    [
        ([], "program needs GLIBC_2.34"),  # Every program that is linked with that version or a later one.
        (["-shared", "-Wl,--no-as-needed", "-lz"], "program needs libz.so.1"),
        (["-shared", "-Wl,-rpath,/opt/lib"], "program seeks libraries in /opt/lib"),
    ],
)
def test_the_audit_names_what_a_wheel_may_not_need(tmp_path, options, fault):
    program, bad = tmp_path / "program", tmp_path / WHEEL.name
    subprocess.run(["cc", "-xc", "-", "-o", program, *options], input=b"int main(void) {}", check=True)
    with zipfile.ZipFile(bad, "w") as archive:
        archive.write(program, "program")
    audit = [sys.executable, "-B", ROOT / "deploy/bundle/audit.py", bad]
    done = subprocess.run(audit, env={"PATH": str(TOOLS / "bin")}, capture_output=True, text=True)
    assert done.returncode == 1 and fault in done.stderr
