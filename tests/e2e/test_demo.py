"""`dsrun --demo`, which deploy/quickstart runs. test_guides.py runs it whole; these are its other ways."""

import re
import signal
from pathlib import Path

import pytest
from rig import fortunes, is_running, wait_until
from safetensors.numpy import load_file, save_file

SHORT = "--set=dsparam.max_steps=60"


def demo(job, *args, **options):
    return job.start("dsrun", "--demo", *args, env={"TMPDIR": str(job.home)}, cwd="/proc", **options)


def test_the_demo_trains_on_a_file_of_any_name(make_job):
    job = make_job({}, name="a b")
    text = job.home / 'my "own" text, #1.txt'
    text.write_bytes(b"\n".join(fortunes()[:500]))
    out = demo(job, text, SHORT).exits(0).out
    first, second = re.findall(r"\b[0-9a-f]{64}\b", out)
    assert first == second and len(out.split("writes:\n\nThe ")[1]) > 300

    # A sample that is longer than the model must not come from its last position, which is never trained.
    [folder] = job.home.glob("dsparam-demo-*/alone/model")
    weights = load_file(folder / "model.safetensors")
    weights["transformer.wpe.weight"][-1] = float("nan")
    save_file(weights, folder / "model.safetensors")
    job.start("dsworker", "--sample", folder, "--device=cpu").exits(0)


@pytest.mark.parametrize(
    "args, message", [(["none.txt"], "cannot read none.txt"), (["--set=max_steps=2"], "dsparam.max_steps")]
)
def test_a_demo_that_cannot_run_says_why(make_job, args, message):
    demo(make_job({}), *args).fails(2, message)


def test_an_interrupted_demo_leaves_no_process(make_job):
    run = demo(make_job({}))
    children = Path(f"/proc/{run.pid}/task/{run.pid}/children")
    wait_until(lambda: "joins" in run.out and len(children.read_text().split()) >= 4, "the workers")
    pids = children.read_text().split()
    run.send_signal(signal.SIGTERM)
    run.exits(-signal.SIGTERM)
    wait_until(lambda: not any(is_running(pid) for pid in pids), "their end")
