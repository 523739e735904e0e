"""An Accelerate script, as people write them. Its argument is JSON: a variant, and the batch."""

import copy
import json
import math
import os
import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Lazy(dict):
    """It stands for the tables of models that scripts import from transformers."""

    def values(self):
        raise ImportError


MODELS = Lazy()
options = json.loads(sys.argv[1])
variant, batch_size = options.get("variant", ""), options.get("per_device_train_batch_size", 4)
accelerator = Accelerator(
    gradient_accumulation_steps=options.get("gradient_accumulation_steps", 1),
    mixed_precision=options.get("precision"),
)
set_seed(0)
x, scale = torch.randn(67, 4), [1]
data, held_out = (TensorDataset(one, one[:, :2].sin() * 3) for one in x.split(46))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(data)


class Scaled(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x, y * scale[0]


data = Scaled(*data.tensors)
if "by rank" in variant:
    data = TensorDataset(*data[accelerator.process_index : 40 + accelerator.process_index])
loader = DataLoader(
    Stream() if "stream" in variant else data,
    batch_size,
    shuffle="stream" not in variant,
    generator=torch.Generator().manual_seed(1),
    num_workers=options.get("num_workers", 0),
)
model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
first, average = copy.deepcopy(model.state_dict()), copy.deepcopy(model).to(accelerator.device)
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
steps = 12 if "stream" in variant else 2 * math.ceil(len(loader) / accelerator.gradient_accumulation_steps)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, DataLoader(held_out, 8))
logs, done = [], 0
shadow = {name: p.detach().clone() for name, p in model.named_parameters()}


def loss_of(batch):
    if (
        "small memory" in variant
        and model.training
        and len(batch[0]) > 2
        and "DSPARAM_JOB_DIR" in os.environ
        and done
    ):
        raise torch.cuda.OutOfMemoryError
    outputs = model(batch[0])
    return nn.functional.mse_loss(accelerator.gather(outputs) if "gathers" in variant else outputs, batch[1])


def evaluate():
    model.eval()
    with torch.no_grad():
        losses = [accelerator.gather_for_metrics(loss_of(batch).repeat(8)) for batch in held_out]
    model.train()
    return torch.cat(losses).mean().item()


def accumulate():
    global done
    for batch in loader:
        if "breaks first" in variant and done == 9:
            break
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(batch))
            if accelerator.sync_gradients and "unclipped" not in variant:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients or "averages each batch" in variant:
            for mean, p in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(p.data, 0.3)
        if accelerator.sync_gradients:
            done += 1
            for name, p in (
                model.named_parameters() if "on main" not in variant or accelerator.is_main_process else ()
            ):
                shadow[name].lerp_(p.detach(), 0.3)
            if "peeks" in variant:
                next(iter(loader))
            if done % 4 == 0:
                accelerator.save_state(f"out/step-{done}")
        if "breaks last" in variant and done == 9:
            break


def step_each_batch():
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(batch)
        accelerator.backward(loss * 0.25, retain_graph=True)
        accelerator.backward(loss * 0.75)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()


def accumulate_by_hand():
    for number, batch in enumerate(loader):
        accelerator.backward(loss_of(batch))
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()


def count_by_range():
    batches = iter(loader)
    for _ in range(3):
        accelerator.backward(loss_of(next(batches)))
        optimizer.step()
        optimizer.zero_grad()


def take_turns():
    for batch in loader:
        for _ in range(2):
            accelerator.backward(loss_of(batch))
            optimizer.step()
            optimizer.zero_grad()


if variant != "each batch":
    scheduler = accelerator.prepare(scheduler)
else:
    scheduler.total_iters = 2 * len(loader)
if "resumes" in variant and os.path.exists("out/step-4"):
    accelerator.load_state("out/step-4")
    done = 4
accelerator.print("before", evaluate())
for epoch in range(2):
    {
        "each batch": step_each_batch,
        "by hand": accumulate_by_hand,
        "turns": take_turns,
        "range": count_by_range,
    }.get(variant, accumulate)()
    logs.append({"step": epoch, "eval_loss": evaluate()})
    scale[0] += 1
    if "peeks" in variant:
        next(iter(loader))
    if "saves on all" in variant:
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")

accelerator.wait_for_everyone()
accelerator.print("done")
if accelerator.is_main_process:
    last = accelerator.unwrap_model(model).state_dict() | {
        f"average.{k}": t for k, t in average.state_dict().items()
    }
    last |= {f"shadow.{name}": t for name, t in shadow.items()}
    torch.save({"first": first, "last": last, "logs": logs[-1:]}, "result.pt")
accelerator.end_training()
