"""The first cell of each scenario here: a language model with tied weights, and a loop for any number of ranks."""

import copy

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import nbddp


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, width + 1), nn.Linear(width + 1, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class LM(nn.Module):
    def __init__(self, width=8, depth=3):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(width))
        self.register_buffer("table", torch.empty(width), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.table = torch.arange(len(self.table)).cos().to(self.table)

    def forward(self, tokens):
        x = self.embed(tokens) * self.scale + self.table
        for block in self.blocks:
            x = block(x)
        return self.head(x) / 4


TOKENS = torch.arange(12 * 5).remainder(11).view(12, 5)


def new_lm(*sizes, meta=False):
    torch.manual_seed(0)
    with torch.device("meta" if meta else "cpu"):
        return LM(*sizes).double()


def loss_of(net):
    tokens = TOKENS[nbddp.rank() :: nbddp.world_size()].to(nbddp.device() if nbddp.world_size() > 1 else "cpu")
    return F.cross_entropy(net(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def steps(net, opt, count=1):
    for _ in range(count):
        loss_of(net).backward()
        opt.step()
        opt.zero_grad()


def adam(net):
    return torch.optim.AdamW([each for each in net.parameters() if each.requires_grad], 0.01)


def write_weights(model, path):
    save_file({key: each for key, each in model.state_dict().items() if key != "head.weight"}, path)


def check(ours, theirs):
    states = [each.state_dict() if hasattr(each, "state_dict") else each for each in (ours, theirs)]
    assert_close(*states, check_device=False, atol=1e-7, rtol=1e-6)


twin = new_lm()
twin_opt = adam(twin)
untrained = copy.deepcopy(twin)
