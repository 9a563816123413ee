# When one rank skips an all_reduce in a DDP loop, the error says where in the notebook the ranks were.
# %%
import re

import torch
import torch.distributed as dist

import nbddp

model = torch.nn.Linear(8, 1)


def job():
    net = nbddp.prepare(model)
    opt = torch.optim.SGD(net.parameters(), lr=0.01)
    for step in range(20):
        loss = net(torch.ones(4, 8)).sum()
        opt.zero_grad()
        loss.backward()
        opt.step()
        if not (step == 10 and nbddp.rank() == 1):
            dist.all_reduce(loss.detach())


# %% raises WorkerError
nbddp.notebook_launch(job, nprocs=2, timeout=20)
# %%
told = SHOWN[SHOWN.index("collectives don't match") :]
assert re.search(r"rank 0 was in all_reduce at Cell In\[\d+\], line \d+; rank 1 was in .+ at Cell", told), told
assert "preamble" not in told
