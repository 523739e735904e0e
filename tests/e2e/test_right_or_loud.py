"""A script's habits when the daemons make the update. Each gives what the same script gives in one plain
PyTorch process, or is refused by name."""

import copy
import itertools
import sys
import threading
from functools import partial

import dsparam
import pytest
import torch
from rig import wait_until
from scripted import together
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adagrad, AdamW, lr_scheduler
from torch.utils.data import TensorDataset

STEP, STEPS = 8, 6
X = torch.randn(STEP * STEPS, 4, generator=torch.Generator().manual_seed(1))
DATA = TensorDataset(X, X[:, :2].sin() * 3)
LEASED = {"train_batch_size": STEP, "gradient_clipping": 0, "dsparam": {"shuffle": False}}
STREAMED = {"gradient_accumulation_steps": 2, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}


def seeded(model):
    dice = torch.Generator().manual_seed(0)
    for p in model.parameters():
        p.data.copy_(torch.rand(p.shape, generator=dice) - 0.5)
    return model


def mlp(width=6):
    return seeded(nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2)))


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


class Plain:
    """The engine's calls in ordinary PyTorch. A step is one batch."""

    is_main, worker_index = True, 0

    def __init__(self, optimizer, scheduler):
        self.optimizer, self.scheduler, self.global_steps, self.callbacks = optimizer, scheduler, 0, []
        self.on_step = self.callbacks.append

    def backward(self, loss, weight=None, **options):
        loss.backward(**options)

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        self.global_steps += 1
        for callback in self.callbacks:
            callback({"step": self.global_steps})

    def finish(self):
        pass


class Habit:
    """A script. Its parts are given to the constructor, and each takes the running script."""

    def __init__(self, **parts):
        vars(self).update(parts)

    make_model, make_optimizer = staticmethod(mlp), partial(SGD, lr=0.1, momentum=0.5)
    make_scheduler = prepare = before = after = callback = staticmethod(lambda _: None)
    steps = range(STEPS)

    @staticmethod
    def learn(run):
        run.engine.backward(mse(run.model, run.batch))

    def begin(self, job, stream=False):
        run = copy.copy(self)
        run.model = self.make_model()
        run.optimizer = self.make_optimizer(run.model.parameters())
        run.scheduler = self.make_scheduler(run.optimizer)
        run.stream, run.plain = stream, not job
        if job:
            run.engine = dsparam.initialize(
                run.model, run.optimizer, run.scheduler, job_dir=job.dir, micro_batch=2
            )
        else:
            run.engine = Plain(run.optimizer, run.scheduler)
        run.engine.on_step(lambda _: run.callback(run))
        return run

    def batches(self):
        if self.plain:
            return (DATA[STEP * i : STEP * (i + 1)] for i in self.steps)
        if self.stream:
            return (DATA[at : at + 2] for at in range(2 * self.engine.worker_index, len(DATA), 4))
        return self.engine.loader(DATA)

    def train(self):
        self.prepare(self)
        for batch in self.batches():
            self.batch = batch
            self.before(self)
            self.learn(self)
            self.engine.step()
            self.after(self)
        self.engine.finish()

    def set(self, **values):
        self.optimizer.param_groups[0].update(values)

    @property
    def step(self):
        return self.engine.global_steps


def assert_as_plain(habit, *runs):
    want = habit.begin(None)
    want.train()
    change = (flat(want.model) - flat(habit.make_model())).norm()
    for run in runs:
        assert (flat(run.model) - flat(want.model)).norm() / change < 1e-4


def run_job(make_job, habit, stream, workers=2, config=None):
    job = make_job((STREAMED if stream else LEASED) | (config or {}))
    job.daemon(f"--workers={workers}")
    runs = [habit.begin(job, stream) for _ in range(workers)]
    failures = []

    def train(run):
        with run.engine:
            try:
                run.train()
            except dsparam.DsparamError as failure:
                failures.append(failure)

    together([(train, run) for run in runs])
    if failures:
        raise failures[0]
    return runs


def warnings_of(caplog):
    return [line for line in caplog.messages if "warning" in line]


# What is right.


def adam_options(run):
    n = run.step
    run.set(lr=0.01 * (n + 1), betas=(0.9 - 0.1 * n, 0.99 - 0.05 * n), eps=10.0**-n, weight_decay=0.1 * n)


def sgd_options(run):
    n = run.step
    run.set(momentum=0.1 * (n + 1), weight_decay=0.05 * n, nesterov=n == 2, dampening=0.3 * (n > 3))


def two_groups(parameters):
    first, *others = parameters
    return SGD([{"params": [first], "lr": 0}, {"params": others}], lr=0.1)


class Decays(lr_scheduler.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = 0.2 * (self.last_epoch % 2)
        return self.base_lrs


def leftover_steps(run):
    run.set(weight_decay=0.1 * run.step)
    if not run.plain:
        run.optimizer.step()
        run.scheduler.step()
        run.optimizer.zero_grad()


def two_losses(run, weighted=False):
    out, weight = run.model(run.batch[0]), len(run.batch[0]) if weighted else None
    run.engine.backward((out - run.batch[1]).square().mean(), weight=weight, retain_graph=True)
    run.engine.backward(out.abs().mean(), weight=weight)


def two_forwards(run):
    run.engine.backward(mse(run.model, run.batch), weight=3 * len(run.batch[0]))
    run.engine.backward(run.model(-run.batch[0]).abs().mean())


def at_other_weights(run):
    """As sharpness-aware minimization does, it undoes its write only up to rounding."""
    run.model(run.batch[0])
    with torch.no_grad():
        run.model[0].weight.add_(0.3)
    Habit.learn(run)
    with torch.no_grad():
        run.model[0].weight.sub_(0.3)


def swaps_weights(run):
    kept = copy.deepcopy(run.model.state_dict())
    run.model.load_state_dict({name: 0 * value for name, value in kept.items()})
    run.model.load_state_dict(kept)


def convolution():
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 3, (2, 1)), nn.Conv2d(3, 2, 1), nn.Flatten()
    model = seeded(nn.Sequential(*layers))
    model[1:3].to(memory_format=torch.channels_last)
    return model


def keeps_strides(run):
    assert [p.stride() for p in run.model.parameters()] == [p.stride() for p in convolution().parameters()]
    assert not run.model[1].weight.is_contiguous()


class Sparse(nn.Embedding):
    def forward(self, x):
        return super().forward((x[:, 0] > 0).long())


def fits_a_probe(run):
    probe = nn.Linear(2, 1)
    optimizer = SGD(probe.parameters(), 0.1)
    for _ in range(2):
        probe(torch.ones(2)).sum().backward()
        optimizer.step()


def wraps_a_layer(run):
    if run.step == 2 and isinstance(run.model[0], nn.Linear):
        run.model[0], run.model[1] = nn.Sequential(run.model[0]), nn.Tanh()


RIGHT = {
    "rate in the loop": Habit(before=lambda run: run.set(lr=0.1 * 0.7**run.step), make_optimizer=AdamW),
    "rate after the step": Habit(after=lambda run: run.set(lr=[0.1, 0.2][run.step % 2])),
    "rate in a tensor": Habit(
        make_optimizer=lambda parameters: SGD(parameters, torch.tensor(1.0)),
        before=lambda run: run.optimizer.param_groups[0]["lr"].fill_(0.1 / (run.step + 1)),
    ),
    "rate before the loop": Habit(prepare=lambda run: run.set(lr=0.03, weight_decay=0.2)),
    "rate of one group": Habit(
        make_optimizer=two_groups, before=lambda run: run.set(lr=0.1 * (run.step > 2))
    ),
    "adam in the loop": Habit(make_optimizer=AdamW, before=adam_options),
    "adam in on_step": Habit(make_optimizer=AdamW, callback=adam_options),
    "sgd in the loop": Habit(before=sgd_options),
    "adagrad in on_step": Habit(make_optimizer=Adagrad, callback=lambda run: run.set(lr_decay=run.step)),
    "scheduled decay": Habit(make_scheduler=Decays),
    "leftover steps": Habit(
        make_scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=30), before=leftover_steps
    ),
    "create_graph": Habit(
        learn=lambda run: run.engine.backward(mse(run.model, run.batch), create_graph=True)
    ),
    "two losses": Habit(learn=two_losses),
    "two losses with weights": Habit(learn=partial(two_losses, weighted=True)),
    "two forward passes": Habit(learn=two_forwards),
    "channels_last": Habit(make_model=convolution, after=keeps_strides),
    "sparse gradients": Habit(make_model=lambda: seeded(Sparse(2, 2, sparse=True)), make_optimizer=SGD),
    "loading before the loop": Habit(prepare=lambda run: run.model[0].weight.data.mul_(2)),
    "a write that changes nothing": Habit(after=lambda run: run.model[0].weight.detach().clamp_(-99, 99)),
    "a write that is undone": Habit(learn=at_other_weights, callback=swaps_weights),
    "freezing": Habit(before=lambda run: run.model[0].requires_grad_(run.step < 3)),
    "an unrelated optimizer": Habit(after=fits_a_probe),
    "wrapping a layer": Habit(before=wraps_a_layer),
}
LOOPS = pytest.mark.parametrize("stream", [False, True], ids=["leased", "stream"])


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:Detected call of")
@LOOPS
@pytest.mark.parametrize("name", RIGHT)
def test_it_is_right(make_job, name, stream):
    assert_as_plain(RIGHT[name], *run_job(make_job, RIGHT[name], stream))


def test_the_last_value_of_a_streams_step_holds(make_job):
    def counter(run):
        run.set(lr=0.01 * (2 * run.step + 2 if run.plain else run.engine.micro_steps + 1))

    habit = Habit(before=counter)
    assert_as_plain(habit, *run_job(make_job, habit, stream=True))


@pytest.mark.parametrize("where", ["before", "callback"])
def test_values_outlive_a_rollback_and_a_resume(make_job, where):
    def change(run):
        if run.step in (1, 2) and (where == "callback" or run.step not in seen or run.plain):
            seen.add(run.step)
            run.set(**({"weight_decay": 0.3}, {"momentum": 0.8, "lr": 0.05})[run.step - 1])

    def crash_once(run):
        if not run.plain and run.step == 4 and len(daemons) == 1:
            job.status_when(lambda status: status["checkpoint"] == 2)
            daemons[0].kill()
            daemons[0].wait()
            daemons.append(job.listening("--set=dsparam.max_steps=5"))

    def save(run):
        if where == "callback":
            change(run)
        if not run.plain and run.step == 2:
            with run.engine.hold():
                pass
            run.engine.checkpoint()

    job, seen = make_job(LEASED), set()
    daemons = [job.listening("--set=dsparam.max_steps=5")]
    habit = Habit(**{where: change} | {"after": crash_once, "callback": save})
    habit.begin(job).train()
    assert "resuming after step 2" in daemons[1].exits(0).log
    job.listening()
    (resumed := Habit().begin(job)).train()
    assert resumed.optimizer.param_groups[0]["weight_decay"] == 0.3
    assert_as_plain(habit, resumed)


def test_a_late_workers_setting_up_and_scheduler_do_not_undo_the_jobs_rate(make_job):
    job = make_job(LEASED | {"train_batch_size": 24, "dsparam": {"epochs": 4}})
    job.daemon()

    def train(run, late):
        run.set(lr=0.08)
        scheduler = lr_scheduler.LambdaLR(run.optimizer, lambda epoch: 0.5**epoch)
        for epoch in run.engine.epochs():
            for batch in run.engine.loader(DATA):
                if not late and epoch == 1 and not joiner.ident:
                    joiner.start()
                    job.status_when(lambda status: len(status["workers"]) == 2)
                run.engine.backward(mse(run.model, batch))
                run.engine.step()
            run.optimizer.step()
            scheduler.step()
        run.engine.finish()

    joiner = threading.Thread(target=lambda: train(Habit().begin(job), True))
    train(Habit().begin(job), False)
    joiner.join()
    assert [step["lr"] for step in job.steps] == [0.08, 0.08, 0.04, 0.04, 0.02, 0.02, 0.01, 0.01]
    assert any(min(step["workers"].values()) > 0 and len(step["workers"]) == 2 for step in job.steps)


class Fails(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(*_):
        raise ArithmeticError


@pytest.mark.parametrize("bad", [0, 2], ids=["first", "later"])
def test_a_backward_pass_that_raises_leaves_nothing_in_the_sum(make_job, bad):
    """The last layer has its gradient by the time that the pass raises."""

    def learn(run):
        x, y = run.batch
        is_bad = (x[:, None] == X[STEP + bad : STEP + bad + 2]).all(2).any(1)
        if run.plain:
            return run.engine.backward(mse(run.model, (x[~is_bad], y[~is_bad])))
        if not is_bad.any():
            return Habit.learn(run)
        with pytest.raises(ArithmeticError):
            run.engine.backward(run.model[2](Fails.apply(run.model[:2](x))).sum())

    habit = Habit(learn=learn)
    assert_as_plain(habit, *run_job(make_job, habit, stream=False, workers=1))


@pytest.mark.parametrize("bad, want", [(0, [0, -0.5, -0.5, -1]), (1, [0, 0, -0.5, -0.5])])
def test_a_stream_that_goes_on_after_a_failed_pass_is_as_after_zero_grad(make_job, bad, want):
    job, model = make_job(STREAMED), nn.Linear(4, 1, bias=False)
    job.daemon()
    nn.init.zeros_(model.weight)
    engine = dsparam.initialize(model, SGD(model.parameters(), 1), job_dir=job.dir)
    for index, row in enumerate(torch.eye(4)):
        failure = Fails.apply(torch.zeros((), requires_grad=True)) if index == bad else 0
        try:
            engine.backward(failure + engine(row[None]).mean())
        except ArithmeticError:
            continue
        engine.step()
    engine.finish()
    assert model.weight.tolist() == [want]


@pytest.mark.heavy
@pytest.mark.parametrize("when", ["before", "after"])
@LOOPS
def test_torch_compile_takes_the_whole_graph(make_job, when, stream):
    def compile_(model):
        torch.compiler.reset()
        return torch.compile(model, backend="aot_eager", fullgraph=True)

    def prepare(run):
        run.fast = compile_(run.model) if when == "after" and not run.plain else run.model

    job = make_job(STREAMED | {"gradient_accumulation_steps": 4} if stream else LEASED)
    job.daemon()
    first = Habit().begin(job)  # It supplies the job's parameters, which the other lacks.
    if stream:
        first.engine.register_state("place", nn.Identity(), per_worker=True)
    else:
        first.batches()
    first.engine.close()
    habit = Habit(prepare=prepare, learn=lambda run: run.engine.backward(mse(run.fast, run.batch)))
    other = copy.copy(habit)
    other.make_model = lambda: (compile_ if when == "before" else lambda model: model)(mlp().apply(spoil))
    run = other.begin(job, stream)
    if stream:
        run.batches = lambda: (DATA[at : at + 2] for at in range(0, len(DATA), 2))
    run.train()
    assert_as_plain(habit, run)


def spoil(module):
    for p in module.parameters(recurse=False):
        p.data.zero_()


def test_a_frozen_copy_that_is_registered_may_change(make_job):
    def average(run):
        run.model[0].weight.data.lerp_(torch.ones(6, 4), 0.1)

    def register(run):
        if not run.plain:
            run.engine.register_state("teacher", run.model[0])

    habit = Habit(make_model=half_frozen, prepare=register, callback=average)
    assert_as_plain(habit, *run_job(make_job, habit, stream=False, workers=1))


def test_a_stream_may_merge_into_its_frozen_layers_before_it_finishes(make_job):
    job = make_job(STREAMED)
    job.daemon()
    run = Habit(make_model=half_frozen).begin(job)
    run.engine.backward(mse(run.model, DATA[:2]))
    run.engine.step()
    run.model[0].weight.add_(1)
    run.engine.finish()
    assert run.engine.finished and len(job.steps) == 1


# What is loud.


def half_frozen(width=6):
    model = mlp(width)
    model[0].requires_grad_(False)
    return model


def last_layer_only(parameters):
    return SGD(list(parameters)[2:], 0.1)


def at_step_2(action):
    done = set()

    def once(run):
        if run.step == 2 and id(run) not in done:
            done.add(id(run))
            with torch.no_grad():
                action(run)

    return once


def steps_another(run):
    run.other = getattr(run, "other", None) or AdamW(run.model[0].parameters())
    run.other.step()


def with_a_critic(run):
    if not hasattr(run, "critic"):
        run.critic = nn.Linear(2, 1)
        run.other = SGD(run.critic.parameters(), 0.1)
    run.engine.backward(run.critic(run.model(run.batch[0])).mean())
    run.other.step()


def add_group(run):
    run.optimizer.add_param_group({"params": run.model[0].parameters()})


WRITTEN, UNFROZEN = r"2\.weight has been written to", r"0\.weight has been unfrozen or added"
LOUD = {
    "clamping": (Habit(after=lambda run: run.model[2].weight.data.clamp_(-0.1, 0.1)), WRITTEN),
    "one write in on_step": (Habit(callback=at_step_2(lambda run: run.model[2].weight.mul_(0.999))), WRITTEN),
    "one element through data": (
        Habit(make_model=partial(mlp, 2000), after=lambda run: run.model[2].weight.data[0, 99:100].add_(1)),
        WRITTEN,
    ),
    "a copied parameter": (
        Habit(make_model=convolution, after=at_step_2(lambda run: run.model[1].weight.data.zero_())),
        r"1\.weight has been written to",
    ),
    "max_norm": (Habit(make_model=lambda: seeded(Sparse(2, 2, max_norm=0.3))), "weight has been written to"),
    "a replaced module": (
        Habit(before=at_step_2(lambda run: run.model.add_module("2", nn.Linear(6, 2)))),
        r"2\.weight has been replaced",
    ),
    "unfreezing": (
        Habit(make_model=half_frozen, before=at_step_2(lambda run: run.model.requires_grad_())),
        UNFROZEN,
    ),
    "add_param_group": (Habit(make_optimizer=last_layer_only, before=at_step_2(add_group)), UNFROZEN),
    "leaving the optimizer": (
        Habit(before=at_step_2(lambda run: run.optimizer.param_groups[0]["params"].pop())),
        r"2\.bias has changed its place",
    ),
    "a second optimizer": (
        Habit(make_optimizer=last_layer_only, after=steps_another),
        r"AdamW, steps 0\.weight",
    ),
    "a second network": (
        Habit(learn=with_a_critic),
        r"SGD, steps a parameter of shape \[1.* outside the model",
    ),
    "a frozen tensor": (
        Habit(make_model=half_frozen, after=lambda run: run.model[0].weight.data.mul_(0.99)),
        r"0\.weight has changed.* lost on resuming",
    ),
    "maximize": (Habit(before=at_step_2(lambda run: run.set(maximize=True))), "maximize of the optimizer's"),
    "a first momentum": (
        Habit(make_optimizer=SGD, before=lambda run: run.set(momentum=0.9)),
        "group 0 is given a momentum",
    ),
    "a rate beside a scheduler": (
        Habit(make_scheduler=Decays, before=lambda run: run.set(lr=0.5)),
        "lr of the optimizer's group 0 is set by the script, and by the lr_scheduler",
    ),
}


@LOOPS
@pytest.mark.parametrize("name", LOUD)
def test_it_is_refused_at_once(make_job, name, stream):
    habit, message = LOUD[name]
    job = make_job(STREAMED if stream else LEASED)
    job.daemon()
    run = habit.begin(job, stream)
    with run.engine, pytest.raises(dsparam.DsparamError, match=message + '.*update="workers"'):
        run.train()
    assert run.step <= 2


def test_a_write_through_data_is_found_when_there_is_no_time_for_digests(make_job, monkeypatch):
    monkeypatch.setattr("dsparam._guard._THOROUGH_START_S", -1e3)
    with pytest.raises(dsparam.DsparamError, match=WRITTEN):
        run_job(make_job, Habit(after=at_step_2(lambda run: run.model[2].weight.data.mul_(2))), False, 1)


def test_a_write_between_joining_and_the_first_batch_is_refused(make_job):
    job = make_job(LEASED)
    job.daemon()
    run = Habit().begin(job)
    batches = run.batches()
    run.model[2].weight.data.mul_(2)
    with run.engine, pytest.raises(dsparam.DsparamError, match=WRITTEN):
        next(batches)


@LOOPS
def test_workers_that_disagree_on_a_value_are_refused(make_job, stream):
    habit = Habit(before=lambda run: run.set(lr=0.1 + run.engine.worker_index))
    with pytest.raises(dsparam.DsparamError, match=r"lr of parameter group 0 is set to both .\.1 and .\.1"):
        run_job(make_job, habit, stream)


# What gets one warning.


def test_a_leftover_scaler_is_switched_off_and_leftover_clipping_is_named(make_job, caplog):
    def learn(run):
        run.engine.backward(run.scaler.scale(mse(run.model, run.batch)))
        if not run.plain:
            run.scaler.unscale_(run.optimizer)
            clip_grad_norm_(run.model.parameters(), 0.1)
            run.scaler.step(run.optimizer)
            run.scaler.update()

    def prepare(run):
        run.scaler = torch.amp.GradScaler("cpu", enabled=not run.plain)

    habit = Habit(prepare=prepare, learn=learn)
    assert_as_plain(habit, *run_job(make_job, habit, stream=False, workers=1))
    scaler, clipping = warnings_of(caplog)
    assert "GradScaler" in scaler and '"fp16"' in scaler and "clip_grad_norm_ does nothing" in clipping


@pytest.mark.parametrize("method", ["unscale_", "step", "update"])
def test_a_scaler_that_has_scaled_nothing_is_switched_off_and_anothers_is_not(make_job, method):
    job, other = make_job(LEASED), mlp()
    job.daemon()
    run, ours, theirs = Habit().begin(job), torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu")
    with run.engine:
        getattr(ours, method)(*[run.optimizer][: method != "update"])
        theirs.scale(mse(other, DATA[:2])).backward()
        theirs.step(SGD(other.parameters(), 0.1))
        theirs.update()
    assert not ours.is_enabled() and theirs.is_enabled()


@pytest.mark.parametrize("clipping, count", [(None, 1), (1, 0)])
def test_the_default_clipping_warns_the_first_time_that_it_acts(make_job, caplog, clipping, count):
    habit = Habit(
        learn=lambda run: run.engine.backward(mse(run.model, run.batch) * 100 ** (run.step > 1) / 50)
    )
    run_job(make_job, habit, stream=False, workers=1, config={"gradient_clipping": clipping})
    assert ["step 3 had a norm" in line for line in warnings_of(caplog)] == [True] * count


def test_a_worker_is_told_of_the_steps_that_it_missed(make_job, caplog):
    def evaluate(run):
        if run.engine.worker_index == 0 and run.engine.micro_steps == 2:
            wait_until(lambda: run.step == STEPS, "the other's steps")

    run_job(make_job, Habit(before=evaluate), stream=True, config={"dsparam": {"stream_timeout_s": 0.5}})
    assert any("steps 2 to 6 were committed without" in line and "hold()" in line for line in caplog.messages)


@pytest.mark.parametrize("prepared, same", list(itertools.product([False, True], repeat=2)))
def test_streams_with_the_same_batches_are_named(make_job, caplog, prepared, same):
    if prepared:
        from accelerate import Accelerator
    job = make_job(STREAMED)
    job.daemon()
    prepare = Accelerator(cpu=True).prepare if prepared else lambda model: model
    with (
        dsparam.initialize(prepare(mlp()), offer={"optimizer": {"type": "SGD"}}, job_dir=job.dir) as first,
        dsparam.initialize(prepare(mlp()), offer={"optimizer": {"type": "SGD"}}, job_dir=job.dir) as second,
    ):
        first(X[:2])
        if prepared and same:
            with pytest.raises(dsparam.DsparamError, match="same batches as the first: Accelerate"):
                second(X[:2])
        else:
            second(X[:2] if same else X[2:4])
            word = "Accelerate" if prepared else "first batch is the same"
            assert [word in line for line in warnings_of(caplog)] == [True] * (prepared or same)


# How a script ends.


@pytest.mark.heavy
def test_only_an_exit_with_status_0_ends_a_stream(make_job):
    script = """
import sys, dsparam, torch
model = torch.nn.Linear(1, 1)
engine = dsparam.initialize(model, torch.optim.SGD(model.parameters()), job_dir=sys.argv[1])
engine.backward(engine(torch.ones(2, 1)).mean())
engine.step()
if sys.argv[2] == "caught":
    try:
        sys.exit(1)
    except SystemExit as request:
        sys.exit(request.code - 1)
sys.exit(3)
"""
    job = make_job(STREAMED)
    daemon = job.listening()
    job.start(sys.executable, "-c", script, job.dir, "fails").exits(3)
    daemon.says("no worker is left")
    job.start(sys.executable, "-c", script, job.dir, "caught").exits(0)
    daemon.exits(0)
