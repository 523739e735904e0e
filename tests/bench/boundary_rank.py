"""One rank of boundary.py, under any of the trainers. Prints when each boundary began and ended, and what
the link had carried by then."""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SETTINGS = json.loads(sys.argv[1])
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LOCAL_RANK, LOCAL_SIZE = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_SIZE"])
COUNT = SETTINGS["parameters"]
PIECE = 1 << 20  # A peer works on one piece of the vector while another travels.


class Slope(torch.autograd.Function):
    """A loss whose gradient differs by element, rank and step, and costs next to nothing."""

    @staticmethod
    def forward(context, weight, step):
        context.step = step
        return weight.new_zeros(())

    @staticmethod
    def backward(context, scale):
        dice = torch.Generator().manual_seed(context.step * RANKS + RANK)
        size = scale * 10 ** (context.step % 3 - 4)  # Some are clipped.
        pattern = (size * torch.randn(1000, generator=dice)).bfloat16().float()  # So 16-bit pushes are exact.
        return pattern.repeat(COUNT // 1000), None


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(COUNT))

    def forward(self, step):
        return Slope.apply(self.weight, step)


def adamw(values):
    return torch.optim.AdamW([values], fused=True, **SETTINGS["optimizer"])


def clipped_step(optimizer, squared_norm, terms=RANKS):
    """The fused kernel divides by this as it reads, so neither the mean nor the clipping takes a pass."""
    optimizer.grad_scale = terms * torch.clamp(squared_norm.sqrt() / terms + 1e-6, min=1).float()
    optimizer.step()


def squared_norm_of(values):
    """torch's own norm is slower than dot(), and either loses digits on the whole vector at once."""
    return sum(torch.dot(piece, piece).double() for piece in values.split(1 << 20))


def all_reduce(model):
    optimizer = adamw(model.weight)

    def step(number):
        model(number).backward()
        dist.all_reduce(model.weight.grad)
        clipped_step(optimizer, squared_norm_of(model.weight.grad))
        model.weight.grad.zero_()

    return step


def all_reduce_bf16(model):
    """As with DDP's compression hook, the gradient is narrowed, summed and widened a piece at a time."""
    optimizer = adamw(model.weight)
    model.weight.grad = torch.zeros(COUNT)
    pieces = [(wide, wide.bfloat16()) for wide in model.weight.grad.split(PIECE)]

    def step(number):
        model(number).backward()
        requests = [dist.all_reduce(narrow.copy_(wide), async_op=True) for wide, narrow in pieces]
        squared_norm = 0
        for request, (wide, narrow) in zip(requests, pieces, strict=True):
            request.wait()
            squared_norm += squared_norm_of(wide.copy_(narrow))
        clipped_step(optimizer, squared_norm)
        model.weight.grad.zero_()

    return step


def swap_bf16(model):
    """For two ranks. It sends the same bytes as gloo's all-reduce, which is slow at adding in bf16."""
    optimizer = adamw(model.weight)
    model.weight.grad = torch.zeros(COUNT)
    pieces = [(wide, wide.bfloat16(), wide.bfloat16()) for wide in model.weight.grad.split(PIECE)]

    def step(number):
        model(number).backward()
        receipts = [dist.irecv(theirs, 1 - RANK, tag=i) for i, (_, _, theirs) in enumerate(pieces)]
        sends = [dist.isend(own.copy_(wide), 1 - RANK, tag=i) for i, (wide, own, _) in enumerate(pieces)]
        squared_norm = 0
        for receipt, send, (wide, own, theirs) in zip(receipts, sends, pieces, strict=True):
            receipt.wait()
            send.wait()
            squared_norm += squared_norm_of(wide.copy_(theirs.add_(own)))
        clipped_step(optimizer, squared_norm)
        model.weight.grad.zero_()

    return step


def shared_rows(name):
    """Returns a vector for each rank of this host, in memory that they all map."""
    path = f"{SETTINGS['home']}/{name}-{RANK // LOCAL_SIZE}"
    return torch.from_file(path, shared=True, size=LOCAL_SIZE * COUNT).view(LOCAL_SIZE, COUNT)


def two_levels(model):
    """Each rank has a part of the vector. It sums that part over its host in shared memory, all-reduces the
    sum with its counterpart on the other host, updates it, and writes it to every rank of its host."""
    ranks = torch.arange(RANKS).view(-1, LOCAL_SIZE)
    host, _ = dist.new_subgroups_by_enumeration(ranks.tolist())
    counterparts, _ = dist.new_subgroups_by_enumeration(ranks.T.tolist())
    values, gradients = shared_rows("values"), shared_rows("gradients")
    model.weight.data, model.weight.grad = values[LOCAL_RANK], gradients[LOCAL_RANK]
    values, gradients = (rows.chunk(LOCAL_SIZE, dim=1)[LOCAL_RANK] for rows in (values, gradients))
    own = values[LOCAL_RANK]
    own.grad = torch.zeros_like(own)
    optimizer = adamw(own)
    pieces = list(zip(own.grad.split(PIECE), gradients.split(PIECE, dim=1), strict=True))

    def step(number):
        model(number).backward()  # The barrier at its end shows that the host's gradients are all ready.
        requests = []
        for total, terms in pieces:
            torch.add(terms[0], terms[1], out=total)
            for term in terms[2:]:
                total += term
            requests.append(dist.all_reduce(total, group=counterparts, async_op=True))
        gradients.zero_()
        squared_norm = 0
        for request, (total, _) in zip(requests, pieces, strict=True):
            request.wait()
            squared_norm += squared_norm_of(total)
        dist.all_reduce(squared_norm, group=host)
        clipped_step(optimizer, squared_norm)
        for piece in values.split(1 << 16, dim=1):  # It stays in the cache for all its copies.
            for other in set(range(LOCAL_SIZE)) - {LOCAL_RANK}:
                piece[other] = piece[LOCAL_RANK]
        dist.barrier(host)

    return step


def exchange(outgoing, incoming):
    """gloo's send and recv, which are faster than its reduce-scatter and all-gather."""
    others = [rank for rank in range(RANKS) if rank != RANK]
    requests = [dist.irecv(incoming[rank], rank) for rank in others]
    for request in requests + [dist.isend(outgoing[rank], rank) for rank in others]:
        request.wait()


def sharded(model):
    model.weight.grad = torch.zeros(COUNT)
    slices, gradients = model.weight.data.chunk(RANKS), model.weight.grad.chunk(RANKS)
    inbox = {rank: torch.zeros_like(slices[RANK]) for rank in range(RANKS) if rank != RANK}
    own = slices[RANK]
    own.grad = gradients[RANK]
    optimizer = adamw(own)

    def step(number):
        model(number).backward()
        exchange(gradients, inbox)
        for part in inbox.values():
            own.grad += part
        squared_norm = squared_norm_of(own.grad)
        dist.all_reduce(squared_norm)
        clipped_step(optimizer, squared_norm)
        exchange([own] * RANKS, slices)
        model.weight.grad.zero_()

    return step


def engine_step(engine):
    def step(number):
        engine.backward(engine(number))
        engine.step()

    return step


def zero(model):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1,
        "zero_optimization": {"stage": 1},
    }
    return engine_step(deepspeed.initialize(model=model, optimizer=adamw(model.weight), config=config)[0])


def ours(model):
    import dsparam

    return engine_step(dsparam.initialize(model, stream=True))


def ours_on_workers(model):
    """The script's update is all_reduce()'s. A step ends when the next has begun, with a cleared gradient."""
    import dsparam

    optimizer = adamw(model.weight)
    engine = dsparam.initialize(model, optimizer, update="workers")
    steps = engine.steps(itertools.count())
    begun = [next(steps)]

    def step(number):
        for _ in begun.pop():
            engine.backward(model(number))
        clipped_step(optimizer, squared_norm_of(model.weight.grad), terms=1)
        optimizer.zero_grad()
        begun.append(next(steps))

    return step


def bytes_on_the_link():
    """Returns what this host's interface has received and sent."""
    counts = Path("/proc/net/dev").read_text().partition("job:")[2].split()
    return [int(counts[0]), int(counts[8])] if counts else [0, 0]


def main():
    dist.init_process_group("gloo")
    model, starts, ends, link = Model(), [], [], []

    def on_gradient(_):
        dist.barrier()
        starts.append(time.monotonic())

    model.weight.register_post_accumulate_grad_hook(on_gradient)
    trainers = {
        "all_reduce": all_reduce,
        "all_reduce_bf16": all_reduce_bf16,
        "swap_bf16": swap_bf16,
        "two_levels": two_levels,
        "sharded": sharded,
        "deepspeed": zero,
        "dsparam": ours,
        "workers": ours_on_workers,
    }
    step = trainers[SETTINGS["trainer"]](model)
    for number in range(SETTINGS["steps"]):
        step(number)
        ends.append(time.monotonic())
        dist.barrier()  # Or one's next backward pass would take a core from another's boundary.
        link.append(bytes_on_the_link())
    change = model.weight[:: COUNT // 997].tolist()
    print(json.dumps({"starts": starts, "ends": ends, "link": link, "change": change}), flush=True)
    dist.barrier()
    os._exit(0)  # The job need not save or export.


if __name__ == "__main__":
    main()
