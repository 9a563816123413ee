# Live ranks see the notebook's working directory after it was deleted and made again, as by a fresh clone and %cd.
# %%
import os
import pathlib
import shutil

os.mkdir("project")
os.chdir("project")
# %% %%ddp 2
x = 1
# %%
os.chdir("..")
shutil.rmtree("project")
os.mkdir("project")
os.chdir("project")
pathlib.Path("data.txt").write_text("new")
# %% %%ddp 2
text = pathlib.Path("data.txt").read_text()
