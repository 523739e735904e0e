"""DiLoCo in plain PyTorch, on the shares that a job with local steps has logged."""

import collections
import copy
import itertools

import torch

OUTER = {"lr": 0.8, "momentum": 0.5}


def shares_of(line):
    """Returns each worker's local steps in a round, as pairs of the step and its samples."""
    ids, shares = iter(line["sample_ids"]), collections.defaultdict(list)
    for name, step, count in line["shares"]:
        shares[name].append((step, list(itertools.islice(ids, count))))
    assert next(ids, None) is None
    return shares


def train(job, model, make_optimizer, loss_of, rate_at=None, clip=None, outer=OUTER):
    """Trains `model`. `loss_of` takes a model and samples, and returns a mean loss and its number of terms.
    `rate_at` takes a step's number. Each logged loss is checked on the way."""
    outer, workers = torch.optim.SGD(model.parameters(), **outer, nesterov=outer["momentum"] > 0), {}
    for line in job.steps:
        changes, loss_sum, total = collections.defaultdict(float), 0, 0
        for name, steps in shares_of(line).items():
            if name not in workers:
                workers[name] = (own := copy.deepcopy(model)), make_optimizer(own)
            (own, optimizer), weight, used = workers[name], 0, set()
            own.load_state_dict(model.state_dict())
            for step, ids in steps:
                for group in optimizer.param_groups if rate_at else ():
                    group["lr"] = rate_at(step)
                optimizer.zero_grad()
                loss, terms = loss_of(own, ids)
                loss.backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(own.parameters(), clip)
                optimizer.step()
                weight, loss_sum = weight + terms, loss_sum + loss.item() * terms
                used |= {i for i, p in enumerate(own.parameters()) if p.grad is not None}
            for i, (before, after) in enumerate(zip(model.parameters(), own.parameters(), strict=True)):
                if i in used:
                    changes[i] += weight * (before - after).detach()
            total += weight
        assert abs(line["loss"] - loss_sum / total) < 1e-4 * loss_sum / total, line["step"]
        for i, p in enumerate(model.parameters()):
            p.grad = changes[i] / total if i in changes else None
        outer.step()
    return model


def check_samples(job, count):
    """Each epoch that has ended has had every sample once, and the rounds have all the steps."""
    for _, lines in itertools.groupby(job.steps, lambda line: line["epoch"]):
        lines = list(lines)
        ids = sorted(i for line in lines for i in line["sample_ids"])
        assert ids == (list(range(count)) if lines[-1]["ends_epoch"] else sorted(set(ids)))
    ends = [line["step"] for line in job.steps]
    assert ends == list(itertools.accumulate(line["local_steps"] for line in job.steps)) != []
