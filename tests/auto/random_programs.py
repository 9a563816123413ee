"""Seeded training programs: a random stack of layers, some of which look at other rows, with a random loop."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

ROWWISE = [torch.tanh, lambda x: x.softmax(1), lambda x: x.flip(1), lambda x: x - x.mean(1, keepdim=True)]
ACROSS = [lambda x: x.softmax(0), lambda x: x + x.roll(1, 0), lambda x: x / x.abs().max(), lambda x: x - x[:1] / 2]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Stack(nn.Sequential):
    def forward(self, x, y=None):
        out = super().forward(x)
        return out if y is None else (F.cross_entropy(out, y, ignore_index=3), out)


def random_program(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [lambda: nn.Linear(4, 4), lambda: nn.LayerNorm(4), lambda: nn.BatchNorm1d(4, affine=chance.random() < 0.5)]
    kinds += [lambda: Apply(chance.choice(ROWWISE))] * 2 + [lambda: Apply(chance.choice(ACROSS))]
    model = Stack(nn.Linear(4, 4), *(chance.choice(kinds)() for _ in range(chance.randint(1, 4)))).double()
    size, window, has_own_loss = chance.randint(4, 9), chance.randint(1, 3), chance.random() < 0.5
    x = torch.randn(3 * size + chance.randint(2, size), 4, dtype=torch.float64)
    y, losses = torch.arange(len(x)) % 3, []
    y[0] = 3
    opt = torch.optim.SGD(model.parameters(), 0.05, momentum=chance.choice([0, 0.9]))
    for step, (a, b) in enumerate(DataLoader(TensorDataset(x, y), size, shuffle=chance.random() < 0.5), 1):
        loss = model(a, y=b)[0] if has_own_loss else F.cross_entropy(model(a), b)
        loss.backward()
        losses.append(loss.item())
        if not step % window:
            opt.step(), opt.zero_grad()
    with torch.no_grad():
        return losses, model.eval()(x), model.state_dict()
