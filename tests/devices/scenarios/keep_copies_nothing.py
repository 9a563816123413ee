# --keep leaves a model on the ranks, unread, and using it then copies only what changed.
# %%
import os

import simdevice
import torch
from torch import nn

import nbddp

KIND = torch.accelerator.current_accelerator().type


def loop(net, opt):
    for _ in range(2):
        opt.zero_grad()
        net(torch.randn(4, 512, device=KIND)).square().mean().backward()
        opt.step()


def copied():
    return max(simdevice.stats(pid, reset=True).to_host for pid in pids)


model = alias = nn.Sequential(nn.Linear(512, 1024).requires_grad_(False), nn.Linear(1024, 16))
opt, before = torch.optim.AdamW(model[1].parameters()), model[1].weight.detach().clone()
# %% %%ddp 2 --keep model,opt
net, pids = nbddp.prepare(model), nbddp.gather(os.getpid())
loop(net, opt)
# %%
assert "Stay on the ranks: model, net, opt" in SHOWN and "Differ" not in SHOWN, SHOWN
assert copied() < 1000
# %% %%ddp
loop(net, opt)
trained = model[1].weight.sum().item()
# %%
assert copied() < 1000 and "Differ" not in SHOWN
# %%
assert model is alias and abs(model[1].weight.sum().item() - trained) < 1e-4 and copied() < 4.1 * before.nbytes
assert opt.state[model[1].weight]["step"] == 4
model[0].bias.zero_()
# %% %%ddp
assert not model[0].bias.any()
loop(net, opt)
# %%
assert opt.state[model[1].weight]["step"] == 6 and "Differ" not in SHOWN and not NOTES, SHOWN
