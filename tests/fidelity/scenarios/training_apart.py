"""Parameters that come apart are named. Those that differ on purpose are not."""

# %%
import os

import torch
from torch import nn

import nbddp

model, temperature = nn.Linear(4, 1), nn.Parameter(torch.ones(1))


def fit(net, parameters, scale=1):
    opt = torch.optim.SGD(parameters, lr=0.01)
    for _ in range(10):
        opt.zero_grad(), (net(torch.randn(8, 4)) * scale).square().mean().backward(), opt.step()


def launch(job, **options):
    nbddp.notebook_launch(job, nprocs=2, devices="cpu", **options)


def beside_the_wrapper():
    fit(nbddp.prepare(model), [*model.parameters(), temperature], temperature)


launch(beside_the_wrapper)
# %%
(note,) = NOTES
assert "TRAINING APART: temperature took" in note and temperature != 1
launch(lambda: fit(model, model.parameters()))
# %%
assert "TRAINING APART: model.weight, model.bias took" in NOTES[0]
launch(beside_the_wrapper, env={"NBDDP_DRIFT_CHECK": 0})
os.environ["NBDDP_DRIFT_CHECK"] = "0"
launch(beside_the_wrapper)
del os.environ["NBDDP_DRIFT_CHECK"]


def an_ensemble():
    own = nn.Linear(4, 1)
    fit(own, own.parameters())


def averaged_by_hand():
    for each in (own := nn.Linear(4, 1)).parameters():
        torch.distributed.broadcast(each.data, 0)
        each.register_post_accumulate_grad_hook(lambda each: torch.distributed.all_reduce(each.grad))
    fit(own, own.parameters())


launch(an_ensemble), launch(averaged_by_hand)
stages = [nn.Linear(4, 1), nn.Linear(4, 1)]
launch(lambda: fit(stages[nbddp.rank()], stages[nbddp.rank()].parameters()))


# The remedy.
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, x):
        return self.model(x) * self.temperature


whole = Scaled()
launch(lambda: fit(nbddp.prepare(whole), whole.parameters()))
# %%
assert "APART" not in SHOWN, NOTES
