"""tests/gpu-check, on the emulated GPU."""

import os
import shutil
import sys
import tarfile

import pytest
import torch_gpus
from rig import BUILD, ROOT
from test_cuda import emulated


def unpack_bundle(job, tmp_path):
    job.start(ROOT / "tests/gpu-check", "--bundle", tmp_path / "bundle.tar.gz", BUILD).exits(0)
    assert (tmp_path / "bundle.tar.gz").stat().st_size < 40e6
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        bundle.extraction_filter = lambda member, _: member
        bundle.extractall(tmp_path / "elsewhere")
    return tmp_path / "elsewhere/gpu-check/gpu-check"


@pytest.mark.heavy
def test_gpu_check_runs_from_its_bundle_and_fails_for_a_reason(make_job, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch')")
    env, job = emulated(PYTHONPATH=str(tmp_path), DSPARAM_PYTHON=sys.executable), make_job({})
    script = unpack_bundle(job, tmp_path)

    without = job.start(script, env={"CUDA_VISIBLE_DEVICES": ""}).exits(1)
    assert "error: --device cuda: no " in without.log and "passed" not in without.out

    # The real one needs a real GPU. This one notes its tool, and which libraries the program would get.
    sanitizer = tmp_path / "tools/compute-sanitizer"
    sanitizer.parent.mkdir()
    sanitizer.write_text(
        f'#!/bin/bash\necho "$2" >>{tmp_path}/tools/used\nldd "${{@: -4:1}}" >{tmp_path}/tools/ldd\n'
    )
    sanitizer.chmod(0o755)
    out = job.start(script, env=env | {"PATH": f"{sanitizer.parent}:{os.environ['PATH']}"}).exits(0).out
    assert out.count("from the CPU") == 10 and out.count("no verdict") == 3 and out.endswith("passed\n")
    assert "the kills: not run: " in out and "(ImportError: no torch)" in out and "NOT shown across" in out
    assert (tmp_path / "tools/used").read_text().split() == ["memcheck", "racecheck", "synccheck"]
    fallen_back = job.start(script, env=env | {"DSPARAM_EMULATED_QUIRK": "no-ipc"}).exits(1)
    assert "did not go from GPU to GPU: in place, because" in fallen_back.log
    foreign = [
        line.split()[0]
        for line in (tmp_path / "tools/ldd").read_text().splitlines()
        if "=> /" in line and "elsewhere" not in line
    ]
    assert set(foreign) <= {"libc.so.6", "libm.so.6"}
    shutil.rmtree(tmp_path / "elsewhere")


@pytest.mark.sample
@pytest.mark.timeout(1800)
@pytest.mark.pytorch_on_gpu
def test_every_stage_runs_from_the_bundle_on_two_emulated_gpus(make_job, tmp_path):
    if torch_gpus.has_real_gpu():
        pytest.skip("run tests/gpu-check itself")
    env = torch_gpus.environment(2, DSPARAM_PYTHON=sys.executable, GPU_CHECK_KILLS="20")
    job = make_job({}, env=env | {"PYTHONPATH": str(torch_gpus.PACKAGE), "DSPARAM_LIBRARY": ""})
    check = job.start(unpack_bundle(job, tmp_path))
    assert check.wait() == 0, check.log
    print(check.out)
    assert (
        check.out.count("from one process") == 3 and "DDP: not run, since NCCL is not emulated" in check.out
    )
    assert "every parameter was exact" in check.out and "GPUs, since these are emulated.\n" in check.out
    shutil.rmtree(tmp_path / "elsewhere")
