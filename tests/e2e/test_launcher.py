"""`dsrun SCRIPT.py`, as its user sees it: the command line, the screen and the exit status."""

import json
import re
import shlex
import signal
import sys

import pytest
from launched import SCRIPTS, Run

PYTHON = {"DSPARAM_PYTHON": sys.executable}


def dsrun(job, *words, **options):
    return job.start("dsrun", "--device=cpu", *words, cwd=job.home, env=PYTHON, **options)


def script(job, text):
    (job.home / "train.py").write_text(text)
    return "train.py"


def test_a_script_gets_its_arguments_and_only_the_main_worker_has_the_screen(make_job):
    job = make_job({})
    (job.home / "helper.py").write_text("WORD = 'beside'")
    text = "import os, sys, helper\nprint(__name__, helper.WORD, sys.argv, os.environ['DSPARAM_MICRO_BATCH'])"
    run = dsrun(
        job, "--job-dir=job", "--micro-batch=3,5", script(job, text), "--workers", "a b", "--", "--help"
    ).exits(0)
    (log,) = job.dir.glob("worker-logs/*.log")
    line = "__main__ beside ['train.py', '--workers', 'a b', '--', '--help']"
    assert sorted([run.out, log.read_text()]) == [f"{line} 3\n", f"{line} 5\n"]


def test_a_script_that_does_not_train_leaves_no_job_and_is_told_that_it_has_no_rank(make_job):
    job = make_job({})
    run = dsrun(job, "--workers=2", script(job, "import os\nprint(os.environ.get('RANK', 0))")).exits(0)
    assert run.out == "0\n" and run.log.count("train.py:2 reads RANK, which is not set") == 1
    assert not list(job.home.glob("dsparam-*")) and "resume" not in run.log


def test_a_script_that_is_given_to_python_is_told_so(make_job):
    job = make_job({})
    assert "leave out the python" in dsrun(job, "--", sys.executable, script(job, "")).exits(1).log


def test_workers_of_a_script_without_a_seed_draw_alike_and_jobs_do_not(make_job):
    text = (
        "import random, numpy\nprint(random.random(), numpy.random.rand(), list({'a', 'b', 'c', 'd', 'e'}))"
    )
    lines = []
    for job in (make_job({}), make_job({})):
        lines.append(dsrun(job, "--workers=2", "--job-dir=job", script(job, text)).exits(0).out)
        assert [path.read_text() for path in job.dir.glob("worker-logs/*")] == lines[-1:]
    assert lines[0] != lines[1]


@pytest.mark.parametrize(
    "text, status, end",
    [
        (
            "def fail():\n    raise KeyError('mine')\nfail()",
            1,
            r"Traceback.*\n  File \"train.py\", line 3(.*\n)+KeyError: 'mine'\n",
        ),
        ("import sys\nsys.exit('my reason')", 1, "my reason\n"),
        ("import argparse\nargparse.ArgumentParser().parse_args(['-x'])", 2, None),
        (
            "import os\nos.environ['LOCAL_RANK']",
            1,
            r"dsparam: .*torchrun's variables.*dsparam.initialize.*\n",
        ),
    ],
    ids=["exception", "exit", "usage", "rank"],
)
def test_a_scripts_failure_is_the_last_thing_on_the_screen(make_job, text, status, end):
    job = make_job({})
    log = dsrun(job, "--workers=2", script(job, text)).exits(status).log
    assert re.search(f"{end}$", log) if end else "unrecognized arguments: -x" in log
    assert log.count("Traceback") <= 1


@pytest.mark.parametrize(
    "words, message",
    [
        (["absent.py"], "cannot read absent.py"),
        (["--join", "train.py"], "--job-dir is needed with --join"),
        (["--micro-batch=0", "train.py"], "--micro-batch"),
        (["--micro-batch=1,2", "--workers=3", "train.py"], "--micro-batch has 2 values for 3 workers"),
        (["--micro-batch=1", "--", "python3", "train.py"], "give a COMMAND its own options"),
    ],
)
def test_a_bad_command_line_is_refused_and_leaves_nothing(make_job, words, message):
    job = make_job({})
    script(job, "")
    dsrun(job, *words).fails(2, message)
    assert not list(job.home.glob("dsparam-*"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    "text, words",
    [
        ("import torch.distributed as dist\ndist.init_process_group('gloo')", ["init_process_group"]),
        ("import torch\ntorch.optim.SGD(torch.nn.Linear(1, 1).parameters()).step()", ["SGD.step()", "alone"]),
    ],
    ids=["process group", "plain loop"],
)
def test_a_script_with_no_framework_is_refused(make_job, text, words):
    job = make_job({})
    Run(job, job.home / script(job, text)).is_refused(*words, "dsparam.initialize")


@pytest.mark.heavy
def test_a_bug_in_mid_training_is_tried_once_more_and_then_shown_last(make_job):
    job = make_job({})
    text = """import torch, dsparam
engine = dsparam.initialize(model := torch.nn.Linear(1, 1), update="workers", batch_size=1)
for step in engine.steps(torch.ones(9, 1)):
    for batch in step:
        engine.backward(model(batch).sum())
    model.zero_grad()
    assert step.number < 3, "my bug"
"""
    log = dsrun(job, script(job, text)).exits(1).log
    assert log.count("; restart ") == 1 and log.endswith("AssertionError: my bug\n")


@pytest.mark.heavy
def test_a_script_that_is_interrupted_resumes_by_the_line_that_dsrun_gave(make_job):
    job, options = make_job({}), {"max_steps": 400, "logging_steps": 100, "optim": "sgd"}
    words = [SCRIPTS / "with_trainer.py", json.dumps(options)]
    first = dsrun(job, "--workers=2", *words)
    first.says("step 1: loss")
    first.send_signal(signal.SIGINT)
    again = shlex.split(re.search("the same command with (.*)", first.exits(75).log)[1])
    assert "done" not in first.out and "Traceback" not in first.log and not (job.home / "result.pt").exists()

    # The step keeps the size that two have given it.
    second = dsrun(job, *again, "--workers=1", *words).exits(0)
    assert second.out.count("done") == 1 and "400/400" in second.log and "dsrun: step" not in second.log
    (job.home / "writes").write_text("result.pt")
    run = Run(job, "trainer", options)
    run.head = second
    run.check(figures=("loss",))
