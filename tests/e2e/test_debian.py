"""The Debian package, installed over a throwaway layer on this machine's root."""

import os
import re
import shutil
import subprocess

import pytest
from rig import ROOT, fortunes, lacking

pytestmark = pytest.mark.heavy

# Runs its input in the new root. Nothing outlives the namespaces.
THROWAWAY = """set -e
mount -t tmpfs none "$0"
cd "$0"
mkdir changes work root
mount -t overlay overlay -o lowerdir=/,upperdir=changes,workdir=work root
mount -t proc proc root/proc
mount --rbind /dev root/dev
mount --rbind /sys root/sys
mount -t tmpfs none root/tmp
cp "$@" root/tmp
exec chroot root env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin sh -ex
"""

# With a smaller model, since the package is built without optimisation to save time.
FIRST_JOB = """
dpkg --install --no-triggers /tmp/dsparam_*.deb >&2
systemd-analyze verify --man=no --recursive-errors=no dsparamd@main.service dsworker@0.service
ls /etc/dsparam/dsworker.env /usr/share/man/man1/dsrun.1.gz >&2
cd /tmp
setpriv --reuid=dsparam --regid=dsparam --clear-groups sh -ec '
    dsrun --job-dir job --config /usr/share/dsparam/fortunes.json --max-tokens 2048,512 \\
        --set dsparam.max_steps=25 --set dsparam.train_batch_tokens=256 \\
        --set dsparam.model.n_layer=1 --set dsparam.model.n_embd=32
    dsctl --job-dir job
    dsworker --sample job/model --length 20'
dpkg --purge --no-triggers dsparam >&2
test ! -e /usr/bin/dsrun -a ! -e /etc/dsparam
"""


def in_throwaway_root(home, script, *files):
    command = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", THROWAWAY, home, *files]
    return subprocess.run(command, input=script, capture_output=True, text=True, errors="replace")


def test_the_package_installs_and_its_own_user_trains_the_example(tmp_path):
    layer = tmp_path / "layer"
    layer.mkdir()
    if not (shutil.which("dh") and shutil.which("systemd-analyze") and fortunes()):
        lacking("debhelper and systemd")
    if in_throwaway_root(layer, "true", __file__).returncode:
        lacking("root, to mount an overlay")

    quickly = {"DEB_BUILD_OPTIONS": "nocuda noopt noautodbgsym"}
    package = subprocess.check_output(
        [ROOT / "deploy/package", tmp_path], env=os.environ | quickly, text=True
    )
    done = in_throwaway_root(layer, FIRST_JOB, package.strip())
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)", done.stderr)]
    assert losses[-1] < losses[0] - 0.3 and "finished" in done.stdout and "\nThe " in done.stdout
