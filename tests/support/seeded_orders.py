"""A job with every kind of order. `tests/data/orders-9b64866` is its run on that commit, which failed at step 6."""

import torch
from torch.utils import data

import nbddp


def draws(dies_at=None):
    """What this rank is given at each step that it makes."""
    torch.manual_seed(7)
    model, rows, drawn = torch.nn.Linear(1, 1), torch.arange(16), {}
    net, opt = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.0)
    loaders = [
        nbddp.loader(rows, 2, shuffle=True),
        nbddp.loader(rows, 2, shuffle=True),
        nbddp.loader(data.DataLoader(rows, 2, shuffle=True)),
        nbddp.loader(data.DataLoader(rows, 2, sampler=data.DistributedSampler(rows))),
        nbddp.loader(torch.arange(20), 2, sampler=data.SubsetRandomSampler(range(16))),
    ]
    state = nbddp.restore({"model": net, "epoch": 0, "step": 0})
    step = state["step"]
    for epoch in range(state["epoch"], 4):
        for batches in zip(*loaders, strict=True):
            if step == dies_at:
                raise ZeroDivisionError
            net(torch.ones(1)).backward(), opt.step()
            drawn[step] = torch.cat(batches).tolist()
            nbddp.save({"model": net, "epoch": epoch, "step": (step := step + 1)})
    return drawn
