"""What the first release's users have still works: a job directory, and a program in C. Its Python examples
run in test_hf.py, test_lightning.py and test_package.py."""

import json
import shutil
import subprocess

import pytest
import releases
from releases import RELEASE
from rig import PREFIX


@pytest.fixture
def stopped_job(make_job):
    job = make_job((RELEASE / "config.json").read_text())
    shutil.copytree(RELEASE / "job", job.dir)
    return job


def test_dsctl_reads_the_last_status_of_its_job(stopped_job):
    stored = json.loads((RELEASE / "job/status.json").read_text())
    status = json.loads(stopped_job.dsctl("status", "--json").exits(0).out)
    del stored["losses"]  # Only a request for the loss curve has it.
    assert status == status | stored
    assert "step 7" in stopped_job.dsctl("status").exits(0).out


def test_its_stopped_job_resumes_and_ends_bit_for_bit_as_its_undisturbed_job_did(stopped_job):
    """The rest of the job depends on Adam's moments, the average, the user state, the rate that an operator
    had set, and a quota that only changes.jsonl has."""
    records = []
    user_state = releases.train(stopped_job, records.append)
    assert "resuming after step 7" in stopped_job.processes[0].log
    assert records == list(range(7, 15))  # The main worker had not acknowledged step 7.
    assert releases.outcome(stopped_job, user_state) == json.loads((RELEASE / "undisturbed.json").read_text())


@pytest.mark.heavy
def test_its_c_example_compiled_with_its_headers_trains_on_this_library(make_job):
    job = make_job((RELEASE / "examples/line_fit.json").read_text())
    program, library = job.home / "line_fit", PREFIX / "lib/libdsparam.so.0"
    source = RELEASE / "examples/line_fit.c"
    subprocess.run(["cc", "-std=c99", "-I", RELEASE / "include", source, library, "-o", program], check=True)
    run = job.dsrun("--workers=2", "--", program, env={"LD_LIBRARY_PATH": str(library.parent)}).exits(0)
    assert run.out.splitlines() == ["y = 3.000 x -2.000"] * 2


@pytest.mark.heavy
def test_every_symbol_that_its_library_exported_is_still_exported():
    released = set((RELEASE / "symbols.txt").read_text().split())
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", PREFIX / "lib/libdsparam.so.0"], text=True
    )
    assert "dsp_worker_next" in released
    assert released - {line.split()[-1].split("@")[0] for line in listing.splitlines()} == set()
