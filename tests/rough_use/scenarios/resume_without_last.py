# A resume in a folder that has best.pt but has lost last.pt refuses or says so. It does not start over in silence.
# %%
import os
import shutil

import nbddp


def train(epochs):
    start = nbddp.restore({"epoch": 0})["epoch"]
    for epoch in range(start, epochs):
        nbddp.log(loss=1.0)
        nbddp.save({"epoch": epoch + 1}, score=-epoch, mode="min")
    return start


run = nbddp.notebook_launch(train, args=(5,), nprocs=2, run_dir="r")
os.remove(run.checkpoints.last)
start = None
# %% raises FileNotFoundError
start = nbddp.notebook_launch(train, args=(6,), nprocs=2, run_dir="r", resume=True).value
# %%
assert start is None and "copy best.pt to last.pt" in SHOWN
shutil.copy("r/checkpoints/best.pt", "r/checkpoints/last.pt")
assert nbddp.notebook_launch(train, args=(6,), nprocs=2, run_dir="r", resume=True).value == 5
