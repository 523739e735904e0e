"""One rank of text.py: the same Hugging Face model and batches, under DDP or through the engine."""

import contextlib
import copy
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2LMHeadModel

SETTINGS = json.loads(sys.argv[1])
SAMPLES = [
    torch.tensor(json.loads(line)["input_ids"]) for line in Path(SETTINGS["data"]).read_text().splitlines()
]


def targets_of(ids):
    return sum(len(SAMPLES[i]) - 1 for i in ids)


def mean_loss(model, ids):
    """Padding comes last, where a causal model needs no mask to ignore it. A mask would be slower."""
    labels = pad_sequence([SAMPLES[i] for i in ids], batch_first=True, padding_value=-100)
    return model(labels.clamp(min=0), labels=labels, use_cache=False).loss


@contextlib.contextmanager
def process_group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def compress(group, bucket):
    """DDP refuses this hook by its name where there is no NCCL, though gloo can run it."""
    return bf16_compress_hook(group, bucket)


def run_ddp(model, bucket_mb):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False, bucket_cap_mb=bucket_mb
    )
    if SETTINGS.get("halves"):
        model.register_comm_hook(None, compress)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **SETTINGS["optimizer"])
    losses, times = [], [time.monotonic()]
    for ids in SETTINGS["steps"]:
        own = ids[rank::ranks]
        loss = mean_loss(model, own) * (ranks * targets_of(own) / targets_of(ids))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss.item() / ranks)
        times.append(time.monotonic())
    dist.all_reduce(totals := torch.tensor(losses))
    return [{"loss": loss, "seconds": times[i + 1] - times[i]} for i, loss in enumerate(totals.tolist())]


def ddp(model):
    with process_group():
        return run_ddp(model, SETTINGS.get("bucket_mb"))


def best_bucket(model):
    """DDP settles on its buckets in the first two steps."""

    def seconds(bucket_mb):
        return statistics.median(step["seconds"] for step in run_ddp(copy.deepcopy(model), bucket_mb)[2:])

    with process_group():
        return min(SETTINGS["buckets_mb"], key=seconds)


def backward_seconds(model):
    times = []
    for ids in SETTINGS["steps"]:
        loss = mean_loss(model, ids[::2])
        started = time.monotonic()
        loss.backward()
        times.append(time.monotonic() - started)
    return {"seconds": statistics.median(times[2:]), "parameters": model.num_parameters()}


def ours(model):
    import dsparam

    engine = dsparam.initialize(model)
    for ids in engine.batches([len(sample) for sample in SAMPLES]):
        engine.backward(mean_loss(model, ids), weight=targets_of(ids))
        engine.step()
    engine.finish()


def ours_on_workers(model):
    import dsparam

    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **SETTINGS["optimizer"])
    engine = dsparam.initialize(model, optimizer, update="workers")
    for step in engine.steps(range(len(SAMPLES)), [len(sample) for sample in SAMPLES], collate_fn=list):
        for ids in step:
            engine.backward(mean_loss(model, ids), weight=targets_of(ids))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train = {
        "ddp": ddp,
        "best_bucket": best_bucket,
        "backward": backward_seconds,
        "dsparam": ours,
        "workers": ours_on_workers,
    }[SETTINGS["trainer"]]
    print(json.dumps(train(GPT2LMHeadModel.from_pretrained(SETTINGS["start"]).train())))
