"""Trains a small GPT on a file's bytes with DDP, in the manner of nanoGPT. It does not use dsparam:
docs/guides/own-loop.md has the lines that make it.

    torchrun --nproc-per-node 2 gpt_ddp.py TEXT_FILE OUTPUT.pt
"""

import math
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

batch_size, accumulation, block_size, width = 8, 4, 32, 32
max_iters, warmup_iters, eval_interval, learning_rate = 40, 5, 10, 1e-2
data = torch.tensor(list(Path(sys.argv[1]).read_bytes()))

ddp = "RANK" in os.environ
rank = int(os.environ.get("RANK", 0))
master_process = rank == 0
if ddp:
    torch.distributed.init_process_group("gloo")
    accumulation //= torch.distributed.get_world_size()


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(block_size, width)
        self.block = nn.TransformerEncoderLayer(
            width, 2, 4 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        self.head = nn.Linear(width, 256)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(block_size)
        hidden = self.block(self.tokens(x) + self.positions.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), y)


def get_batch(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    places = torch.randint(len(data) - block_size, (batch_size, 1), generator=generator) + torch.arange(
        block_size
    )
    return data[places], data[places + 1]


def get_lr(it: int) -> float:
    return learning_rate * min((it + 1) / warmup_iters, 0.55 + 0.45 * math.cos(math.pi * it / max_iters))


torch.manual_seed(1337)
raw_model = GPT()
model = DistributedDataParallel(raw_model) if ddp else raw_model
matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
groups: list[dict[str, object]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
optimizer = torch.optim.AdamW(groups, eps=1e-6)
generator = torch.Generator().manual_seed(rank)

for iter_num in range(max_iters):
    for group in optimizer.param_groups:
        group["lr"] = get_lr(iter_num)
    if iter_num % eval_interval == 0 and master_process:
        with torch.no_grad():
            print(f"step {iter_num}: evaluation loss {raw_model(*get_batch(torch.Generator())):.3f}")
    for micro_step in range(accumulation):
        if ddp:
            model.require_backward_grad_sync = micro_step == accumulation - 1
        x, y = get_batch(generator)
        loss = model(x, y)
        (loss / accumulation).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    if master_process:
        print(f"step {iter_num}: loss {loss:.3f}")

if master_process:
    torch.save(raw_model.state_dict(), sys.argv[2])
if ddp:
    torch.distributed.destroy_process_group()
