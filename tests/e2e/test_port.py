"""The diff in docs/guides/own-loop.md, applied to the DDP script that it is of."""

import re
import sys

import pytest
import torch
from rig import ROOT, fortunes
from safetensors.torch import load_file

pytestmark = pytest.mark.heavy
ORIGINAL = ROOT / "examples/python/gpt_ddp.py"


def hunks():
    section = (ROOT / "docs/guides/own-loop.md").read_text().split("## From DDP")[1]
    return [hunk.splitlines() for hunk in re.search(r"```diff\n(.*?)```", section, re.S)[1].split("@@\n")]


@pytest.fixture
def job(make_job):
    job = make_job({})
    (job.home / "text").write_bytes(b"\n".join(fortunes()[:500]))
    script = ORIGINAL.read_text()
    for lines in hunks():
        old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != sign) for sign in "+-")
        assert script.count(old) == 1
        script = script.replace(old, new)
    (job.home / "ported.py").write_text(script)
    return job


def run_port(job, *options):
    script = [sys.executable, "ported.py", "text", "ported.pt"]
    options = ["--job-dir", job.dir, "--workers=2", "--device=cpu", *options]
    return job.start("dsrun", *options, "--", *script, cwd=job.home).exits(0)


def test_the_port_changes_at_most_ten_lines():
    runs = [
        run for lines in hunks() for run in re.findall(r"[-+]+", "".join(line[:1] or " " for line in lines))
    ]
    assert 0 < sum(max(run.count("-"), run.count("+")) for run in runs) <= 10


def test_it_trains_with_no_config_file(job):
    run = run_port(job)
    assert "warning" not in run.log
    assert [step["samples"] for step in job.steps] == [32] * 40
    assert job.steps[-1]["loss"] < 0.6 * job.steps[0]["loss"]
    assert re.findall(r"step (\d+): evaluation", run.out) == ["0", "10", "20", "30"]
    saved, exported = torch.load(job.home / "ported.pt"), load_file(job.dir / "model/model.safetensors")
    assert saved.keys() == exported.keys() and all(torch.equal(saved[name], exported[name]) for name in saved)


def test_with_equal_shares_it_ends_where_ddp_does(job):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ddp = job.start(*torchrun, ORIGINAL, "text", "ddp.pt", cwd=job.home, env={"GLOO_SOCKET_IFNAME": "lo"})
    run_port(job, "--set=dsparam.boundary=micro_steps", "--set=gradient_accumulation_steps=2")
    ddp.exits(0)
    got, want = (torch.load(job.home / name) for name in ("ported.pt", "ddp.pt"))
    for name in ("head.weight", "block.linear1.weight", "tokens.weight"):
        torch.testing.assert_close(
            got[name], want[name], rtol=0, atol=1e-5
        )  # Training moves each by about 0.1.
