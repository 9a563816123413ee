"""A wrapper in an attribute outlives its ranks, and one follows a change of dtype."""

# %%
import types

import torch

import nbddp


class Learner:
    def __init__(self):
        self.net = torch.nn.Linear(4, 1)

    def fit(self):
        opt = torch.optim.SGD(self.net.parameters(), lr=0.1)
        for _ in range(3):
            x = torch.randn(8, 4).to(next(self.net.parameters()))
            opt.zero_grad(), self.net(x).square().mean().backward(), opt.step()
        ours, theirs = nbddp.gather([each.tolist() for each in self.net.parameters()])
        assert ours == theirs
        return ours


learner, seen = Learner(), types.SimpleNamespace()
# %% %%ddp 2 --devices cpu --display text
learner.net = nbddp.prepare(learner.net)
seen.first = learner.fit()
# %%
assert "Differ" not in SHOWN and type(learner.net) is torch.nn.Linear
learner.net.double()
# %% %%ddp
seen.second = learner.fit()
# %% %%ddp --fresh
seen.third = learner.fit()
# %%
last = nbddp.notebook_launch(learner.fit, nprocs=2, devices="cpu").value
assert seen.first != seen.second != seen.third != last == [each.tolist() for each in learner.net.parameters()]
assert learner.net.weight.dtype is torch.float64
nets = {"first": [torch.nn.Linear(4, 1)]}
# %% %%ddp
nets["first"][0] = nbddp.prepare(nets["first"][0])
# %% %%ddp --fresh
is_wrapped = isinstance(nets["first"][0], torch.nn.parallel.DistributedDataParallel)
# %%
assert is_wrapped and type(nets["first"][0]) is torch.nn.Linear
