"""dsparam.hf against one stock Trainer process, with tiny models."""

import copy
import functools
import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from dsparam import Connection, DsparamError, batch_by_size
from dsparam._patching import require_names
from dsparam.hf import Seq2SeqTrainer, Trainer, _plan
from releases import example_dirs
from rig import fortunes, lacking
from safetensors.torch import load_file
from scripted import together
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset


def samples(pairs):
    """Of unequal lengths, and with unequal shares of their labels masked."""
    dice = np.random.default_rng(0)
    for _ in range(36):
        ids, other = (dice.integers(2, 20, dice.integers(3, 11)).tolist() for _ in range(2))
        masked = int(dice.integers(len(ids) - 1))
        yield {"input_ids": ids, "labels": other if pairs else [-100] * masked + ids[masked:]}


TEXTS, PAIRS = list(samples(pairs=False)), list(samples(pairs=True))
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
ADAMW = {"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 2, "max_grad_norm": 0.5}
IS_4 = hf.__version__.startswith("4.")
BY_LENGTH = {"group_by_length": True} if IS_4 else {"train_sampling_strategy": "group_by_length"}
LOGGED = {"dsparam": {"log_samples": True}}


def collate(batch):
    def pad(key, value):
        return pad_sequence([torch.tensor(sample[key]) for sample in batch], True, value)

    ids = pad("input_ids", 0)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": pad("labels", -100)}


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes, **options))


class Plain(hf.GPT2LMHeadModel):
    """It takes no loss kwargs."""

    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids, attention_mask=attention_mask, labels=labels)


def plain():
    torch.manual_seed(0)
    still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 1, "eos_token_id": 1}
    return Plain(hf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=16, **still))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=20, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    )


def arguments(output, **options):
    usual = {"per_device_train_batch_size": 4, "num_train_epochs": 2, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "report_to": "none"}
    return hf.Seq2SeqTrainingArguments(str(output), **usual | quiet | options)


def trainer(job_dir, options, make_model=llama, data=TEXTS, cap=None, name=None, **more):
    kind = Seq2SeqTrainer if make_model is t5 else Trainer
    args = arguments(job_dir.parent / "out", **options)
    connection = Connection(job_dir, name=name)
    return kind(make_model(), args, collate, data, max_tokens_per_batch=cap, connection=connection, **more)


def run(job, options, caps=(10, 40), callbacks=(), resume=None, **more):
    """Runs the job to its end. The first of the trainers is the main one."""
    daemon = job.daemon(f"--workers={len(caps)}")
    trainers = [
        trainer(job.dir, options, cap=cap, name=f"w{i}", callbacks=copy.deepcopy(list(callbacks)), **more)
        for i, cap in enumerate(caps)
    ]

    @functools.cache
    def muster():
        job.status_when(lambda status: len(status["workers"]) == len(caps))

    for one in trainers if resume else ():  # A resumed job would not wait for a second worker.
        one.model.register_forward_pre_hook(lambda *_: muster())
    together([(one.train, resume) for one in trainers])
    daemon.exits(0)
    assert [one.is_world_process_zero() for one in trainers] == [True] + [False] * (len(caps) - 1)
    return trainers


def stock(job, options, make_model=llama, data=TEXTS, steps=None, **more):
    """One stock process, which has each of the job's steps as one batch."""
    steps = steps or job.sample_ids

    class Stock(hf.Seq2SeqTrainer):
        def get_train_dataloader(self):
            return DataLoader(data, batch_sampler=steps, collate_fn=collate)

    options = {"max_steps": len(steps)} | options | {"gradient_accumulation_steps": 1}
    one = Stock(make_model(), arguments(job.home / "stock", **options), collate, data, **more)
    one.train()
    return one


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def distance(got, expected, make_model=llama):
    """As a share of the way that training went."""
    return ((flat(got) - flat(expected)).norm() / (flat(expected) - flat(make_model())).norm()).item()


def logged(history, key):
    return {entry["step"]: entry[key] for entry in history if key in entry}


def assert_same_logs(got, expected, *keys):
    for key in keys:
        assert logged(expected, key), key
        assert logged(got, key) == pytest.approx(logged(expected, key), rel=1e-4), key


@pytest.mark.parametrize(
    "make_model, data, options",
    [
        (llama, TEXTS, SGD),
        (llama, TEXTS, ADAMW),
        (plain, TEXTS, SGD),
        (llama, TEXTS, SGD | {"label_smoothing_factor": 0.1}),
        (t5, PAIRS, SGD | BY_LENGTH),
    ],
    ids=["sgd", "adamw", "no loss kwargs", "label smoothing", "seq2seq"],
)
def test_two_unequal_workers_equal_one_stock_trainer(make_job, make_model, data, options, record_property):
    job = make_job(LOGGED)
    trainers = run(job, options, make_model=make_model, data=data)
    expected = stock(job, options, make_model, data)
    assert trainers[0].model_accepts_loss_kwargs == (make_model not in ((plain, t5) if IS_4 else (plain,)))
    assert [step["samples"] for step in job.steps] == [8, 8, 8, 8, 4] * 2
    record_property("distance", distance(trainers[0].model, expected.model, make_model))
    for one in trainers:
        assert one.engine.micro_steps > 0 and one.state.global_step == 10
        assert distance(one.model, expected.model, make_model) < 1e-5
    history = trainers[0].state.log_history
    # Version 4 logs the norm only if it clips.
    norm = ["grad_norm"] if options["max_grad_norm"] or not IS_4 else []
    assert_same_logs(history, expected.state.log_history, "loss", "learning_rate", "train_loss", *norm)
    assert logged(history, "epoch") == pytest.approx({step: step / 5 for step in range(1, 11)})
    if make_model is t5:
        lengths = [[max(map(len, data[i].values())) for i in ids] for ids in job.sample_ids[:5]]
        assert all(min(a) >= max(b) for a, b in itertools.pairwise(lengths))


def train_on_a_gpu(job_dir, name, options):
    one = trainer(job_dir, options | {"use_cpu": False}, name=name, eval_dataset=TEXTS[:4])
    one.train()
    assert one.engine.device.type == "cuda"
    torch.save(one.model.state_dict(), job_dir.parent / name)


@pytest.mark.pytorch_on_gpu
@pytest.mark.sample
@pytest.mark.parametrize("kind, least, most", [("", 0, 1e-5), ("bf16", 1e-5, 0.05), ("fp16", 1e-5, 0.05)])
def test_two_workers_on_a_gpu_equal_one_stock_trainer_on_the_cpu(make_job, kind, least, most):
    job = make_job(LOGGED | {"fp16": {"enabled": "auto", "initial_scale_power": 8}})
    daemon = job.daemon("--workers=2", "--device=cuda")
    options = SGD | {"eval_strategy": "epoch", "save_strategy": "epoch"} | ({kind: True} if kind else {})
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    for process in [*(job.fork(train_on_a_gpu, job.dir, name, options, env=env) for name in "ab"), daemon]:
        process.exits(0)
    expected, got = stock(job, SGD), llama()
    for name in "ab":
        got.load_state_dict(torch.load(job.home / name, map_location="cpu"))
        assert least <= distance(got, expected.model) < most


class Events(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)

    def on_epoch_end(self, args, state, control, **_):
        self.seen.append(f"epoch {state.epoch:g}")


def events(one):
    return one.pop_callback(Events).seen


def worsening(prediction):
    """A metric that never improves."""
    return {"score": 1.0}


PATIENT = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score"}


def is_killed_in_step_six(job_dir):
    """The main worker, in a process of its own."""
    one = trainer(
        job_dir,
        SGD | PATIENT,
        cap=10,
        eval_dataset=TEXTS[:4],
        compute_metrics=worsening,
        callbacks=[hf.EarlyStoppingCallback(3)],
    )
    calls = []

    def count(*_):
        calls.append(one.state.global_step)
        if calls.count(5) == 2:  # It has a gradient that the job has not.
            os.kill(os.getpid(), signal.SIGKILL)

    one.model.register_forward_hook(count)
    one.train()


def test_the_main_worker_is_killed_in_mid_step_and_its_successor_stops_early_on_time(make_job):
    job = make_job(LOGGED)
    daemon = job.listening("--workers=2")
    first = job.fork(is_killed_in_step_six, job.dir)
    job.status_when(lambda status: status["workers"])
    more = {"eval_dataset": TEXTS[:4], "compute_metrics": worsening}
    second = trainer(
        job.dir, SGD | PATIENT, cap=12, callbacks=[hf.EarlyStoppingCallback(3), Events()], **more
    )

    def leave_it_work(*_):
        if second.engine.global_steps == 5:
            first.exits(-signal.SIGKILL)

    second.model.register_forward_hook(leave_it_work)
    second.train()
    daemon.exits(0)
    options = SGD | PATIENT | {"max_steps": 10}
    expected = stock(job, options, callbacks=[hf.EarlyStoppingCallback(3)], **more)
    assert len(job.steps) == 8 and events(second) == [6, 7, 8, "epoch 1.6"]
    assert distance(second.model, expected.model) < 1e-5
    assert_same_logs(second.state.log_history, expected.state.log_history, "loss", "eval_loss")


def test_a_late_joiner_takes_up_the_schedule_and_the_parameters(make_job):
    job, half_way = make_job(LOGGED), threading.Event()
    job.daemon()

    class AwaitsCompany(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 5:
                half_way.set()
                job.status_when(lambda status: len(status["workers"]) == 2)

    first = trainer(job.dir, ADAMW, cap=10, callbacks=[AwaitsCompany()])
    late = trainer(job.dir, ADAMW, cap=10)
    together([(first.train,), (lambda: half_way.wait() and late.train(),)])
    assert late.engine.micro_steps > 0 and distance(late.model, stock(job, ADAMW).model) < 1e-5


def test_generation_is_scored_and_saved_at_each_epoch_by_the_main_worker_alone(make_job):
    job = make_job(LOGGED)
    options = SGD | {"predict_with_generate": True, "generation_max_length": 4, "eval_on_start": True}
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    more = {
        "eval_dataset": PAIRS[:4],
        "compute_metrics": lambda scored: {"sum": int(scored.predictions.sum())},
    }
    main, other = run(
        job, options | each_epoch | best, make_model=t5, data=PAIRS, callbacks=[Events()], **more
    )
    expected = stock(
        job, options | {"eval_strategy": "steps", "eval_steps": 5, "logging_steps": 5}, t5, PAIRS, **more
    )
    assert_same_logs(main.state.log_history, expected.state.log_history, "loss", "eval_loss", "eval_sum")
    assert events(main) == [1, 2, 3, 4, 5, "epoch 1", 6, 7, 8, 9, 10, "epoch 2"] and events(other) == []

    out = job.home / "out"
    assert sorted(os.listdir(out)) == ["checkpoint-10", "checkpoint-5"] and job.checkpoints[-2:] == [5, 10]
    assert torch.equal(flat(main.model), flat(type(main.model).from_pretrained(out / "checkpoint-5")))
    other.save_model(out / "other")
    main.save_model(out / "main")
    assert (out / "main/model.safetensors").exists() and not (out / "other").exists()


class Crash(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            raise InterruptedError


def test_a_job_resumes_from_a_save_at_an_epoch_s_last_step_on_more_workers(make_job):
    job = make_job(LOGGED)
    options = ADAMW | {"save_strategy": "steps", "save_steps": 5, "logging_steps": 4}
    options |= {"gradient_accumulation_steps": 2}
    daemon = job.daemon()
    with pytest.raises(InterruptedError):
        trainer(job.dir, options, callbacks=[Crash()]).train()
    daemon.kill()
    daemon.wait()
    assert job.checkpoints[-1] == 5

    main, _ = run(job, options, callbacks=[Events()], resume=str(job.home / "out/checkpoint-5"))
    expected = stock(job, options)
    assert events(main) == ["epoch 1", 6, 7, 8, 9, 10, "epoch 2"]
    assert distance(main.model, expected.model) < 1e-5
    assert_same_logs(main.state.log_history, expected.state.log_history, "loss", "learning_rate")
    assert json.loads((job.home / "out/checkpoint-10/trainer_state.json").read_text())["global_step"] == 10


def test_a_plateau_schedule_steers_the_daemon(make_job):
    job = make_job(LOGGED)
    options = SGD | PATIENT | {"lr_scheduler_type": "reduce_lr_on_plateau"}
    options |= {"lr_scheduler_kwargs": {"patience": 1, "factor": 0.5}}
    more = {"eval_dataset": TEXTS[:4], "compute_metrics": worsening}
    main, _ = run(job, options, **more)
    assert [step["lr"] for step in job.steps] == [0.1] * 6 + [0.05] * 4
    assert distance(main.model, stock(job, options, **more).model) < 1e-5


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


def test_workers_share_an_iterable_data_set_and_start_it_over(make_job):
    job = make_job({})
    options = SGD | {"max_steps": 8, "per_device_train_batch_size": 3}
    trainers = run(job, options, caps=(None, None), data=Stream())
    expected = stock(job, options, steps=[[i % 36 for i in range(6 * n, 6 * n + 6)] for n in range(8)])
    assert max(distance(one.model, expected.model) for one in trainers) < 1e-5
    assert_same_logs(trainers[0].state.log_history, expected.state.log_history, "loss")


def test_an_iterable_data_set_whose_order_differs_between_workers_is_named(make_job, caplog):
    class Shuffled(IterableDataset):
        starts = itertools.count()

        def __iter__(self):
            return iter(TEXTS[next(self.starts) :])

    for data, count in ((Stream(), 0), (Shuffled(), 1)):
        run(make_job({}), SGD | {"max_steps": 1}, caps=(None, None), data=data)
        assert caplog.text.count("begins with other samples") == count


class Changes(hf.TrainerCallback):
    def __init__(self, change):
        self.change = change

    def on_step_end(self, *_, model, **__):
        self.change(model)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda model: model.lm_head.weight.data.mul_(0.5), "lm_head.weight has been written to"),
        (
            lambda model: model.lm_head.requires_grad_(False),
            "model.lm_head.weight.requires_grad in on_step_end",
        ),
        (lambda model: setattr(model.model.norm, "variance_epsilon", 1), "norm.variance_epsilon"),
        (lambda model: model.references[0].weight.data.mul_(0.5), "Changes has changed ref_model.weight"),
    ],
    ids=["write", "freeze", "setting", "reference"],
)
def test_a_callback_that_changes_a_model_on_the_main_worker_only_is_refused(make_job, change, message):
    job = make_job({})
    job.daemon("--workers=2")
    main, other = (trainer(job.dir, SGD | {"max_steps": 3}, callbacks=[Changes(c)]) for c in (change, id))
    main.ref_model = torch.nn.Linear(2, 2)
    main.model.references = [main.ref_model]

    def refused():
        with pytest.raises(DsparamError, match=message):
            main.train()

    together([(refused,), (other.train,)])


def test_a_stream_is_cut_by_tokens_and_resumes_at_its_place(make_job):
    job = make_job({})
    options = SGD | {"max_steps": 9, "save_strategy": "steps", "save_steps": 5}
    daemon = job.daemon()
    with pytest.raises(InterruptedError):
        trainer(job.dir, options, data=Stream(), cap=24, name="w0", callbacks=[Crash()]).train()
    daemon.kill()
    daemon.wait()
    (main,) = run(job, options, caps=[24], data=Stream(), resume=True)
    steps = batch_by_size([len(sample["input_ids"]) for sample in TEXTS], 24)[:9]
    assert distance(main.model, stock(job, options, steps=steps).model) < 1e-5


@pytest.mark.parametrize("error", [-2, 2])
def test_under_a_token_budget_epochs_are_whole_whatever_the_estimate(make_job, monkeypatch, error):
    count = _plan._steps_under_budget
    monkeypatch.setattr(_plan, "_steps_under_budget", lambda *args: count(*args) + error)
    job = make_job({"dsparam": {"log_samples": True, "train_batch_tokens": 50}})
    options = SGD | {"num_train_epochs": 3, "save_strategy": "steps", "save_steps": 100}
    main, _ = run(job, options, callbacks=[Events()])
    assert sorted(i for ids in job.sample_ids for i in ids) == sorted([*range(36)] * 3)
    assert [event for event in events(main) if isinstance(event, str)] == ["epoch 1", "epoch 2", "epoch 3"]
    estimate = round(0.1 / (0.1 - job.steps[1]["lr"]))  # The rate falls in a line, to 0 at that step.
    assert estimate == len(job.steps) + 3 * error
    assert os.listdir(job.home / "out") == [f"checkpoint-{len(job.steps)}"]


AUTO = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"
        ),
    },
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


def test_the_arguments_fill_in_a_deepspeed_config(make_job):
    job = make_job(AUTO | LOGGED)
    options = ADAMW | {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    main, _ = run(job, options | {"num_train_epochs": 1.5}, caps=(None, None))
    rates = [0, 0, 0.01, *(0.01 * (8 - done) / 6 for done in range(2, 7))]
    assert [step["lr"] for step in job.steps] == pytest.approx(rates)
    assert job.steps[0]["samples"] == 8 and job.steps[0]["micro_steps"] >= 4

    class Rates(hf.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            for group in optimizer.param_groups:
                group["lr"] = rates[state.global_step]

    assert distance(main.model, stock(job, options, callbacks=[Rates()]).model) < 1e-5


def test_the_config_chooses_what_the_arguments_leave_open(make_job):
    ours = {"log_samples": True, "shuffle": False, "seed": 1, "epochs": 2, "drop_last": True}
    job = make_job({"optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.9}}, "dsparam": ours})
    options = {"learning_rate": 0.1, "num_train_epochs": 3}  # That is the default.
    main, _ = run(job, options)
    assert job.sample_ids == [list(range(first, first + 8)) for first in range(0, 32, 8)] * 2
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    expected = stock(job, options, lambda: model, optimizers=(optimizer, None))
    assert distance(main.model, expected.model) < 1e-5


@pytest.mark.parametrize(
    "config, options, name",
    [
        ({"optimizer": {"type": "AdamW"}}, {"optim": "sgd"}, "optimizer.type"),
        ({"dsparam": {"epochs": 5}}, {}, "dsparam.epochs"),
        ({"gradient_clipping": 0.25}, {}, "gradient_clipping"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, {}, "optimizer.params.lr"),
        (AUTO, {"lr_scheduler_type": "cosine"}, "lr_scheduler_type"),
        ({}, {"ignore_data_skip": True}, "ignore_data_skip"),
        *([] if IS_4 else [({}, {"train_sampling_strategy": "batch_rebalance"}, "train_sampling_strategy")]),
        ({}, {"optim": "adafactor"}, "Adafactor"),
        ({}, {"resume_from_checkpoint": "elsewhere"}, "resume_from_checkpoint"),
    ],
)
def test_a_conflict_or_an_impossible_argument_fails_by_name(make_job, config, options, name):
    job = make_job(config)
    job.daemon()
    with pytest.raises((ValueError, DsparamError), match=name):
        trainer(job.dir, options).train()


def test_the_size_of_a_step_is_checked_only_once_the_head_has_settled_it(make_job, monkeypatch):
    job, status = make_job({}), Connection.status
    job.daemon()
    one = trainer(job.dir, {"max_steps": 1})

    def slow_to_settle(connection):
        return status(connection) | {"quota_planned": 7 if one.engine and one.engine.indices else 1}

    monkeypatch.setattr(Connection, "status", slow_to_settle)
    with pytest.raises(ValueError, match="steps are of 7 samples"):
        one.train()


def test_code_that_would_never_run_is_refused(make_job):
    class Peek(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__): ...

    job = make_job({})
    job.daemon()
    with pytest.raises(ValueError, match=r"Peek\.on_pre_optimizer_step.*dsparam\.update"):
        trainer(job.dir, {}, callbacks=[Peek()]).train()


@pytest.mark.parametrize(
    "version, names, message",
    [
        ("4.56.2", "train", r"4\.57 to 5\.27, and this is 4\.56\.2$"),
        ("6.0.0", "train _gone", "6.0.0, which has no _gone"),
    ],
)
def test_a_version_that_cannot_work_is_named(version, names, message):
    require_names("transformers", "6.0.0", "4.57", "5.27", {hf.Trainer: "train"})
    with pytest.raises(DsparamError, match=message):
        require_names("transformers", version, "4.57", "5.27", {hf.Trainer: names})


def test_workers_get_different_seeds(make_job, monkeypatch):
    seeds = []
    monkeypatch.setattr("dsparam.hf._daemons_loop.set_seed", seeds.append)
    run(make_job({}), {"max_steps": 1})
    assert len(set(seeds)) == 2


def run_example(make_job, example, settings, *options):
    job = make_job(example.with_suffix(".json").read_text())
    options = [
        "--output_dir",
        job.home / "out",
        "--use_cpu",
        "--disable_tqdm=true",
        "--max_steps=2",
        *options,
    ]
    return job, job.dsrun("--workers=1", *settings, "--", sys.executable, f"{example}.py", *options).exits(0)


@pytest.mark.heavy
@pytest.mark.parametrize("examples", example_dirs("t5_pairs"))
def test_the_t5_example(make_job, examples):
    if not Path("/usr/share/locale/de/LC_MESSAGES/coreutils.mo").exists():
        lacking("the German catalog of Debian's package coreutils")
    small = ["--held_out=2", "--generation_max_length=8", "--optim=sgd", "--save_strategy=no"]
    job, dsrun = run_example(make_job, examples / "t5_pairs", ["--set=dsparam.train_batch_tokens=64"], *small)
    assert len(job.steps) == 2 and "eval_words_found" in dsrun.out + dsrun.log
    # The pairs are translations: a model that guessed would have a loss of 10.
    assert all(step["tokens"] <= 64 and step["loss"] < 5 for step in job.steps)


@pytest.mark.heavy
@pytest.mark.parametrize("examples", example_dirs("lora"))
def test_the_lora_example(make_job, examples):
    fortunes()
    job, _ = run_example(make_job, examples / "lora", [], "--per_device_train_batch_size=2")
    adapter = load_file(job.home / "out/adapter_model.safetensors")
    assert len(job.steps) == 2 and len(job.weights) == len(adapter) == 12
    assert all(tensor.any() for tensor in adapter.values())  # Half of them began as zeros.


class Regressor(torch.nn.Module):
    """Its samples have no length, and even its evaluation draws random numbers."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.line = torch.nn.Linear(4, 1)

    def forward(self, values, labels):
        return {"loss": (self.line(torch.dropout(values, 0.5, True))[:, 0] - labels).square().mean()}


def regresses(job_dir, batch_size):
    data = [{"values": torch.arange(4.0) / (i + 1), "labels": float(i % 3)} for i in range(20)]
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    options = plateau | {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    args = arguments(job_dir.parent / "out", **SGD | options, per_device_train_batch_size=batch_size)
    one = Trainer(Regressor(), args, None, data, data, connection=Connection(job_dir))
    one.train()
    if one.is_world_process_zero():
        (job_dir / "scores").write_text(json.dumps(logged(one.state.log_history, "eval_loss")))


def test_a_reproducible_job_with_dropout_and_samples_of_no_length(make_job):
    config = {"train_batch_size": 8, "dsparam": {"reproducible": True, "max_tokens": 3}}
    alone, pair = make_job(config), make_job(config)
    started = [pair.fork(regresses, pair.dir, 5), alone.daemon(), pair.daemon("--workers=2")]
    for job in (alone, pair):
        regresses(job.dir, 3)
    for process in started:
        process.exits(0)
    assert [step["micro_steps"] for step in pair.steps] == [3, 3, 2] * 2
    for name in ("scores", "model/model.safetensors"):
        assert (alone.dir / name).read_bytes() == (pair.dir / name).read_bytes()


@pytest.mark.parametrize("config", [{"train_batch_size": 8}, {}])
def test_a_quota_that_an_operator_has_set_is_no_conflict(make_job, config):
    job = make_job(config)
    daemon = job.listening()
    job.dsctl("pause").exits(0)

    class Operator(hf.TrainerCallback):
        def on_train_begin(self, *_, **__):
            job.dsctl("set", "quota", "5").exits(0)
            job.dsctl("resume").exits(0)

    trainer(job.dir, {"max_steps": 2}, callbacks=[Operator()]).train()
    daemon.exits(0)
    assert [step["samples"] for step in job.steps] == [5, 5]
