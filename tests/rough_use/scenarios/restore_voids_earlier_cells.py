# A restore that finds no checkpoint leaves what earlier cells logged into the folder.
# %%
import nbddp

# %% %%ddp 2 --run-dir r
nbddp.log(baseline_accuracy=0.5)
# %% %%ddp 2
start = nbddp.restore({"epoch": 0})["epoch"]
nbddp.log(loss=1.0)
# %%
names = sorted(nbddp.load_run("r").metrics)
assert names == ["baseline_accuracy", "loss"], names
