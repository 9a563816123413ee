# When the run's folder is deleted in mid-run, the next save makes it again with all that was logged.
# %%
import shutil

import torch

import nbddp


def job():
    nbddp.log(loss=1.0)
    nbddp.save({"epoch": 1})
    if nbddp.is_main():
        shutil.rmtree("r")
    nbddp.barrier()
    nbddp.save({"epoch": 2})


nbddp.notebook_launch(job, nprocs=2, run_dir="r")
# %%
stored = nbddp.load_run("r")
assert "made again" in NOTES[0] and stored.status == "finished" and stored.metrics["loss"] == [1.0]
assert torch.load(stored.checkpoints.last)["epoch"] == 2
