"""dsctl plan says what a config will do, without a job."""

import itertools
import json
import math
import random

import pytest
from rig import ROOT

SIZE, MICRO, STEPS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}


def cases(table):
    return json.loads((ROOT / "tests/config" / f"{table}.json").read_text())["cases"]


@pytest.fixture
def run(make_job):
    def start(config, *args):
        job = make_job(config)
        return job.start("dsctl", "plan", job.config, *args)

    return start


@pytest.fixture
def plan(run):
    return lambda config, *args: json.loads(run(config, "--json", *args).exits(0).out)


def test_batch_keys_resolve_and_strict_refuses_as_in_deepspeed(run, plan):
    for case in cases("batch_triad"):
        workers = ("--workers", case["world_size"])
        if case["expect"] == "error":
            assert run(case["config"], *workers, "--strict").fails(2, "config.json").out == ""
        else:
            for strict in ((), ("--strict",)):
                assert case["expect"].items() <= plan(case["config"], *workers, *strict).items()


@pytest.mark.parametrize("table, key", [("lr_schedules", "lr"), ("curriculum", "difficulty")])
def test_steps_are_listed_as_deepspeed_runs_them(plan, table, key):
    for case in cases(table):
        listed = plan(case["config"], "--steps", len(case[key]))[key]
        assert listed == pytest.approx(case[key], rel=1e-12, abs=1e-18)


@pytest.mark.parametrize("drop_last, steps, fate", [("false", 938, "a short step"), ("true", 937, "dropped")])
def test_an_epoch_in_numbers_and_in_words(run, plan, drop_last, steps, fate):
    args = ({MICRO: 32}, "--workers", 8, "--samples", 240_000, "--set", f"dsparam.drop_last={drop_last}")
    want = {SIZE: 256, "steps_per_epoch": steps, "micro_steps_per_worker_per_epoch": steps, "remainder": 128}
    assert want.items() <= plan(*args).items()
    words = " ".join(run(*args).exits(0).out.split())
    assert "256 = 8 workers x 1 iteration x 32 samples" in words
    assert f"240000 samples in {steps} steps. {steps} iterations for each of 8 workers" in words
    assert f"128 samples after 937 full steps: {fate}" in words


def test_an_epoch_under_a_schedule_equals_counting_step_by_step(plan):
    draw = random.Random(0)
    for _ in range(60):
        samples, workers, micro = draw.randint(1, 150), draw.randint(1, 3), draw.randint(1, 4)
        quotas = {1: 6} | {step: draw.randint(1, 20) for step in sorted(draw.sample(range(1, 20), 3))}
        drop_last = draw.random() < 0.5
        sizes, quota = [], None
        for step in itertools.count(1):
            quota, left = quotas.get(step, quota), samples - sum(sizes)
            if left == 0 or (drop_last and left < quota):
                break
            sizes.append(min(quota, left))
        ours = {"batch_schedule": list(quotas.items()), "drop_last": drop_last}
        got = plan({SIZE: 6, MICRO: micro, "dsparam": ours}, "--workers", workers, "--samples", samples)
        assert got["steps_per_epoch"] == len(sizes)
        assert got["micro_steps_per_worker_per_epoch"] == sum(math.ceil(n / workers / micro) for n in sizes)
        assert any("nothing would be trained" in line for line in got["warnings"]) == (not sizes)


def test_the_largest_epoch_is_not_walked(run):
    config = {SIZE: 1, "dsparam": {"batch_schedule": [[1_000_000_001, 2]]}}
    process = run(config, "--samples", 2_000_000_000, "--json", "--steps", 2)
    assert process.wait(5) == 0
    assert {"steps_per_epoch": 1_500_000_000, "quota": [1, 1]}.items() <= json.loads(process.out).items()


@pytest.mark.parametrize(
    "config, want",
    [
        ({}, ["micro_steps", None, None, 1, None]),
        ({MICRO: 4, STEPS: 3, "dsparam": {"boundary": "micro_steps"}}, ["micro_steps", 24, 4, 3, 5]),
        ({SIZE: 32, MICRO: 4, "dsparam": {"train_batch_tokens": 99}}, ["tokens", None, 4, None, None]),
        ({SIZE: 32, MICRO: 8, STEPS: 1}, ["samples", 32, 8, 2, 4]),
        ({SIZE: 33, MICRO: 8}, ["samples", 33, 8, None, 4]),
        ({SIZE: "auto", MICRO: "auto", STEPS: "auto"}, ["samples", None, None, None, None]),
        ({SIZE: "auto", MICRO: 4, STEPS: "auto"}, ["samples", None, 4, None, None]),
        ({SIZE: "auto", MICRO: 4, STEPS: 2}, ["samples", 16, 4, 2, 7]),
        ({SIZE: 10, MICRO: "auto"}, ["samples", 10, None, None, 10]),
    ],
)
def test_a_value_that_nothing_fixes_is_null(run, plan, config, want):
    args = (config, "--workers", 2, "--samples", 100)
    got = plan(*args)
    assert [got[key] for key in ("boundary", SIZE, MICRO, STEPS, "steps_per_epoch")] == want
    assert " 0 " not in run(*args).exits(0).out


def test_auto_is_a_warning_and_leaves_unknown_what_depends_on_it(plan):
    config = {
        SIZE: "auto",
        "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
        "bf16": {"enabled": "auto"},
    }
    got = plan(config, "--strict", "--steps", 2)
    assert {line.split()[0] for line in got["warnings"]} == {SIZE, "optimizer.params.lr", "bf16.enabled"}
    assert got["lr"] == got["quota"] == got["difficulty"] == [None, None]

    config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.5, "warmup_num_steps": 2}}
    assert plan(config, "--steps", 3)["lr"] == [0, 0, 0.5]
    assert plan(config, "--steps", 1, "--set", "scheduler.params.warmup_min_lr=auto")["lr"] == [None]


def test_a_step_too_large_to_run_is_planned_with_a_warning(plan):
    got = plan({SIZE: 2**32}, "--workers", 2)
    assert got[SIZE] == 2**32
    assert "dsparamd refuses it" in got["warnings"][0]


def test_bytes_follow_the_types_and_the_model(run, plan):
    assert {"wire_bytes_per_parameter": 8, "wire_bytes_per_step": None}.items() <= plan({}).items()
    config = {
        "communication_data_type": "bf16",
        "dsparam": {"model": {"type": "synthetic", "parameters": 100}},
    }
    assert plan(config, "--workers", 3)["wire_bytes_per_step"] == 1800
    words = " ".join(run(config, "--workers", 3, "--parameters", "7e9").exits(0).out.split())
    assert "42 GB per worker, and 126 GB a step" in words


def test_local_steps_are_said_to_be_inexact_and_divide_the_bytes(run, plan):
    config = {SIZE: 8, "fp16": {"enabled": True}, "dsparam": {"local_steps": 25, "compress_bits": 4}}
    args = ("--workers", 2, "--parameters", "1e9")
    want = {"local_steps": 25, "wire_bytes_per_parameter": 1.0625, "wire_bytes_per_step": 85_000_000}
    assert (want | {"loss_scale": 65536}).items() <= plan(config, *args).items()
    words = " ".join(run(config, *args).exits(0).out.split())
    assert "Local steps: The result is not exactly that of one process" in words
    assert "Once a round" in words and "1.06 GB per worker, and 85 MB a step" in words
    assert "Local steps" not in run({SIZE: 8}).exits(0).out


def test_ignored_keys_are_grouped_by_reason_and_cannot_steer_a_terminal(run, plan):
    config = {"steps_per_print": 1, "zero_optimization": {"stage": 2}, "dump_state": True, "\x1b[2J": 0}
    assert plan(config)["ignored"] == ["\x1b[2J", "dump_state", "steps_per_print", "zero_optimization.stage"]
    words = run(config).exits(0).out
    assert words.count("Because") == 3
    assert "dump_state, steps_per_print" in words
    assert "\x1b" not in words


@pytest.mark.parametrize(
    "config, args, message",
    [
        ('{\n"pipeline": {"stages": 2}}', (), "config.json:2:24: pipeline.stages"),
        ({SIZE: 32, MICRO: 8, STEPS: 1}, ("--strict", "--workers", 2), "x 2 workers = 16"),
        ({}, ("--set", "dsparam.max_step=3"), 'did you mean "max_steps"'),
        ({}, ("--samples", 2_000_000_001), "--samples takes"),
        ({}, ("--parameters", "7B"), "--parameters takes"),
        ({}, ("other.json",), "unexpected argument 'other.json'"),
    ],
)
def test_bad_input_exits_2(run, config, args, message):
    run(config, *args).fails(2, message)


def test_plan_and_its_options_go_together(make_job):
    job = make_job({})
    job.start("dsctl", "plan").fails(2, "plan needs CONFIG")
    job.start("dsctl", "plan", job.home / "absent.json").fails(2, "absent.json")
    job.dsctl("stop", "--steps", 5).fails(2, "plan's options")


def test_the_plan_is_what_a_job_then_does(make_job, plan):
    config = SGD | {
        SIZE: 4,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 4}},
        "dsparam": {
            "batch_schedule": [[3, 7]],
            "model": {"type": "synthetic", "parameters": 8, "samples": 25},
        },
    }
    steps = make_job(config).train([]).steps
    got = plan(config, "--samples", 25, "--steps", len(steps))
    assert got["steps_per_epoch"] == len(steps)
    assert [*got["quota"][:-1], got["remainder"]] == [step["samples"] for step in steps]
    assert got["lr"] == pytest.approx([step["lr"] for step in steps])
