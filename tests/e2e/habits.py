"""What people's training scripts do. Each habit is a script, which `start` makes a worker or plain PyTorch.

Its mark says what becomes of it when the daemons make the update: it is right, or the worker says these
words.
"""

import copy
import math
import random
import time
import warnings

import numpy as np
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset, default_collate

SAMPLES, BATCH, MICRO, EPOCHS = 48, 8, 2, 2
STEPS = EPOCHS * SAMPLES // BATCH
HABITS = {}


def habit(daemons=None, tolerance=1e-4, **options):
    def register(script):
        script.daemons, script.tolerance, script.options = daemons, tolerance, options
        return HABITS.setdefault(script.__name__, script)

    return register


class Plain:
    """The engine's calls in one process of ordinary PyTorch, where a step is one batch."""

    is_main = True

    class Step:
        skipped = False

        def __init__(self, number, batch):
            self.number, self.epoch, self.batch = number, number * BATCH // SAMPLES, batch
            self.samples = BATCH

        def __iter__(self):
            yield self.batch

    def __init__(self, model, *_, **__):
        self.first = copy.deepcopy(model.state_dict())
        self.global_steps, self.by_epochs, self.callbacks = 0, False, []

    def epochs(self):
        self.by_epochs = True
        return range(EPOCHS)

    def steps(self, dataset):
        for at in list(range(0, SAMPLES, BATCH)) * (1 if self.by_epochs else EPOCHS):
            self.step = self.Step(self.global_steps, default_collate([dataset[at + i] for i in range(BATCH)]))
            self.global_steps += 1
            yield self.step
            for callback in self.callbacks:
                callback({"step": self.global_steps})

    def backward(self, loss, weight=None, metrics=None, **options):
        loss.backward(**options)
        self.step.loss, self.step.metrics = loss.item(), {k: float(v) for k, v in (metrics or {}).items()}

    def on_step(self, callback):
        self.callbacks.append(callback)

    def register_state(self, name, holder, per_worker=None):
        pass


def data(*shape):
    dice = torch.Generator(torch.get_default_device()).manual_seed(1)
    x = torch.randn(SAMPLES, *(shape or (4,)), generator=dice)
    return TensorDataset(x, x.flatten(1)[:, :2].sin() * 3)


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def mse(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def with_momentum(parameters):
    return SGD(parameters, lr=0.05, momentum=0.9)


def train(engine, model, optimizers, *, dataset=None, before=None, learn=None, between=None, after=None):
    """The usual loop. `before`, `between` and `after` are the script's own lines around it."""
    for step in engine.steps(dataset or data()):
        if before:
            before(step)
        for batch in step:
            learn(batch) if learn else engine.backward(mse(model, batch))
        if between:
            between(step)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        if after:
            after(step)
    return model


def usual(start, make_optimizer=with_momentum, model=None):
    model = model or mlp()
    optimizer = make_optimizer(model.parameters())
    return start(model, optimizer), model, [optimizer]


class Notes(dict):
    """Numbers that a script keeps from step to step."""

    def __init__(self, engine, **numbers):
        super().__init__(numbers)
        engine.register_state("notes", self, per_worker=False)

    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


def with_notes(model, notes):
    return model.state_dict() | {
        name: torch.tensor(value, dtype=torch.float64) for name, value in notes.items()
    }


# Optimizers.

UNSUPPORTED = 'is not supported.*update="workers"'


@habit()
def adamw_with_a_scheduler(start):
    model = mlp()
    optimizer = AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS)
    return train(start(model, optimizer, scheduler), model, [optimizer], after=lambda _: scheduler.step())


@habit('one optimizer.*update="workers"', tolerance=1e-2)
def muon_with_adamw(start):
    model = mlp()
    muon = torch.optim.Muon([model[0].weight, model[2].weight], 0.02)
    adamw = AdamW([model[0].bias, model[2].bias], 0.02)
    return train(start(model, [muon, adamw]), model, [muon, adamw])


@habit(UNSUPPORTED)
def adafactor(start):
    return train(*usual(start, lambda parameters: torch.optim.Adafactor(parameters, 0.05)))


@habit(UNSUPPORTED)
def rmsprop(start):
    return train(
        *usual(start, lambda parameters: torch.optim.RMSprop(parameters, 0.01, momentum=0.5, centered=True))
    )


@habit(UNSUPPORTED)
def subclass_of_adamw(start):
    class Mine(AdamW):
        pass

    return train(*usual(start, lambda parameters: Mine(parameters, 0.02, fused=True)))


class Extrapolated(torch.optim.Optimizer):
    """It keeps the last gradient without copying it, a count that is no tensor, and a sum in fp64."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["sum"] = state.get("sum", 0) + p.grad.double()
                assert state["sum"].dtype == torch.float64
                p -= group["lr"] * (
                    2 * p.grad - state.get("last", p.grad) + state["sum"].float() / state["count"]
                )
                state["last"] = p.grad


@habit(UNSUPPORTED)
def custom_class(start):
    return train(*usual(start, Extrapolated))


@habit(UNSUPPORTED)
def sparse_adam(start):
    torch.manual_seed(0)
    model = nn.EmbeddingBag(40, 2, sparse=True)
    dataset = TensorDataset(torch.randint(40, (SAMPLES, 3)), data().tensors[1])
    return train(
        *usual(start, lambda parameters: torch.optim.SparseAdam(list(parameters), 0.1), model),
        dataset=dataset,
    )


@habit("neither the config nor the first worker names a type")
def no_optimizer_at_all(start):
    model = mlp()

    def descend(_):
        for p in model.parameters():
            p.data -= 0.1 * p.grad

    return train(start(model), model, [], between=descend)


@habit('one optimizer.*update="workers"')
def networks_that_take_turns(start):
    """As in most GANs, the generator's loss leaves gradients on the critic, which clears them before its
    turn."""
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"maker": mlp(), "critic": nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))}
    )
    optimizers = [torch.optim.Adam(model[name].parameters(), 0.02) for name in ("critic", "maker")]
    engine, softplus = start(model, optimizers), nn.functional.softplus
    for step in engine.steps(data()):
        turn = step.number % 2
        optimizers[turn].zero_grad()
        for noise, real in step:
            fake = model["maker"](noise)
            if turn == 0:
                engine.backward(
                    (softplus(model["critic"](fake.detach())) + softplus(-model["critic"](real))).mean()
                )
            else:
                engine.backward(softplus(-model["critic"](fake)).mean())
        optimizers[turn].step()
    return model


# Schedules by hand.


def set_in_groups(optimizer, **values):
    for group in optimizer.param_groups:
        group.update(values)


@habit()
def rate_before_the_inner_loop(start):
    engine, model, [optimizer] = usual(start, lambda parameters: AdamW(parameters, lr=1.0))
    return train(
        engine, model, [optimizer], before=lambda step: set_in_groups(optimizer, lr=0.005 * (step.number + 1))
    )


@habit('lr of .* set after the inner loop.*update="workers"')
def rate_after_the_inner_loop(start):
    engine, model, [optimizer] = usual(start)
    return train(
        engine, model, [optimizer], between=lambda step: set_in_groups(optimizer, lr=0.1 * 0.7**step.number)
    )


@habit()
def decay_by_hand(start):
    engine, model, [optimizer] = usual(start)
    return train(
        engine,
        model,
        [optimizer],
        before=lambda step: set_in_groups(optimizer, weight_decay=0.05 * step.number),
    )


@habit()
def rate_and_decay_in_on_step(start):
    engine, model, [optimizer] = usual(start)
    engine.on_step(
        lambda record: set_in_groups(
            optimizer, lr=0.1 * 0.7 ** record["step"], weight_decay=0.01 * record["step"]
        )
    )
    return train(engine, model, [optimizer])


@habit()
def rate_from_zero_in_an_epochs_loop(start):
    model = mlp()
    optimizer = with_momentum([{"params": model[0].parameters(), "lr": 0}, {"params": model[2].parameters()}])
    engine = start(model, optimizer)
    for epoch in engine.epochs():
        if epoch == 1:
            optimizer.param_groups[0]["lr"] = 0.1
        train(engine, model, [optimizer])
    return model


@habit()
def scheduler_at_each_epochs_end(start):
    engine, model, [optimizer] = usual(start)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.3)
    engine.register_state("scheduler", scheduler)
    for _ in engine.epochs():
        train(engine, model, [optimizer])
        scheduler.step()
    return model


# The gradient.


@habit('clip_grad_norm_ does nothing.*update="workers"')
def clip_and_log_the_norm(start):
    engine, model, optimizers = usual(start)
    notes = Notes(engine, norms=0.0)

    def clip(_):
        notes["norms"] += float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25))

    return with_notes(train(engine, model, optimizers, between=clip), notes)


@habit("'NoneType' object")
def mask_the_gradient(start):
    engine, model, optimizers = usual(start)
    return train(engine, model, optimizers, between=lambda _: model[0].weight.grad[::2].zero_())


@habit("'NoneType' object")
def noise_in_the_gradient(start):
    random.seed(1)
    np.random.seed(1)
    engine, model, optimizers = usual(start)

    def add_noise(_):
        model[0].weight.grad.add_(torch.randn(6, 4) * random.random() * np.random.rand())

    return train(engine, model, optimizers, between=add_noise)


@habit()
def leftover_grad_scaler(start):
    engine, model, [optimizer] = usual(start)
    scaler = torch.amp.GradScaler(torch.get_default_device().type)
    for step in engine.steps(data()):
        for batch in step:
            engine.backward(scaler.scale(mse(model, batch)))
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
    return model


@habit()
def penalty_on_the_inputs_gradient(start):
    engine, model, optimizers = usual(start)

    def learn(batch):
        x = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        engine.backward(mse(model, batch) + 0.1 * slope.square().sum(1).mean())

    return train(engine, model, optimizers, learn=learn)


@habit()
def create_graph(start):
    warnings.filterwarnings("ignore", "Using backward")
    engine, model, optimizers = usual(start)
    return train(
        engine, model, optimizers, learn=lambda batch: engine.backward(mse(model, batch), create_graph=True)
    )


def two_losses_of_one_forward(start, weighs):
    engine, model, optimizers = usual(start)

    def learn(batch):
        out, weight = model(batch[0]), len(batch[0]) if weighs else None
        engine.backward((out - batch[1]).square().mean(), weight=weight, retain_graph=True)
        engine.backward(out.abs().mean(), weight=weight)

    return train(engine, model, optimizers, learn=learn)


@habit()
def two_losses(start):
    return two_losses_of_one_forward(start, weighs=False)


@habit()
def two_losses_with_weights(start):
    return two_losses_of_one_forward(start, weighs=True)


@habit()
def two_forward_passes(start):
    engine, model, optimizers = usual(start)

    def learn(batch):
        engine.backward(mse(model, batch))
        engine.backward(model(-batch[0]).abs().mean())

    return train(engine, model, optimizers, learn=learn)


# Writes to the parameters.

WRITTEN = '2.weight has been written to.*update="workers"'


@habit()
def load_after_initialize(start):
    engine, model, optimizers = usual(start)
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    return train(engine, model, optimizers)


@habit(WRITTEN)
def clamp_after_each_step(start):
    engine, model, optimizers = usual(start)
    return train(engine, model, optimizers, after=lambda _: model[2].weight.data.clamp_(-0.45, 0.45))


@habit(WRITTEN)
def normalise_after_each_step(start):
    engine, model, optimizers = usual(start)

    @torch.no_grad()
    def normalise(_):
        model[2].weight.div_(model[2].weight.norm(dim=1, keepdim=True))

    return train(engine, model, optimizers, after=normalise)


@habit(WRITTEN)
def clamp_in_on_step(start):
    engine, model, optimizers = usual(start)
    engine.on_step(lambda _: model[2].weight.data.clamp_(-0.45, 0.45))
    return train(engine, model, optimizers)


@habit('2.weight has been replaced.*update="workers"')
def replace_a_module(start):
    engine, model, [optimizer] = usual(start)

    def replace(step):
        if step.number == 4:
            model[2] = mlp(seed=5)[2]
            optimizer.add_param_group({"params": model[2].parameters()})
            optimizer.zero_grad()

    return train(engine, model, [optimizer], before=replace)


# Unfreezing. The late worker comes after all of it.

UNFROZEN = '0.weight has been unfrozen.*update="workers"'


@habit(UNFROZEN)
def unfreeze_at_a_step(start):
    model = mlp()
    model[0].requires_grad_(False)
    return train(*usual(start, model=model), before=lambda step: step.number == 4 and model.requires_grad_())


@habit(UNFROZEN)
def unfreeze_in_an_epochs_loop(start):
    model = mlp()
    model[0].requires_grad_(False)
    engine, model, optimizers = usual(start, model=model)
    for epoch in engine.epochs():
        model[0].requires_grad_(epoch > 0)
        train(engine, model, optimizers)
    return model


@habit(UNFROZEN)
def add_param_group(start):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = AdamW(model[2].parameters(), lr=0.02)

    def thaw(step):
        if step.number == 4:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})

    return train(start(model, optimizer), model, [optimizer], before=thaw)


@habit()
def freeze_at_a_step(start):
    engine, model, optimizers = usual(start)
    return train(
        engine, model, optimizers, after=lambda step: step.number == 3 and model[0].requires_grad_(False)
    )


# What a script keeps beside the model.


@habit()
def moving_average(start):
    engine, model, optimizers = usual(start)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    engine.register_state("average", average)
    train(engine, model, optimizers, after=lambda _: average.update_parameters(model))
    return model.state_dict() | {f"average.{name}": value for name, value in average.state_dict().items()}


@habit('teacher.0.weight has changed.*update="workers"')
def frozen_teacher_that_follows(start):
    model = nn.ModuleDict({"student": mlp(), "teacher": mlp(seed=1).requires_grad_(False)})
    optimizer = with_momentum(model["student"].parameters())
    engine = start(model, optimizer)

    def learn(batch):
        engine.backward(mse(model["student"], (batch[0], batch[1] + model["teacher"](batch[0]))))

    def follow(_):
        for teacher, student in zip(
            model["teacher"].parameters(), model["student"].parameters(), strict=True
        ):
            teacher.data.lerp_(student.data, 0.2)

    return train(engine, model, [optimizer], learn=learn, after=follow)


@habit()
def count_steps_and_sum_metrics(start):
    engine, model, optimizers = usual(start)
    notes = Notes(engine, evaluations=0, losses=0.0, hits=0.0, samples=0)

    def learn(batch):
        out = model(batch[0])
        engine.backward(
            (out - batch[1]).square().mean(), metrics={"hits": (out.sign() == batch[1].sign()).sum()}
        )

    def note(step):
        notes["evaluations"] += step.number % 3 == 0
        notes["losses"] += step.loss / 100
        notes["hits"] += step.metrics["hits"] / 100
        notes["samples"] += step.samples / 100

    return with_notes(train(engine, model, optimizers, learn=learn, after=note), notes)


@habit(config={"stream_timeout_s": 0.1})
def slow_evaluation_on_the_main_worker(start):
    engine, model, optimizers = usual(start)
    return train(
        engine, model, optimizers, after=lambda step: step.number == 4 and engine.is_main and time.sleep(0.4)
    )


# The model's form.


@habit(whole_micro_batches=True)
def mixup_of_whole_micro_batches(start):
    """It mixes each pair of neighbours, so a micro-batch of an odd size would crash it."""
    engine, model, optimizers = usual(start)

    def learn(batch):
        x, y = (one.unflatten(0, (-1, MICRO)).mean(1) for one in batch)
        engine.backward(mse(model, (x, y)))

    return train(engine, model, optimizers, learn=learn)


@habit()
def compile_after_initialize(start):
    engine, model, optimizers = usual(start)
    fast = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)

    def learn(batch):
        """It compiles while the gradients have stand-ins."""
        engine.backward(mse(model, batch))
        engine.backward(mse(fast, batch))

    return train(engine, model, optimizers, learn=learn)


@habit()
def channels_last(start):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(4 * 2 * 2, 2))
    model.to(memory_format=torch.channels_last)
    train(*usual(start, lambda parameters: AdamW(parameters, 0.02, fused=True), model), dataset=data(3, 4, 4))
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    return model


@habit()
def a_layer_that_some_steps_leave_out(start):
    engine, model, [optimizer] = usual(start, lambda parameters: AdamW(parameters, 0.02, weight_decay=0.5))
    for step in engine.steps(data()):
        for x, y in step:
            hidden = model[1](model[0](x))
            engine.backward(((model[2](hidden) if step.number % 2 else hidden[:, :2]) - y).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    return model


@habit()
def zeros_for_a_layer_that_some_steps_leave_out(start):
    """Unlike None, zeros let AdamW go on moving the layer. Every worker's first step uses it."""
    engine, model, [optimizer] = usual(start, lambda parameters: AdamW(parameters, 0.02, weight_decay=0.5))
    for step in engine.steps(data()):
        optimizer.zero_grad(set_to_none=False)
        for x, y in step:
            hidden = model[1](model[0](x))
            engine.backward(
                ((hidden[:, :2] if step.number in (4, 5) else model[2](hidden)) - y).square().mean()
            )
        optimizer.step()
    return model


@habit(r'optimizer.step\(\) is called in some steps and not in others.*update="workers"')
def skip_a_spike(start):
    engine, model, [optimizer] = usual(start)
    for step in engine.steps(data()):
        for batch in step:
            engine.backward(mse(model, batch))
        if step.number % 3 != 2:
            optimizer.step()
        optimizer.zero_grad()
    return model


@habit(WRITTEN)
def shrink_and_perturb_between_epochs(start):
    engine, model, optimizers = usual(start)
    for epoch in engine.epochs():
        train(engine, model, optimizers)
        if epoch == 0:
            model[2].weight.data.mul_(0.5).add_(torch.randn(2, 6) / 10)
    return model


@habit()
def break_at_each_epochs_last_step(start):
    engine, model, [optimizer] = usual(start)
    for _ in engine.epochs():
        for step in engine.steps(data()):
            for batch in step:
                engine.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if step.number == STEPS // EPOCHS - 1:
                break
    return model


@habit("AcceleratedOptimizer " + UNSUPPORTED)
def prepared_by_accelerate(start):
    import accelerate

    model = mlp()
    accelerator = accelerate.Accelerator(cpu=torch.get_default_device().type == "cpu")
    model, optimizer = accelerator.prepare(model, with_momentum(model.parameters()))
    return train(start(model, optimizer), model, [optimizer])


def state_of(result):
    return result if isinstance(result, dict) else result.state_dict()


def distance(got, want, first):
    """The error in `got`, as a part of the whole change that plain PyTorch has made."""

    def norm(a, b):
        return math.sqrt(sum(float((a[name] - b[name]).double().square().sum()) for name in a if name in b))

    return norm(got, want) / norm(want, first)
