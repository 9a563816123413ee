# What the notebook adds to a model joins it on the ranks' devices, wherever the notebook has the model.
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


def check(kind, batches):
    assert {each.device.type for each in model.state_dict().values()} == {kind}
    assert model[1].num_batches_tracked.item() == batches
    for state in states:
        torch.testing.assert_close(dict(model.state_dict()), state, check_device=False, rtol=0, atol=0)


def train():
    loop(nbddp.prepare(model), torch.optim.AdamW(model.parameters()))
    return on_the_ranks()


def on_the_ranks():
    assert {each.device for each in model.state_dict().values()} == {nbddp.device()}
    return nbddp.gather({name: each.cpu() for name, each in model.state_dict().items()})


model = nn.Sequential(nn.Linear(512, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
# %% %%ddp 2
net = nbddp.prepare(model)
model.mask = torch.ones(1, device=KIND)
states = train()
# %%
model[-1] = head = nn.Linear(8, 7)
model.register_buffer("count", torch.zeros(()))
model.mask, model.labels, untrained = torch.zeros(1), torch.arange(3), head.weight.detach().clone()
# %% %%ddp
assert model.mask.device == nbddp.device() and model.labels.is_cpu
loop(net, torch.optim.AdamW(model.parameters()))
states = on_the_ranks()
# %%
check("cpu", 4)
assert model[-1] is head and not torch.equal(head.weight, untrained)
model.to(KIND)
# %% %%ddp
states = train()
# %%
check(KIND, 6)
model.cpu()
# %% %%ddp
states = on_the_ranks()
# %%
check("cpu", 6)
model = nn.Sequential(*model[:2], nn.Linear(8, 2))  # a new model around parts that the ranks have moved
# %% %%ddp
states = on_the_ranks()
# %%
check("cpu", 6)
split = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
# %% %%ddp
split[1].to(KIND)
# %%
split[0], split[1] = nn.Linear(2, 3), nn.Linear(3, 2)
# %% %%ddp
assert [each.weight.device.type for each in split] == ["cpu", KIND]
