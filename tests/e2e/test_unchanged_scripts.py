"""Scripts that know nothing of dsparam end as they do under `python`, whoever dies or joins."""

import csv
import json
import shutil

import pytest
import torch
from launched import FIGURES, JOIN, Run
from rig import wait_until

pytestmark = pytest.mark.heavy

ACCUMULATION = "gradient_accumulation_steps"
SAVES = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
TOKENS = {"include_num_input_tokens_seen": "non_padding"}
UNPADDED = tuple(set(FIGURES) - {"total_flos"})  # That depends on which samples share a batch.

FRAMEWORKS = {
    "trainer": ("trainer", {"variant": "callback", "load_best_model_at_end": True} | SAVES | TOKENS),
    "trl": ("trl", {"variant": "DPO", "sync_ref_model": True, "ref_model_sync_steps": 3} | SAVES),
    "accelerate": ("accelerate", {}),
    "lightning": ("lightning", {"variant": "thaws"}),
}


@pytest.mark.parametrize(
    "troubles", [Run.calmly, Run.with_a_death_and_a_joiner, Run.with_two_main_workers_killed]
)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_script_ends_as_under_python(make_job, framework, troubles, device, record_property):
    run = troubles(Run(make_job({}), *FRAMEWORKS[framework], device=device))
    record_property("distance", run.check(figures=UNPADDED))
    names = {name for step in run.job.steps for name, count in step["workers"].items() if count}
    assert len(names) >= 2
    files = [
        {path.relative_to(home) for path in home.glob("out/**/*")}
        for home in (run.job.home, run.job.home / "plain")
    ]
    assert {path for path in files[0] if path.name != "dsparam.json"} == files[1]


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_the_head_is_killed_and_no_step_is_lost(make_job, framework):
    run = Run(make_job({}), *FRAMEWORKS[framework]).listen()
    workers = [run.start_main("main", pauses_in=JOIN), run.start("other")]
    wait_until((run.job.home / "job/paused").exists, "the pause")
    run.head.kill()
    run.head.wait()
    run.listen()
    (run.job.home / "job/paused").unlink()
    run.end(*workers).check(figures=UNPADDED)


# The frameworks scale a loss only on a GPU.
@pytest.mark.sample("accelerate-fp16-cuda", "trainer-bf16-cuda")
@pytest.mark.parametrize(
    "kind, device",
    [
        ("bf16", "cpu"),
        *(pytest.param(kind, "cuda", marks=pytest.mark.pytorch_on_gpu) for kind in ("bf16", "fp16")),
    ],
)
@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning"])
def test_mixed_precision_costs_only_its_rounding(make_job, framework, kind, device):
    options = {
        "trainer": {kind: True, "use_cpu": device == "cpu", "optim": "sgd", "max_steps": 6},
        "accelerate": {"precision": kind},
        "lightning": {"precision": {"bf16": "bf16-mixed", "fp16": "16-mixed"}[kind], "max_epochs": 1},
    }[framework]
    config = {"fp16": {"enabled": "auto", "initial_scale_power": 8}}
    run = Run(make_job(config), framework, options, device=device).calmly()
    exact = run.refer(**{kind: False} if framework == "trainer" else {"precision": None})
    scalers = list(run.job.home.glob("out/**/scaler.pt"))
    assert bool(scalers) == ((framework, kind) == ("accelerate", "fp16"))
    for path in scalers:  # A plain process can resume from it, and in fp16 would have written it too.
        torch.amp.GradScaler("cpu").load_state_dict(torch.load(path))
        with (run.job.home / "plain/writes").open("a") as writes:
            print(path.relative_to(run.job.home), file=writes)
    assert run.check(exact, tolerance=0.05, figures=()) > 1e-5
    assert {step["loss_scale"] for step in run.job.steps} == {256 if kind == "fp16" else 1}


# transformers.


@pytest.mark.sample
@pytest.mark.parametrize(
    "options",
    [
        {
            "variant": "lora",
            "optim": "adafactor",
            "gradient_checkpointing": True,
            "gradient_checkpointing_kwargs": {"use_reentrant": False},
            ACCUMULATION: 2,
        },
        {"variant": "classifier", ACCUMULATION: 2, "optim": "sgd", "max_grad_norm": 0},
        {"variant": "stream", "max_steps": 9},
        {"variant": "small memory", "per_device_eval_batch_size": 2},
        {
            "dataloader_drop_last": True,
            "dataloader_num_workers": 1,
            "lr_scheduler_type": "reduce_lr_on_plateau",
        }
        | SAVES,
    ],
    ids=["lora", "classifier", "stream", "small memory", "plateau"],
)
def test_a_trainer_with_other_habits(make_job, options, device):
    Run(make_job({}), "trainer", options, device=device).calmly().check(figures=UNPADDED)


def test_a_step_is_sorted_so_that_it_pads_less(make_job):
    run = Run(make_job({}), "trainer", {ACCUMULATION: 3}, workers=1).calmly()
    run.check(want := run.refer(ACCUMULATION), figures=UNPADDED)
    assert run.result["logs"][-2]["total_flos"] < 0.9 * want["logs"][-2]["total_flos"]


@pytest.mark.parametrize("variant", ["own loss", "labelled padding"])
def test_a_loss_that_couples_samples_keeps_its_batches(make_job, variant):
    run = Run(make_job({}), "trainer", {"variant": variant, "max_steps": 5, "optim": "sgd"}).calmly()
    run.check(run.refer(ACCUMULATION), figures=("loss", "grad_norm", "total_flos"))


@pytest.mark.parametrize("cap", [{"DSPARAM_MICRO_BATCH": "1"}, {"DSPARAM_MAX_TOKENS": "12"}])
def test_a_worker_with_a_cap_changes_nothing(make_job, cap):
    run = Run(make_job({}), "trainer", workers=1).calmly(**cap)
    run.check(want := run.refer(), figures=UNPADDED)
    assert run.result["logs"][-2]["total_flos"] < 0.9 * want["logs"][-2]["total_flos"]  # It has padded less.


@pytest.mark.parametrize("kind", ["SFT", "Reward"])
def test_trls_logs_are_the_whole_steps(make_job, kind):
    run = Run(make_job({}), "trl", {"variant": kind}).calmly()
    run.check(figures=(*UNPADDED, "accuracy", "margin", "eval_accuracy", "eval_mean_token_accuracy"))
    assert run.result["logs"][0]["num_tokens"] > 0


@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers loads no optimizer with this torch")
def test_a_checkpoint_of_plain_python_is_resumed_and_a_joiner_finds_a_later_one(make_job):
    run = Run(make_job({}), "trainer", SAVES | {"num_train_epochs": 3})
    want = run.refer()
    shutil.copytree(run.job.home / "plain/out/checkpoint-4", run.job.home / "out/checkpoint-4")
    run.options["resume_from_checkpoint"] = True
    run.with_two_main_workers_killed().check(want | {"logs": run.result["logs"]})
    assert len(run.job.steps) == 14
    assert [one.get("loss", 0) for one in run.result["logs"]] == pytest.approx(
        [one.get("loss", 0) for one in want["logs"]], rel=1e-4
    )


@pytest.mark.parametrize(
    "more, update", [({}, "workers"), ({"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}, "daemons")]
)
def test_a_deepspeed_config_in_the_arguments_is_the_jobs(make_job, more, update):
    config = {
        "train_batch_size": "auto",
        "gradient_clipping": "auto",
        "zero_optimization": {"stage": 2},
    } | more
    run = Run(
        make_job({}),
        "trainer",
        {"deepspeed": config, "per_device_train_batch_size": 22, "num_train_epochs": 4},
    )
    run.calmly().check(run.refer(deepspeed=None), figures=("loss", "grad_norm"))
    assert json.loads((run.job.dir / "status.json").read_text())["update"] == update


def test_an_evaluation_is_shared_and_a_slow_worker_delays_nobody(make_job):
    run = Run(
        make_job({}), "trainer", {"max_steps": 2, "per_device_eval_batch_size": 1} | SAVES | {"eval_steps": 1}
    )
    workers = {"main": run.listen().start_main("main"), "other": run.start("other", stalls_evaluations=True)}
    run.end(*workers.values()).check(figures=UNPADDED)
    main, other = (
        sum(line.startswith("evaluated") for line in run.read_output(w, name)) for name, w in workers.items()
    )
    assert main + other < 2 * 3 * 21 and other <= 3 * 2  # Three evaluations of 21 batches.


def test_a_stream_with_shards_is_split_by_them(make_job):
    run = Run(make_job({}), "trainer", {"variant": "shards", "max_steps": 12})
    workers = {"main": run.listen().start_main("main"), "other": run.start("other")}
    run.end(*workers.values())
    prepared = [
        {int(line.split()[1]) for line in run.read_output(w, name) if line.startswith("prepared")}
        for name, w in workers.items()
    ]
    assert prepared[0] & prepared[1] == {0, 1, 2, 3}  # They compare the first few.
    assert [step["samples"] for step in run.job.steps] == [8] * 12 and len(
        prepared[0] | prepared[1]
    ) <= 96 + 16


def test_a_stream_that_skips_its_held_out_samples_is_not_split_by_shard(make_job):
    Run(make_job({}), "trainer", {"variant": "shards skips", "max_steps": 4}).calmly().check(figures=UNPADDED)


def test_a_script_that_has_failed_after_training_is_finished_by_another_run_and_then_extended(make_job):
    run = Run(make_job({}), "trainer", {"max_steps": 6, "lr_scheduler_type": "constant"}, workers=1).listen()
    run.start("w", {"FAILS_AFTERWARDS": "1"}).exits(1)
    run.head.exits(0)
    for name in ("writes", "texts.json"):
        (run.job.home / name).unlink()
    run.calmly().check()
    run.options |= {"max_steps": 9, "learning_rate": 0.5}
    worker = run.listen().start("w")
    assert "learning rate is 0.5, but the job goes on" in worker.exits(0).log
    losses = [step["loss"] for step in run.job.steps]
    assert len(losses) == 9 and run.result["logs"][-2]["train_loss"] == pytest.approx(
        sum(losses) / 9, rel=1e-4
    )


@pytest.mark.sample
@pytest.mark.parametrize("script", ["trainer", "lightning"])
def test_the_released_classes_take_the_update_on_the_workers(make_job, script, device):
    job = make_job({"dsparam": {"update": "workers"}})
    run = Run(job, script, {"variant": "released"}, device=device).listen()
    if script == "trainer":  # Without the launcher, nothing has the main worker go first.
        run.refer(variant="")
        shutil.copy(run.job.home / "plain/texts.json", run.job.home)
    run.end(run.start_without_launcher(), run.start_without_launcher()).check(
        run.refer(variant=""), figures=UNPADDED
    )


@pytest.mark.sample
@pytest.mark.parametrize(
    "script, options",
    [
        ("trl", {"variant": "SFT", "per_device_train_batch_size": 24, "num_train_epochs": 4}),
        ("accelerate", {"variant": "unclipped"}),
    ],
)
def test_the_update_can_be_left_to_the_daemons(make_job, script, options, device):
    run = Run(make_job({"dsparam": {"update": "daemons"}}), script, options, device=device).calmly()
    run.check(figures=("loss", "num_tokens"))
    assert json.loads((run.job.dir / "status.json").read_text())["update"] == "daemons"


# Accelerate.


@pytest.mark.sample
@pytest.mark.parametrize(
    "options",
    [
        {ACCUMULATION: 4, "per_device_train_batch_size": 2},
        {"variant": "each batch"},
        {"variant": "breaks last", "num_workers": 1},
        {"variant": "breaks first"},
        {"variant": "stream"},
    ],
    ids=["short last step", "each batch", "breaks last", "breaks first", "stream"],
)
def test_an_accelerate_loop_with_other_habits(make_job, options, device):
    Run(make_job({}), "accelerate", options, device=device).calmly(DSPARAM_MICRO_BATCH="3").check()


def test_a_joiner_that_loads_a_state_which_the_job_has_saved_counts_on_from_there(make_job):
    run = Run(make_job({}), "accelerate", {"variant": "resumes"})
    run.with_two_main_workers_killed().check()
    assert sorted(path.name for path in (run.job.home / "out").iterdir()) == ["step-12", "step-4", "step-8"]


def test_a_look_at_the_training_loader_costs_no_step(make_job):
    run = Run(make_job({}), "accelerate", {"variant": "peeks"}).calmly()
    assert [step["samples"] for step in run.job.steps] == [8, 8, 8, 8, 8, 6] * 2


def test_a_replay_saves_nothing_over_what_the_job_has_written(make_job):
    run = Run(make_job({}), "accelerate", {"variant": "saves on all"}).with_two_main_workers_killed()
    run.refer()
    got, want = (torch.load(home / "epoch-0.pt") for home in (run.job.home, run.job.home / "plain"))
    torch.testing.assert_close(got, want)


def test_a_worker_with_no_share_still_makes_the_update(make_job):
    run = Run(make_job({}), "accelerate", {"variant": "each batch"}, workers=1).listen()
    run.end(run.start_main("main", awaits_in=0), run.start("idle")).check()
    assert all(sorted(step["workers"].values()) == [0, 1] for step in run.job.steps[1:])


def test_an_accelerate_worker_that_runs_out_of_memory_starts_again_with_smaller_batches(make_job):
    run = Run(make_job({}), "accelerate", {"variant": "small memory"}, workers=1).listen()
    assert "micro-batches of 2 samples" in run.start("w").exits(75).log
    run.end(run.start("w")).check()


# Lightning.


@pytest.mark.sample
@pytest.mark.parametrize(
    "options",
    [
        {"variant": "doubles", ACCUMULATION: 4, "per_device_train_batch_size": 2, "strategy": "auto"},
        {"variant": "stream stops", "max_epochs": 9},
        {"limit_train_batches": 4, "val_check_interval": 0.5, "max_steps": 10, "precision": "32-true"},
    ],
    ids=["short last step", "stream", "limits"],
)
def test_a_lightning_script_with_other_habits(make_job, options, device):
    Run(make_job({}), "lightning", options, device=device).calmly(DSPARAM_MICRO_BATCH="1").check()


@pytest.mark.sample
@pytest.mark.parametrize("variant", ["manual", "averages"])
def test_manual_optimization_and_weight_averaging_outlive_their_workers(make_job, variant, device):
    run = Run(make_job({}), "lightning", {"variant": variant}, device=device).with_two_main_workers_killed()
    run.check()
    rows = list(csv.DictReader((run.job.home / "out/lightning_logs/version_0/metrics.csv").open()))
    assert {row["epoch"] for row in rows if row["loss"]} >= {"0", "1", "2"}


def test_a_script_with_lightnings_old_name_resumes_from_a_checkpoint_of_plain_python(make_job):
    run = Run(make_job({}), "lightning", {"variant": "old name", "max_epochs": 1})
    run.refer()
    (checkpoint,) = (run.job.home / "plain").glob("out/**/*.ckpt")
    run.options |= {"max_epochs": 3, "ckpt_path": str(shutil.copy(checkpoint, run.job.home / "first.ckpt"))}
    run.with_two_main_workers_killed().check()


@pytest.mark.sample
def test_weight_averaging_ends_with_its_pass_for_batch_norm(make_job, device):
    Run(make_job({}), "lightning", {"variant": "averages norm"}, workers=1, device=device).calmly().check()


# What would train wrongly.


@pytest.mark.parametrize(
    "script, variant, words",
    [
        ("trainer", "own loss counts", "the trainer's self.calls changes in each micro-batch"),
        ("lightning", "counts", "self.calls changes in each micro-batch"),
        ("accelerate", "on main", "shadow changes on the main worker alone"),
    ],
)
def test_it_is_warned_of_once_by_name(make_job, script, variant, words):
    run = Run(make_job({}), script, {"variant": variant}).calmly()
    assert sum(process.log.count(words) for process in run.job.processes) == 1


@pytest.mark.parametrize(
    "script, options, words",
    [
        ("trainer", {"fsdp": "full_shard"}, ["fsdp", "leave it out"]),
        ("trainer", {"variant": "own loss gathers"}, ["accelerator.gather", "this batch alone"]),
        ("trainer", {"variant": "own sampler"}, ["OwnSampler._get_train_sampler", "engine.steps()"]),
        ("trainer", {"variant": "stream unlike", "max_steps": 4}, ["data is not the job's", "same order"]),
        ("trainer", {"deepspeed": {"gradient_clipping": 3}}, ["gradient_clipping is 3", '"auto"']),
        ("accelerate", {"variant": "gathers"}, ["accelerator.gather"]),
        ("accelerate", {"variant": "by rank"}, ["do not split it by rank"]),
        (
            "accelerate",
            {"variant": "by hand"},
            ["with_accelerate.py:", "`number` counts", "accelerator.accumulate"],
        ),
        ("accelerate", {"variant": "range"}, ["a fixed number of batches"]),
        ("accelerate", {"variant": "turns"}, ["as in a GAN", "take turns by batch"]),
        (
            "accelerate",
            {"variant": "averages each batch", ACCUMULATION: 2},
            ["average changes with every batch", "sync_gradients"],
        ),
        ("lightning", {"strategy": "fsdp"}, ["strategy=fsdp", '"ddp"']),
        ("lightning", {"variant": "gathers"}, ["all_gather"]),
        ("lightning", {"variant": "manual gan"}, ["as in a GAN"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value)),
)
def test_it_is_refused_by_name(make_job, script, options, words):
    Run(make_job({}), script, options).is_refused(*words)


def test_a_scripts_quota_cannot_be_set(make_job):
    run = Run(make_job({}), "accelerate", workers=1).listen()
    run.start("w", pauses_in=1)
    wait_until((run.job.dir / "paused").exists, "the script")
    run.job.dsctl("set", "quota", "32").fails(2, "the quota cannot change")
