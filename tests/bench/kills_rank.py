"""One worker of kills.py, under dsparam, torchrun or torchft. A sleep stands for most of a GPU's work."""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SETTINGS = json.loads(sys.argv[1])
HOME, BATCH, MICRO_BATCH = Path(SETTINGS["home"]), SETTINGS["batch"], SETTINGS["micro_batch"]
SAMPLES, WIDTH = 1 << 16, 128

torch.manual_seed(0)
INPUTS = torch.randn(SAMPLES, WIDTH)
TARGETS = INPUTS.roll(1, dims=1).sin()
MODEL = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def loss_of(ids):
    time.sleep(len(ids) * SETTINGS["ms_per_sample"] / 1000)
    ids = torch.tensor(ids)
    return nn.functional.mse_loss(MODEL(INPUTS[ids]), TARGETS[ids])


def note(name, **fields):
    with (HOME / name).open("a") as file:
        file.write(json.dumps(fields) + "\n")


def accumulate(step, rank):
    """Runs that rank's share of a step. Returns its mean loss, and its mean gradient as one tensor."""
    share = BATCH // SETTINGS["workers"]
    first, total = (step * BATCH + rank * share) % SAMPLES, 0.0
    MODEL.zero_grad()
    for start in range(first, first + share, MICRO_BATCH):
        (loss := loss_of(list(range(start, start + MICRO_BATCH))) * MICRO_BATCH / share).backward()
        total += loss.item()
    return total, torch.cat([p.grad.flatten() for p in MODEL.parameters()])


def update(optimizer, gradient):
    for p, part in zip(
        MODEL.parameters(), gradient.split([p.numel() for p in MODEL.parameters()]), strict=True
    ):
        p.grad.copy_(part.view_as(p))
    optimizer.step()


def make_optimizer():
    """Returns it, with functions that give and load the training state."""
    optimizer = torch.optim.AdamW(MODEL.parameters(), fused=True, **SETTINGS["optimizer"])

    def load(state):
        MODEL.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    return optimizer, lambda: {"model": MODEL.state_dict(), "optimizer": optimizer.state_dict()}, load


def under_torchrun():
    """It saves every step, which costs next to nothing at this size, so a restart redoes one at most."""
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rank, attempt = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=SETTINGS["workers"]
    )
    (optimizer, state, load), path, step = make_optimizer(), HOME / "checkpoint.pt", 0
    if path.exists():
        load(saved := torch.load(path))
        step = saved["step"]
    while True:
        loss, gradient = accumulate(step, rank)
        dist.all_reduce(mean := torch.cat([gradient, torch.tensor([loss])]) / SETTINGS["workers"])
        update(optimizer, mean[:-1])
        step += 1
        if rank == 0:
            torch.save(state() | {"step": step}, HOME / "draft.pt")
            (HOME / "draft.pt").replace(path)
            note("progress", time=time.monotonic(), samples=step * BATCH, loss=mean[-1].item())


def under_torchft():
    from torchft import Manager, ProcessGroupGloo

    (optimizer, state, load), rank, timeout = make_optimizer(), SETTINGS["rank"], timedelta(seconds=5)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        pg=ProcessGroupGloo(timeout=timeout),
        load_state_dict=load,
        state_dict=state,
        min_replica_size=1,
        timeout=timeout,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=SETTINGS["lighthouse"],
        replica_id=str(rank),
        hostname="127.0.0.1",
        quorum_retries=100,
    )
    while True:
        manager.start_quorum()
        _, gradient = accumulate(manager.current_step(), rank)
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            update(optimizer, gradient)
            samples = manager.batches_committed() * BATCH // SETTINGS["workers"]
            note("progress", time=time.monotonic(), samples=samples)


def under_dsparam():
    import dsparam

    engine = dsparam.initialize(MODEL, micro_batch=MICRO_BATCH)
    for ids in engine.batches(SAMPLES):
        engine.backward(loss_of(ids))
        engine.step()
    engine.finish()


if __name__ == "__main__":
    {"dsparam": under_dsparam, "torchrun": under_torchrun, "torchft": under_torchft}[SETTINGS["trainer"]]()
