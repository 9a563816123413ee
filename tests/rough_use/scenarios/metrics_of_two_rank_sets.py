# After the cell ranks restart, the folder keeps the old ranks' metrics and does not blend them with the new ranks'.
# %%
import nbddp

# %% %%ddp 2 --run-dir r
for _ in range(6):
    nbddp.log(loss=100.0)
# %% %%ddp 1
for _ in range(3):
    nbddp.log(loss=1.0)
# %%
stored = nbddp.load_run("r").metrics["loss"]
assert stored == [100.0] * 6 + [1.0] * 3, stored
# %% %%ddp
nbddp.log(loss=2.0, step=0)
# %%
assert nbddp.load_run("r").metrics["loss"][:2] == [2.0, 100.0]
