"""A module's globals follow the rules of variables, and looking at them runs none of their code."""

# %%
import pathlib

import torch

import nbddp

pathlib.Path("both_ways.py").write_text("""
import torch
class Touchy:
    __slots__ = ()
    def __getattr__(self, name): raise SystemExit("looked at")
    __eq__ = __repr__ = __len__ = __bool__ = lambda *_: 1 / 0
touchy, LR, EPOCHS, history, model = Touchy(), 0.1, 1, [], torch.nn.Linear(2, 1)
def step(): model.bias.data += 1
""")
import both_ways
from both_ways import history, model

both_ways.LR = 0.2
model.bias.data.zero_()
# %% %%ddp 2 --devices cpu
both_ways.LR *= 2
both_ways.history.append(len(history))
history.append(len(both_ways.history))
# %%
assert (both_ways.LR, history) == (0.4, [0, 1]) and both_ways.history is history
both_ways.EPOCHS = 3
nbddp.notebook_launch(lambda: both_ways.step(), nprocs=2, devices="cpu")
assert model.bias.item() == 1 and both_ways.model is model
# %% %%ddp
seen = both_ways.LR, both_ways.EPOCHS, both_ways.model.bias.item()
# %%
assert seen == (0.4, 3, 1) and torch.is_tensor(model.bias)
