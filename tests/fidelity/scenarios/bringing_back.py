"""`bring_back`, parts of what stays on the ranks, and attributes that cannot be sent."""

# %%
import threading

import numpy as np
import pandas
import torch
from sklearn.preprocessing import StandardScaler

import nbddp

steps, history, table, scaler = 0, [], pandas.DataFrame({"loss": [1.0]}), StandardScaler()
model = torch.nn.Linear(1, 1)


def job():
    global steps
    steps += 1
    history.append(steps)
    table.loc[len(table)] = 2.0
    scaler.fit(np.array([[0.0], [4.0]]))
    model.bias.data.fill_(steps)
    model.lock = threading.Lock()


nbddp.notebook_launch(job, nprocs=2, devices="cpu")
assert (steps, history, len(table), model.bias.item()) == (0, [], 1, 1) and not hasattr(model, "lock")
# %%
assert "bring_back=True" in SHOWN and "model.lock stays on the ranks" in SHOWN
nbddp.notebook_launch(job, nprocs=2, devices="cpu", bring_back=["history"])
assert (steps, history, len(table)) == (0, [1], 1)
nbddp.notebook_launch(job, nprocs=2, devices="cpu", bring_back=True)
assert (steps, history, list(table.loss), scaler.mean_[0]) == (1, [1, 1], [1, 2], 2)
# %% raises ValueError
nbddp.notebook_launch(job, nprocs=2, devices="cpu", bring_back=["histroy"])
# %% %%ddp 2 --devices cpu
runner = {"lock": threading.Lock(), "state": StandardScaler().fit([[nbddp.rank()]])}
# %% raises RuntimeError %ddp pull runner
# %% %ddp pull runner["state"].mean_[0] --rank 1
# %%
assert runner["state"].mean_[0] == 1


def with_a_hook():
    lock = threading.Lock()
    model.register_forward_hook(lambda *_: lock.locked() or None)
    model.bias.data.fill_(9)


nbddp.notebook_launch(with_a_hook, nprocs=2, devices="cpu")
# %%
assert model.bias == 9 and not model._forward_hooks and "All came back but" in SHOWN
