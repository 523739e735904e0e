"""The README's way to install, and its first script, in a new environment that borrows PyTorch."""

import os
import re
import subprocess
import sysconfig
import venv

from rig import ROOT


def test_the_readme_installs_the_wheel_and_runs_a_script(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    [packages] = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("deploy", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    install, run = re.findall(r"^```sh\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[:2]
    env = os.environ | {"PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", f"{install}type dsrun\n{run}"], cwd=tmp_path, env=env, check=True)
    assert (packages / "dsparam/native").is_dir() and (tmp_path / "output/model.safetensors").exists()
