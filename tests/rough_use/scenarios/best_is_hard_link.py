# Putting an older copy back as last.pt leaves best.pt as it was.
# %%
import shutil

import torch

import nbddp


def job(epoch, score):
    nbddp.restore({"epoch": 0})
    nbddp.save({"epoch": epoch}, score=score, mode="min")


run = nbddp.notebook_launch(job, args=(1, 0.9), nprocs=2, run_dir="r")
shutil.copy(run.checkpoints.last, "backup.pt")
run = nbddp.notebook_launch(job, args=(2, 0.1), nprocs=2, run_dir="r", resume=True)
shutil.copy("backup.pt", run.checkpoints.last)
best = torch.load(run.checkpoints.best)["epoch"]
assert best == 2, f"best.pt now holds epoch {best}"
