# Once a launch has replaced the run in a folder, a %%ddp cell that names no folder does not overwrite its checkpoint
# in silence.
# %%
import torch

import nbddp

# %% %%ddp 2 --run-dir r
nbddp.save({"by": "a quick trial"})


# %%
def train():
    nbddp.save({"by": "the long launch"})


run = nbddp.notebook_launch(train, nprocs=2, run_dir="r", overwrite=True)
# %% %%ddp 2
nbddp.save({"by": "another quick trial"})
# %%
by = torch.load(run.checkpoints.last)["by"]
assert by == "the long launch" and "no longer holds" in NOTES[0], (by, NOTES)
