"""One worker of unequal.py. Four do not fit on two cores, so a sleep stands for most of a GPU's work."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SETTINGS = json.loads(sys.argv[1])
SLOWDOWN = SETTINGS["slowdowns"][int(os.environ["RANK"])]
SAMPLES, WIDTH = 1 << 15, 64
torch.manual_seed(0)
INPUTS = torch.randn(SAMPLES, WIDTH)
TARGETS = INPUTS.roll(1, dims=1).sin()
MODEL = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def loss_of(ids):
    ids = torch.tensor(ids)
    return nn.functional.mse_loss(MODEL(INPUTS[ids]), TARGETS[ids])


def slow_loss_of(ids):
    time.sleep(len(ids) * SLOWDOWN * SETTINGS["ms_per_sample"] / 1000)
    return loss_of(ids)


def adamw():
    return torch.optim.AdamW(MODEL.parameters(), fused=True, **SETTINGS["optimizer"])


def alone():
    """Returns samples a second. It steps its optimizer as often as the job would. All four run at once."""
    optimizer, size = adamw(), SETTINGS["micro_batch"]
    share = SETTINGS["batch"] / SLOWDOWN / sum(1 / slowdown for slowdown in SETTINGS["slowdowns"])
    count, times = round(share / size), []
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    for _ in range(20):
        for first in range(0, count * size, size):
            slow_loss_of(list(range(first, first + size))).backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.monotonic())
    timed = times[2:-3]  # The others may have ended by the last, and an exit takes a core.
    return count * size * (len(timed) - 1) / (timed[-1] - timed[0])


def ours():
    import dsparam

    engine = dsparam.initialize(MODEL, micro_batch=SETTINGS["micro_batch"])
    for ids in engine.batches(SAMPLES):
        engine.backward(slow_loss_of(ids))
        engine.step()
    engine.finish()


def replay():
    """Returns the losses of the job's steps, as one process has them."""
    optimizer, losses = adamw(), []
    for ids in json.loads(Path(SETTINGS["home"], "samples.json").read_text()):
        (loss := loss_of(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(json.dumps({"alone": alone, "dsparam": ours, "replay": replay}[SETTINGS["trainer"]]()))
