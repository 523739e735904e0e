"""A small PyTorch model of sequences, and one process that trains it on a job's steps."""

import numpy as np
import torch
from torch import nn

VOCABULARY = 11
LENGTHS = np.random.default_rng(0).integers(2, 9, 40).tolist()
DATA = [
    torch.randint(VOCABULARY, (n,), generator=torch.Generator().manual_seed(i)) for i, n in enumerate(LENGTHS)
]


class Model(nn.Module):
    """Its head is tied to its embedding, `frozen` is frozen, and `rare` is used for the token 0 only."""

    def __init__(self, seed=0):
        super().__init__()
        self.embed, self.mix = nn.Embedding(VOCABULARY, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.ones(6), requires_grad=False)
        self.rare = nn.Parameter(torch.ones(6))
        dice = torch.Generator().manual_seed(seed)
        for p in (self.embed.weight, *self.mix.parameters()):
            p.data = torch.randn(p.shape, generator=dice) / 2

    def forward(self, tokens):
        hidden = self.mix(self.embed(tokens.clamp(min=0)[:, :-1])).tanh() * self.frozen
        if (rows := tokens[:, 0] == 0).any():
            hidden = hidden + rows[:, None, None] * self.rare
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), tokens[:, 1:])


def collate(samples):
    return nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-100)


def batch_of(indices):
    return collate([DATA[i] for i in indices])


def targets(tokens):
    return (tokens[:, 1:] >= 0).sum()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)


def config(batch=8, **dsparam):
    return {"gradient_clipping": 0, "train_batch_size": batch, "dsparam": {"log_samples": True} | dsparam}


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).double()


def one_process(job, make_optimizer=sgd, make_scheduler=None, clip=None, set_to_none=True):
    """Checks each logged loss and rate on the way. Returns the parameters after each step, from step 0."""
    model = Model()
    optimizer, history = make_optimizer(model), [flat(model)]
    scheduler = make_scheduler and make_scheduler(optimizer)
    for step in job.steps:
        optimizer.zero_grad(set_to_none)
        loss = model(batch_of(step["sample_ids"]))
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        np.testing.assert_allclose(
            [step["loss"], step["lr"]], [loss.item(), optimizer.param_groups[0]["lr"]], rtol=1e-4
        )
        optimizer.step()
        if scheduler:
            scheduler.step()
        history.append(flat(model))
    return history


def distance(got, history):
    return ((got - history[-1]).norm() / (history[-1] - history[0]).norm()).item()


def exported(job):
    model = Model()
    missing = model.load_state_dict({k: torch.tensor(v) for k, v in job.weights.items()}, strict=False)
    assert sorted(missing.missing_keys) == ["frozen", "head.weight"] and not missing.unexpected_keys
    return flat(model)
