"""One rank of guests.py: the same model, optimizer and schedule under dsparam, under torchft, or alone."""

import contextlib
import copy
import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_with_min_lr_schedule_with_warmup

SETTINGS = json.loads(sys.argv[1])
RANK, STEPS, LOCAL_STEPS = SETTINGS["rank"], SETTINGS["steps"], SETTINGS["local_steps"]
TRAIN, HELD_OUT = (
    torch.tensor(
        [json.loads(line)["input_ids"] for line in Path(SETTINGS["data"][name]).read_text().splitlines()]
    )
    for name in ("train", "validation")
)

torch.manual_seed(SETTINGS["seed"])
still = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
model = GPT2LMHeadModel(GPT2Config(**SETTINGS["sizes"], **still))
optimizer = torch.optim.AdamW(
    model.parameters(), SETTINGS["lr"], SETTINGS["betas"], weight_decay=0, fused=True
)
scheduler = get_cosine_with_min_lr_schedule_with_warmup(optimizer, STEPS // 10, STEPS, min_lr_rate=0.1)
kept = []  # The time and the model, at the beginning and after each round.


@contextlib.contextmanager
def slowed():
    began = time.monotonic()
    yield
    time.sleep((SETTINGS["slowdown"] - 1) * (time.monotonic() - began))


def loss_of(tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def keep():
    kept.append((time.monotonic(), copy.deepcopy(model.state_dict())))


def update(step):
    """Either trainer exchanges the parameters inside the optimizer's step, so that is not slowed."""
    with slowed():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step % LOCAL_STEPS == 0 or step == STEPS:
        keep()


def train_on_own_batches():
    size = sum(SETTINGS["batches"])
    epochs = range(1 + STEPS * size // len(TRAIN))
    batches = torch.cat([torch.randperm(len(TRAIN)) for _ in epochs]).split(size)
    keep()
    for step, ids in enumerate(itertools.islice(batches, STEPS), 1):
        with slowed():
            loss_of(TRAIN[ids.split(SETTINGS["batches"])[RANK]]).backward()
        update(step)


def ours():
    import dsparam

    engine = dsparam.initialize(
        model, optimizer, scheduler, update="workers", micro_batch=sum(SETTINGS["batches"])
    )
    for step in engine.steps(TRAIN, [TRAIN.shape[1]] * len(TRAIN)):
        if not kept:
            keep()
        for tokens in step:
            with slowed():
                engine.backward(loss_of(tokens))
        update(step.number + 1)
    engine.finish()


def torchft():
    from torchft import Manager, ProcessGroupGloo
    from torchft._torchft import LighthouseServer
    from torchft.local_sgd import DiLoCo

    first, own, patience = SETTINGS["addresses"][0], SETTINGS["addresses"][RANK], timedelta(seconds=120)
    lighthouse = LighthouseServer(bind=f"{first}:29510", min_replicas=2) if RANK == 0 else None
    store = torch.distributed.TCPStore(own, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(timeout=patience),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        use_async_quorum=False,
        timeout=patience,
        connect_timeout=patience,
        replica_id=str(RANK),
        store_addr=own,
        store_port=store.port,
        rank=0,
        world_size=1,
        lighthouse_addr=f"http://{first}:29510",
        hostname=own,
        init_sync=False,
    )
    manager.start_quorum()  # So that its time, like ours, begins when both ranks are there.
    manager.should_commit()
    outer = torch.optim.SGD(model.parameters(), **SETTINGS["outer"], nesterov=True)
    with DiLoCo(
        manager, [model], optimizer, outer, sync_every=LOCAL_STEPS, pin_memory=False, use_bucketization=True
    ):
        train_on_own_batches()
    assert (manager.current_step(), manager.num_participants()) == (1 + STEPS // LOCAL_STEPS, 2)
    return lighthouse, store, manager


@torch.no_grad()
def held_out_loss(state):
    model.load_state_dict(state)
    return torch.stack([loss_of(tokens) for tokens in HELD_OUT.split(50)]).mean().item()


if __name__ == "__main__":
    servers = {"dsparam": ours, "torchft": torchft, "alone": train_on_own_batches}[SETTINGS["trainer"]]()
    is_alone = SETTINGS["trainer"] == "alone"
    samples = SETTINGS["batches"][RANK] if is_alone else sum(SETTINGS["batches"])
    (start_s, _), *rounds = kept
    curve = [] if RANK or is_alone else [(at_s - start_s, held_out_loss(state)) for at_s, state in rounds]
    rate = samples * TRAIN.shape[1] * STEPS / (rounds[-1][0] - start_s)
    print(json.dumps({"tokens_per_s": rate, "curve": curve}), flush=True)
    os._exit(0)  # torchft's threads would keep it alive.
