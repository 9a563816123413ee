# Freeing device memory in mid-cell costs no object its identity, and the notebook no change.
# %%
import torch
from torch import nn

import nbddp

KIND = torch.accelerator.current_accelerator().type


def loop(net, opt):
    for _ in range(2):
        opt.zero_grad()
        net(torch.randn(4, 512, device=KIND)).square().mean().backward()
        opt.step()


model = first = nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 1))
opt, stash, weight = torch.optim.AdamW(model.parameters()), [], model[0].weight
# %% %%ddp 2
import gc

loop(nbddp.prepare(model), opt)
assert not stash
# %% %%ddp
stash.append((model, opt))
model = opt = None
gc.collect()
model, opt = stash.pop()
loop(nbddp.prepare(model), opt)
trained = model[0].weight.sum().item()
# %%
assert model is first and model[0].weight is weight is opt.param_groups[0]["params"][0]
assert abs(weight.sum().item() - trained) < 1e-4 and opt.state[weight]["step"] == 4
# %% %%ddp
with torch.no_grad():
    model[0].weight.fill_(3)
del model, opt
gc.collect()
# %%
assert "model" not in globals() and (first[0].weight == 3).all()
