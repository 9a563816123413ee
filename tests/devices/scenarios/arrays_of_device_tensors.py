# An array over a tensor that the ranks have on their devices reaches them, and follows the notebook's changes.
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


model = nn.Linear(512, 4)
# %% %%ddp 2
with torch.no_grad():
    preds = nbddp.prepare(model)(torch.ones(64, 512, device=KIND))
# %%
array, column, weights = preds.numpy(), preds.numpy()[:, 1], model.weight.detach().numpy()
# %% %%ddp
assert preds.device == model.weight.device == nbddp.device()
assert (array == preds.cpu().numpy()).all() and (weights == model.weight.detach().cpu().numpy()).all()
assert (column == array[:, 1]).all()
# %%
array += 1
total = float(array.sum())
# %% %%ddp
assert float(array.sum()) == total and (array == preds.cpu().numpy()).all() and (column == array[:, 1]).all()
preds.zero_()
# %% %%ddp
assert not array.any() and not column.any()
# %%
assert nbddp.notebook_launch(lambda: (array.any(), preds.device.type), nprocs=2).value == (False, KIND)
