# A cell whose run folder is refused changes nothing: the ranks keep their variables.
# %%
import nbddp

nbddp.notebook_launch(lambda: 1, nprocs=1, run_dir="taken")
# %% %%ddp 2
mine = nbddp.rank()
# %% raises FileExistsError %%ddp 2 --timeout 600 --run-dir taken
pass
# %%
assert "already holds a run" in SHOWN
# %% %ddp pull mine --rank 1
assert mine == 1
