"""The slips of a first hour: each is named at once, with the way that works."""

import re
import shutil
import subprocess
import sys

import paper
import pytest
import yaml
from rig import PROGRAMS


@pytest.mark.parametrize(
    "slip, meant",
    [
        ("max_steps", "dsparam.max_steps"),
        ("learning_rate", "optimizer.params.lr"),
        ("gradient_cliping", "gradient_clipping"),
        ("max_grad_norm", "gradient_clipping"),
        ("shuffel", "dsparam.shuffle"),
        ("schedular", "scheduler"),
        ("favourite_colour", None),
    ],
)
def test_an_unknown_key_gets_a_warning_in_a_file_and_an_error_from_set(make_job, slip, meant):
    hint = f'; did you mean "{meant}"?' if meant else ""
    job = make_job(paper.config(**{slip: 2, "_comment": "mine", "zero_optimization": {"stage": 2}}))
    [line] = [line for line in job.dsrun().exits(0).log.splitlines() if "unknown key" in line]
    assert re.search(rf"warning: .*config.json:\d+:\d+: {slip}: ", line) and line.endswith(f"no effect{hint}")

    job = make_job(paper.config())
    for key in (slip, f"{slip}.inner"):
        assert job.dsrun("--set", f"{key}=2").fails(2, key).log.endswith(f"unknown key{hint}\n")
    assert not job.dir.exists()


@pytest.mark.parametrize("section", ["tensorboard", "curriculum_learning"])
def test_a_slip_inside_a_section_is_named_too(make_job, section):
    hint = f'did you mean "{section}.enabled"?'
    job = make_job(paper.config(**{section: {"enabeld": True}}))
    assert hint in job.start("dsctl", "plan", job.config, "--json").exits(0).out.replace('\\"', '"')
    make_job(paper.config()).dsrun(f"--set={section}.enabeld=true").fails(2, hint)


@pytest.mark.parametrize("start", ["", "---\n"])
def test_a_yaml_config_is_refused_with_a_command_that_converts_it(make_job, start):
    job = make_job(start + yaml.safe_dump(paper.config()), name="it's mine")
    command = job.dsrun().fails(2, "config.json:", "is YAML").log.split("convert it with: ")[1]
    subprocess.run(command.replace("python3", sys.executable, 1), shell=True, check=True)
    job.dsrun("--config", f"{job.config}.json").exits(0)
    paper.check(job)


def test_a_rerun_of_a_finished_job_says_what_differs_and_changes_nothing(make_job, tmp_path):
    data, _ = paper.uneven_data(tmp_path)
    job = make_job(paper.config(dsparam={"data": data})).train([])
    (job.dir / "model/config.json").write_text("edited by hand")
    before = {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}

    others = ["--set=dsparam.model.parameters=9", "--set=dsparam.data.train=other.txt"]
    for start in (job.daemon, job.dsrun):
        start(*others).fails(2, "--job-dir", "parameters was 1000, and is 9", 'and is "other.txt"')
        log = start("--set=optimizer.params.lr=0.5").exits(0).log
        assert "already finished" in log and "optimizer.params.lr was 0.1, and is 0.5" in log
    assert "warning" not in job.dsrun().exits(0).log
    job.dsrun(f"--set=dsparam.data.train={tmp_path}/./uneven.txt").exits(0)

    paper.uneven_data(tmp_path, count=299)  # The config does not show this.
    job.dsrun().fails(1, "the worker's data is not the job's", "299", "--job-dir")
    assert before == {path: path.read_bytes() for path in job.dir.rglob("*") if path.is_file()}


def test_a_finished_job_whose_last_checkpoint_is_gone_is_not_trained_again(make_job):
    job = make_job(paper.config(dsparam={"checkpoint_every": 10})).train([])
    shutil.rmtree(job.dir / "checkpoints/step-20")
    steps = job.steps
    assert "already finished" in job.dsrun().exits(0).log
    assert job.steps == steps and job.checkpoints == [10]


@pytest.mark.parametrize("batch", [4, None], ids=["samples", "micro_steps"])
@pytest.mark.parametrize("place", ["train", "validation"])
def test_a_sample_that_no_worker_takes_is_named_before_the_first_step(make_job, tmp_path, batch, place):
    (tmp_path / "short.txt").write_text("short\n" * 100)
    (tmp_path / "long.txt").write_text("short\n" * 99 + "x" * 50 + "\n")
    data = {"train": "../short.txt", "validation": "../short.txt", place: "../long.txt"}
    keys = {"data": data, "shuffle": False, "max_steps": None, "eval_every": 1000}
    job = make_job(paper.config(dsparam=keys, train_batch_size=batch))
    job.dsrun("--max-tokens=20,30").fails(
        2, "sample 99 has length 50", "than 30", "max_tokens to 50", '"skip"'
    )
    assert not (job.dir / "steps.jsonl").exists() or job.steps == []
    job.dsrun("--max-tokens=20,50").exits(0)


def test_a_job_that_ends_before_a_sample_that_no_worker_takes_only_warns(make_job, tmp_path):
    (tmp_path / "long.txt").write_text("short\n" * 99 + "x" * 50 + "\n")
    keys = {"data": {"train": "../long.txt"}, "shuffle": False, "max_tokens": 30}
    job = make_job(paper.config(dsparam=keys | {"max_steps": 24}, train_batch_size=4))
    assert "max_tokens to 50" in job.dsrun().exits(0).log and len(job.steps) == 24
    job = make_job(paper.config(dsparam=keys | {"max_steps": 25}, train_batch_size=4))
    job.dsrun().fails(2, "sample 99")
    assert not (job.dir / "model").exists()


def test_torchruns_option_is_answered_with_ours(make_job):
    make_job({}).dsrun("--nproc_per_node=2", "train.py").fails(2, "here it is --workers")


def test_a_script_without_a_job_is_told_of_dsrun_and_of_no_option_that_it_lacks():
    script = "from dsparam._connection import Connection; Connection()"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert (
        '"dsrun -- "' in said
        and "DSPARAM_JOB_DIR" in said
        and not re.search(r"--[a-z]", said.splitlines()[-1])
    )


@pytest.mark.parametrize("program", ["dsctl", "dsparamd", "dsrun", "dsworker"])
def test_each_help_has_examples_that_use_its_own_options(program):
    text = subprocess.check_output([PROGRAMS / program, "--help"], text=True)
    options, examples = text.split("\nExamples:\n")
    commands = [re.split(r"\.py| -- ", line.split(program, 1)[1])[0] for line in examples.splitlines()]
    used = set(re.findall(r"--[a-z-]+", " ".join(commands)))
    assert len(commands) >= 3 and used <= set(re.findall(r"^  (--[a-z-]+)", options, re.M))
