"""Usage: gpu_check_engine.py daemons|workers|plain FILE

Trains a perceptron on a GPU, as a worker with the update in that place, or as one plain process. It writes
how far each parameter has moved, one to a line. It needs nothing but torch and NumPy.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, STEPS, WIDTH = 32, 6, 768


def flatten(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).cpu().numpy()


def main(update, file):
    torch.manual_seed(0)
    inputs = torch.randn(BATCH * STEPS, 16)
    data = TensorDataset(inputs, inputs[:, :4].sin())
    layers = nn.Linear(16, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 4)
    model = nn.Sequential(*layers).cuda()
    first = flatten(model)
    # With its usual epsilon, Adam would make much of the rounding in a gradient that is nearly zero.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-3)

    if update == "plain":
        steps, backward = ([batch] for batch in DataLoader(data, BATCH)), torch.Tensor.backward
    else:
        import dsparam

        engine = dsparam.initialize(model, optimizer, update=update, batch_size=BATCH, micro_batch=2)
        steps, backward = engine.steps(data), engine.backward
    for step in steps:
        for x, y in step:
            backward(nn.functional.mse_loss(model(x.cuda()), y.cuda()))
        optimizer.step()
        optimizer.zero_grad()
    if update == "plain" or engine.is_main:
        np.savetxt(file, flatten(model) - first, "%.8e")


if __name__ == "__main__":
    main(*sys.argv[1:])
