# Running the same resume without restore twice does not destroy the checkpoint that the first one kept aside.
# %%
import pathlib

import torch

import nbddp


def train(epoch):
    nbddp.save({"epoch": epoch})


nbddp.notebook_launch(train, args=(100,), nprocs=2, run_dir="r")
# %%
for _ in range(2):
    nbddp.notebook_launch(train, args=(1,), nprocs=2, run_dir="r", resume=True)
# %%
kept = {path.name: torch.load(path)["epoch"] for path in pathlib.Path("r").rglob("*.pt")}
assert 100 in kept.values(), kept
