"""DsparamStrategy, against one stock Lightning process."""

import importlib
import json
import os
import random
import signal
import sys

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import toy
from dsparam import DsparamError
from dsparam.lightning import DsparamStrategy
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from releases import example_dirs
from rig import wait_until
from scripted import together
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
STEPS_OF_8 = {"train_batch_size": 8, "dsparam": {"log_samples": True}}


@pytest.fixture(autouse=True)
def keep_rank(monkeypatch):
    monkeypatch.setattr(rank_zero_only, "rank", 0)


def adamw_one_cycle(module):
    optimizer = torch.optim.AdamW(module.parameters(), 0.01, weight_decay=0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, module.trainer.estimated_stepping_batches)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def sgd_by_epoch(module):
    optimizer = toy.sgd(module)
    return [optimizer], [lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3)]


def cycles_momentum_by_epoch(module):
    optimizer = toy.sgd(module)
    return [optimizer], [lr_scheduler.OneCycleLR(optimizer, 0.1, 9)]


def sgd_on_plateau(module):
    optimizer = toy.sgd(module)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "score"}}


class Module(pl.LightningModule):
    def __init__(self, optimize=toy.sgd, weighted=True):
        super().__init__()
        self.net, self.optimize, self.weighted = toy.Model(), optimize, weighted
        self.epochs, self.validations = [], []

    def configure_optimizers(self):
        return self.optimize(self)

    def training_step(self, tokens):
        loss = self.net(tokens)
        self.log("own", loss)
        return {"loss": loss, "weight": toy.targets(tokens)} if self.weighted else loss

    def on_train_epoch_end(self):
        self.epochs.append((self.current_epoch, self.global_step))


class Validated(Module):
    def validation_step(self, tokens):
        self.validations.append((self.global_step, self.net(tokens).item()))
        self.log("score", [5.0, 3.0, 4.0, 2.0, 6.0, 7.0, 1.0][self.current_epoch])

    def val_dataloader(self):
        return loader(40)


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return map(toy.batch_of, self.batches)


class Lines(Logger):
    name, version = "lines", 0

    def __init__(self):
        self.lines = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.lines.append((step, metrics))

    def of(self, key):
        return [(step, metrics[key]) for step, metrics in self.lines if key in metrics]


def loader(size, data=toy.DATA, **options):
    return DataLoader(data, size, collate_fn=toy.collate, **options)


def stream(batches):
    return DataLoader(Stream(batches), batch_size=None)


def stock(**options):
    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps")
    defaults = dict.fromkeys(quiet, False) | {"enable_checkpointing": "callbacks" in options}
    return pl.Trainer(**{"accelerator": "cpu"} | defaults | options)


def worker(job, strategy=None, **options):
    return stock(strategy=DsparamStrategy(job_dir=job.dir, **strategy or {}), **options)


def replay(job, module, **options):
    """Trains with stock Lightning on the job's steps, each as one batch."""

    class Steps:
        def __len__(self):
            return sum(step["epoch"] == 0 for step in job.steps)

        def __iter__(self):
            ids = [step["sample_ids"] for step in job.steps]
            return map(toy.batch_of, ids[len(module.epochs) * len(self) :][: len(self)])

    stock(**options).fit(module, Steps())
    return module


def distance(got, want):
    return toy.distance(toy.flat(got), [toy.flat(toy.Model()), toy.flat(want)])


@pytest.mark.parametrize("optimize, clip", [(toy.sgd, None), (adamw_one_cycle, 0.3)], ids=["sgd", "adamw"])
def test_two_unequal_workers_equal_one_stock_process(make_job, optimize, clip, record_property):
    job, options = make_job(STEPS_OF_8), {"max_steps": 18, "max_epochs": 4, "gradient_clip_val": clip}
    daemon = job.daemon("--workers=2")
    modules = [Module(optimize), Module(optimize)]
    trainers = [worker(job, {"lengths": toy.LENGTHS, "max_tokens": cap}, **options) for cap in (8, 30)]
    loaders = [loader(2, shuffle=True), loader(5, shuffle=True)]
    together([(t.fit, m, data) for t, m, data in zip(trainers, modules, loaders, strict=True)])
    daemon.exits(0)
    want = replay(job, Module(optimize), **options)
    record_property("distance", distance(modules[0], want))
    assert all(trainer.strategy.engine.micro_steps for trainer in trainers)
    assert sorted(job.sample_ids[0]) != list(range(8))
    for trainer, module in zip(trainers, modules, strict=True):
        assert distance(module, want) < 1e-5 and trainer.global_step == 18 and module.epochs == want.epochs


def fit_on_a_gpu(job_dir, name, precision):
    module, options = Validated(), {"accelerator": "cuda", "devices": 1, "precision": precision}
    trainer = stock(strategy=DsparamStrategy(job_dir=job_dir), max_epochs=2, **options)
    trainer.fit(module, loader(2, shuffle=True))
    assert trainer.strategy.engine.device.type == "cuda"
    torch.save(module.state_dict(), job_dir.parent / name)


@pytest.mark.pytorch_on_gpu
@pytest.mark.sample("32-true-0-1e-05")
@pytest.mark.parametrize(
    "precision, least, most", [("32-true", 0, 1e-5), ("bf16-mixed", 1e-5, 0.05), ("16-mixed", 1e-5, 0.05)]
)
def test_two_workers_on_a_gpu_equal_one_stock_process_on_the_cpu(make_job, precision, least, most):
    job = make_job(STEPS_OF_8 | {"fp16": {"enabled": "auto", "initial_scale_power": 8}})
    daemon = job.daemon("--workers=2", "--device=cuda")
    for process in [*(job.fork(fit_on_a_gpu, job.dir, name, precision) for name in "ab"), daemon]:
        process.exits(0)
    want, got = replay(job, Module(), max_epochs=2), Module()
    for name in "ab":
        got.load_state_dict(torch.load(job.home / name, map_location="cpu"))
        assert least <= distance(got, want) < most


@pytest.mark.parametrize("optimize", [sgd_by_epoch, cycles_momentum_by_epoch, adamw_one_cycle])
def test_with_an_empty_config_the_strategy_changes_nothing(make_job, optimize):
    job, data = make_job({}), [tokens[:2] for tokens in toy.DATA[:20]]
    job.daemon()
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "val_check_interval": 4, "log_every_n_steps": 2}
    modules, logs = [Validated(optimize, weighted=False) for _ in range(2)], [Lines(), Lines()]
    worker(job, logger=logs[0], **options).fit(modules[0], loader(4, data[:16]))
    stock(logger=logs[1], **options).fit(modules[1], loader(4, data[:16]))
    assert distance(*modules) < 1e-5 and modules[0].epochs == modules[1].epochs == [(0, 2), (1, 4), (2, 6)]
    assert logs[0].of("score") == logs[1].of("score") != []
    assert [step for step, _ in logs[0].of("own")] == [step for step, _ in logs[1].of("own")] == [1, 3, 5]


@pytest.mark.parametrize("drop_last, steps", [(False, 8), (True, 6)])
def test_by_default_a_step_is_as_large_as_under_ddp_and_the_estimate_knows(make_job, drop_last, steps):
    job, modules = make_job({}), [Validated(adamw_one_cycle) for _ in range(2)]
    job.daemon("--workers=2")
    trainers = [worker(job, max_epochs=2, accumulate_grad_batches=2) for _ in modules]
    together([(t.fit, m, loader(3, drop_last=drop_last)) for t, m in zip(trainers, modules, strict=True)])
    assert job.steps[0]["samples"] == 12 and len(job.steps) == steps == trainers[0].estimated_stepping_batches
    assert [step for module in modules for step, _ in module.validations] == [steps // 2, steps]


def test_workers_with_one_seed_draw_different_numbers(make_job):
    class Draws(Module):
        def on_train_start(self):
            draws.append((random.random(), np.random.random(), torch.rand(1).item()))

    job, draws = make_job(STEPS_OF_8), []
    for steps in (1, 2):  # The second takes the first one's place, as a replacement would.
        daemon = job.listening(f"--set=dsparam.max_steps={steps}")
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        worker(job).fit(Draws(), loader(8))
        daemon.exits(0)
    assert all(first != second for first, second in zip(*draws, strict=True))


def is_killed(job_dir):
    class Doomed(Module):
        def on_train_batch_end(self, *_):
            if self.global_step == 7:  # It has run a quarter of step 8.
                print("stuck", flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)

    stock(strategy=DsparamStrategy(job_dir=job_dir), max_epochs=4).fit(Doomed(sgd_by_epoch), loader(2))


def test_the_main_worker_is_killed_in_mid_step_and_a_late_joiner_goes_on_from_its_epoch(make_job):
    job = make_job(STEPS_OF_8)
    daemon = job.daemon()
    first = job.fork(is_killed, job.dir)
    wait_until(lambda: "stuck" in first.out or first.poll() is not None, "step 8")
    with pytest.raises(MisconfigurationException, match="epochs is 4 in this job"):
        worker(job, max_epochs=5).fit(Module(sgd_by_epoch), loader(8))

    class Successor(Module):
        def on_train_start(self):
            assert (self.current_epoch, self.global_step, self.trainer.is_global_zero) == (1, 7, False)
            first.kill()

    module, log = Successor(sgd_by_epoch), Lines()
    worker(job, max_epochs=4, logger=log, log_every_n_steps=1).fit(module, loader(3, num_workers=1))
    daemon.exits(0)
    assert distance(module, replay(job, Module(sgd_by_epoch), max_epochs=4)) < 1e-5
    assert module.epochs == [(1, 10), (2, 15), (3, 20)] and log.of("dsparam/loss")[-1][0] == 19


def test_a_successor_deals_with_the_epochs_end_at_which_the_main_worker_failed(make_job):
    class Fragile(Validated):
        def on_validation_start(self):
            if self.current_epoch == 2 and not failed:
                failed.append(self)
                raise OSError

    def fit(module):
        try:
            worker(job, max_epochs=5).fit(module, loader(4))
        except OSError:
            assert failed == [module]

    job, failed, modules = make_job(STEPS_OF_8), [], [Fragile(sgd_on_plateau) for _ in range(2)]
    job.daemon("--workers=2")
    together([(fit, module) for module in modules])
    modules.remove(failed[0])
    assert [step for step, _ in modules[0].validations] == [15, 20, 25]
    assert [step["lr"] for step in job.steps] == [0.1] * 15 + [0.05] * 10


def freezes_and_rejoins(job_dir):
    class Freezes(Module):
        def on_train_batch_end(self, *_):
            if not ranks:
                print("stuck", flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)
            ranks[self.current_epoch] = rank_zero_only.rank

    module, log, ranks = Freezes(), Lines(), {}
    trainer = stock(strategy=DsparamStrategy(job_dir=job_dir), max_epochs=6, logger=log)
    trainer.fit(module, loader(1))
    ended = [epoch for epoch, _ in module.epochs]
    assert max(ranks) >= 2 and ended == sorted(set(ended)), ended
    assert (ranks[0], ranks[max(ranks)]) == (0, 1) and log not in trainer.loggers


def test_a_main_worker_that_rejoins_as_another_ends_each_epoch_once(make_job):
    job = make_job({"train_batch_size": 8, "dsparam": {"worker_timeout_s": 2}})
    daemon = job.daemon()
    first = job.fork(freezes_and_rejoins, job.dir)
    wait_until(lambda: "stuck" in first.out or first.poll() is not None, "the first batch")

    class Successor(Module):
        def on_train_epoch_end(self):
            super().on_train_epoch_end()
            if self.current_epoch == 1:
                job.kill(first.pid, signal.SIGCONT)
                job.status_when(lambda status: len(status["workers"]) == 2)

    worker(job, max_epochs=6).fit(module := Successor(), loader(1))
    first.exits(0)
    daemon.exits(0)
    assert [epoch for epoch, _ in module.epochs] == list(range(6))


def test_a_stopped_job_resumes_in_its_epoch_with_its_schedule(make_job):
    class Stops(Module):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 7

    job = make_job(STEPS_OF_8)
    for module, steps in ((Stops(sgd_by_epoch), 7), (Module(sgd_by_epoch), 15)):
        daemon = job.listening()
        worker(job, max_epochs=3).fit(module, loader(8))
        assert daemon.exits(0) and len(job.steps) == steps
    assert module.epochs == [(1, 10), (2, 15)]
    assert distance(module, replay(job, Module(sgd_by_epoch), max_epochs=3)) < 1e-5


def test_workers_without_a_batch_in_an_epoch_hang_nobody(make_job):
    job, modules = make_job({}), [Validated() for _ in range(3)]
    job.daemon("--workers=3")
    together([(worker(job, max_epochs=3).fit, module, loader(1, toy.DATA[:1])) for module in modules])
    assert sorted([step for step, _ in module.validations] for module in modules) == [[], [], [1, 2, 3]]
    assert all(module.epochs[-1] == (2, 3) for module in modules)


def test_streams_of_unequal_length_with_batches_of_any_size(make_job, record_property):
    job, modules = make_job({}), [Validated() for _ in range(3)]
    daemon = job.daemon("--workers=3")
    streams = [[[0], [1, 2, 3], [4, 5], [6], [7, 8, 9, 10]], [[11, 12, 13, 14, 15], [16]], []]
    together([(worker(job, max_epochs=1).fit, m, stream(s)) for m, s in zip(modules, streams, strict=True)])
    daemon.exits(0)
    steps, want = [[i for s in streams if n < len(s) for i in s[n]] for n in range(5)], Validated()
    stock(max_epochs=1).fit(want, stream(steps))
    record_property("distance", distance(modules[0], want))
    assert [step["samples"] for step in job.steps] == [6, 4, 2, 1, 4]
    assert all(distance(module, want) < 1e-5 for module in modules)
    assert [one for module in modules for one in module.validations] == [pytest.approx(want.validations[0])]


def test_a_stream_with_a_state_dict_resumes_where_it_was(make_job):
    class Resumable(IterableDataset):
        position = 0

        def __iter__(self):
            while self.position < 6:
                self.position += 1
                yield toy.batch_of(range(self.position))

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    job = make_job({})
    for steps in (2, 5):
        daemon = job.listening(f"--set=dsparam.max_steps={steps}")
        worker(job).fit(Module(), DataLoader(Resumable(), batch_size=None))
        daemon.exits(0)
    assert [step["samples"] for step in job.steps] == [1, 2, 3, 4, 5]


def test_logging_batch_size_changes_the_logged_throughput_and_nothing_else(make_job):
    batches, results = [[0], [1, 2, 3], [4, 5], [6]], []
    for size, counted in (("auto", [4, 3, 4, 3]), (100, [200] * 4)):
        job, module, log = make_job({}), Module(sgd_by_epoch, weighted=False), Lines()
        job.daemon()
        options = {"max_epochs": 2, "accumulate_grad_batches": 2, "logger": log, "log_every_n_steps": 1}
        worker(job, {"logging_batch_size_per_gpu": size}, **options).fit(module, stream(batches))
        rates = [metrics.pop("dsparam/samples_per_second") for _, metrics in log.lines]
        assert [r * step["seconds"] for r, step in zip(rates, job.steps, strict=True)] == pytest.approx(
            counted
        )
        assert [(step["weight"], step["lr"]) for step in job.steps[1:3]] == [(3, 0.025), (4, 0.05)]
        results.append((toy.flat(module).tolist(), log.lines))
    assert results[0] == results[1]


def test_validation_plateau_early_stopping_and_checkpoints_are_as_in_stock_lightning(make_job, tmp_path):
    def options(name):
        best = ModelCheckpoint(tmp_path / name, monitor="score", save_top_k=2)
        regular = ModelCheckpoint(tmp_path / name, "{step}", every_n_train_steps=7, save_top_k=-1)
        stopping = EarlyStopping("score", patience=2)
        return {"max_epochs": 9, "callbacks": [best, regular, stopping], "logger": Lines()}

    job, modules = make_job(STEPS_OF_8), [Validated(sgd_on_plateau) for _ in range(2)]
    daemon = job.daemon("--workers=2")
    settings = [options("ours"), options("ours")]
    trainers = [worker(job, **one) for one in settings]
    together([(trainers[i].fit, modules[i], loader(size)) for i, size in enumerate((1, 4))])
    daemon.exits(0)
    theirs = options("theirs")
    want = replay(job, Validated(sgd_on_plateau), **theirs)
    main = [trainer.is_global_zero for trainer in trainers].index(True)
    assert len(job.steps) == 30 and job.steps[-1]["lr"] == 0.025
    assert all(distance(module, want) < 1e-5 for module in modules)
    assert modules[main].validations == [pytest.approx(one) for one in want.validations]
    assert settings[main]["logger"].of("score") == theirs["logger"].of("score")
    assert not modules[1 - main].validations and not settings[1 - main]["logger"].lines
    assert all(t.checkpoint_callback.best_model_path.endswith("epoch=3-step=20.ckpt") for t in trainers)
    names = sorted(os.listdir(tmp_path / "theirs"))
    assert sorted(os.listdir(tmp_path / "ours")) == names and len(names) == 6
    for name in names:
        got, expected = (Module.load_from_checkpoint(tmp_path / side / name) for side in ("ours", "theirs"))
        assert distance(got, expected) < 1e-5


def test_the_configs_limit_reaches_a_trainer_that_has_none(make_job):
    job = make_job({"dsparam": {"max_steps": 7}})
    job.daemon()
    (trainer := worker(job)).fit(Module(adamw_one_cycle), loader(8))
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.total_steps == 7


def test_a_loaders_default_order_yields_to_the_config(make_job):
    job = make_job({"dsparam": {"shuffle": True, "log_samples": True}})
    job.daemon()
    worker(job, max_steps=1).fit(Module(), loader(8))
    assert sorted(job.sample_ids[0]) != list(range(8))


def test_a_script_may_use_the_package_pytorch_lightning(make_job, monkeypatch):
    monkeypatch.setattr("dsparam.lightning", sys.modules["dsparam.lightning"])  # To be put back.
    for name in [name for name in sys.modules if name.startswith("dsparam.lightning")]:
        monkeypatch.delitem(sys.modules, name)
    standalone = importlib.import_module("pytorch_lightning")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "lightning.pytorch")
        strategy = importlib.import_module("dsparam.lightning").DsparamStrategy

    class Old(standalone.LightningModule):
        configure_optimizers = toy.sgd

        def training_step(self, tokens):
            return self.net(tokens)

    job, module = make_job({}), Old()
    job.daemon()
    module.net = toy.Model()
    standalone.Trainer(
        strategy=strategy(job_dir=job.dir), accelerator="cpu", barebones=True, max_steps=2
    ).fit(module, loader(8))
    assert len(job.steps) == 2


def test_the_trainers_precision_is_used_and_fills_auto(make_job):
    class Probe(Module):
        def training_step(self, tokens):
            assert self.net.mix(torch.ones(6)).dtype == torch.bfloat16
            return super().training_step(tokens)

    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    job = make_job(dict.fromkeys((*keys, "gradient_clipping"), "auto") | {"bf16": {"enabled": "auto"}})
    job.daemon()
    worker(job, precision="bf16-mixed", max_steps=2, accumulate_grad_batches=3).fit(Probe(), loader(2))
    assert [step["samples"] for step in job.steps] == [6, 6]


@pytest.mark.parametrize(
    "config, options, key",
    [
        ({"dsparam": {"max_steps": 3}}, {"max_steps": 4}, "dsparam.max_steps"),
        ({"dsparam": {"epochs": 3}}, {"max_epochs": 4}, "dsparam.epochs"),
        ({"gradient_clipping": 1}, {"gradient_clip_val": 2}, "gradient_clipping"),
        ({"gradient_accumulation_steps": 3}, {"accumulate_grad_batches": 2}, "gradient_accumulation_steps"),
        ({"bf16": {"enabled": True}}, {}, "bf16.enabled"),
        ({"dsparam": {"train_batch_tokens": 50}}, {}, "train_batch_tokens without lengths"),
        (
            {"dsparam": {"train_batch_tokens": 50}},
            {"max_epochs": 2, "strategy": {"lengths": toy.LENGTHS}},
            "estimated_stepping_batches",
        ),
    ],
)
def test_a_conflict_with_the_config_fails_by_name(make_job, config, options, key):
    job = make_job(config)
    job.daemon()
    with pytest.raises((DsparamError, MisconfigurationException), match=key):
        worker(job, **options).fit(Module(adamw_one_cycle if "estimated" in key else toy.sgd), loader(2))


class Manual(Module):
    automatic_optimization = False


class Clips(Module):
    def on_before_optimizer_step(self, optimizer):
        pass


@pytest.mark.parametrize(
    "name, change",
    [
        ("manual optimization", {"module": Manual()}),
        ("multiple optimizers", {"module": Module(lambda m: [toy.sgd(m), toy.sgd(m)])}),
        ("RMSprop", {"module": Module(lambda m: torch.optim.RMSprop(m.parameters()))}),
        ("Clips.on_before_optimizer_step", {"module": Clips()}),
        ("gradient_clip_algorithm", {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}),
        ("precision=64", {"precision": 64}),
        ("devices=2", {"devices": 2}),
        ("sync_batchnorm", {"sync_batchnorm": True}),
        ("limit_train_batches", {"limit_train_batches": 1}),
        ("val_check_interval=0.5", {"val_check_interval": 0.5}),
        ("GradientAccumulationScheduler", {"callbacks": [GradientAccumulationScheduler({0: 2})]}),
        ("WeightedRandomSampler", {"data": loader(2, sampler=WeightedRandomSampler([1] * 40, 40))}),
        ("batch_sampler", {"data": loader(1, batch_sampler=[[0, 1]])}),
        ("a list as training data", {"data": [loader(2), loader(2)]}),
        ("max_tokens without lengths", {"strategy": {"max_tokens": 9}}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make_job, name, change):
    options = {"module": Module(), "data": loader(2), "max_steps": 1} | change
    module, data = options.pop("module"), options.pop("data")
    job = make_job({})
    job.daemon()
    with pytest.raises((MisconfigurationException, ValueError, RuntimeError), match=name):
        worker(job, **options).fit(module, data)


@pytest.mark.heavy
@pytest.mark.parametrize("examples", example_dirs("lightning_stream"))
def test_the_example(make_job, examples):
    example = examples / "lightning_stream.py"
    job = make_job(json.loads(example.with_suffix(".json").read_text()))
    job.dsrun("--workers=1", "--", sys.executable, example, "--steps=40", cwd=job.home).exits(0)
    assert len(job.steps) == 40 and job.steps[-1]["loss"] < job.steps[0]["loss"] / 2
    assert "dsparam/samples_per_second" in next(job.home.glob("lightning_logs/*/metrics.csv")).read_text()


def fits_with_dropout(job_dir, loaders=0):
    class Noisy(Module):
        def validation_step(self, tokens):
            self.log("score", score := self.net(tokens))
            with (job_dir / "scores").open("a") as scores:
                print(score.item(), file=scores)

    module = Noisy(sgd_on_plateau)
    module.net.embed.register_forward_hook(lambda _, __, output: torch.dropout(output, 0.3, True))
    trainer = stock(strategy=DsparamStrategy(job_dir=job_dir, lengths=toy.LENGTHS), max_epochs=3)
    trainer.fit(module, loader(16, shuffle=True, num_workers=loaders), loader(40))


def test_a_reproducible_job_with_dropout_even_in_the_validation_that_steers_it(make_job):
    config = {"train_batch_size": 8, "dsparam": {"reproducible": True, "max_tokens": 16}}
    alone, pair = make_job(config), make_job(config)
    started = [pair.fork(fits_with_dropout, pair.dir, 1), alone.daemon(), pair.daemon("--workers=2")]
    for job in (alone, pair):
        fits_with_dropout(job.dir)
    for process in started:
        process.exits(0)
    for name in ("scores", "model/model.safetensors"):
        assert (alone.dir / name).read_bytes() == (pair.dir / name).read_bytes()


def test_a_late_joiner_s_estimate_ignores_a_quota_that_an_operator_has_set(make_job):
    job = make_job(STEPS_OF_8)
    job.listening()
    job.dsctl("pause").exits(0)

    class Estimator(Module):
        def configure_optimizers(self):
            sys.exit(f"{self.trainer.estimated_stepping_batches} steps")

    class First(Module):
        def on_train_start(self):
            job.dsctl("set", "quota", "4").exits(0)
            worker(job, max_epochs=2).fit(Estimator(), loader(2))

    with pytest.raises(SystemExit, match=r"^10 steps"):
        worker(job, max_epochs=2).fit(First(), loader(2))
