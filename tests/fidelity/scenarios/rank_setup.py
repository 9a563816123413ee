"""What cannot be carried is named once, and the remedy works, on live ranks and on later ones."""

# %%
import pathlib
import sqlite3

import nbddp

pathlib.Path("with_a_database.py").write_text("DB = None\nSETUPS = 0")
import with_a_database as module

module.DB = sqlite3.connect(":memory:")
# %% %%ddp 2 --devices cpu
has_it = module.DB is not None
# %%
(note,) = NOTES
assert not has_it and "with_a_database.DB" in note and "@nbddp.rank_setup" in note


@nbddp.rank_setup
def connect():
    module.DB = sqlite3.connect(":memory:")
    with open(f"setups{nbddp.rank()}", "a") as file:
        file.write("x")


def ask():
    return module.DB.execute("select 7").fetchone()[0]


assert not pathlib.Path("setups0").exists()
# %% %%ddp
answers = nbddp.gather(ask())
# %% %%ddp
answers += nbddp.gather(ask())
# %%
assert answers == [7] * 4 and pathlib.Path("setups1").read_text() == "x" and not NOTES
assert nbddp.notebook_launch(ask, nprocs=2, devices="cpu").rank_values == [7, 7]
assert pathlib.Path("setups1").read_text() == "xx"
del connect
assert nbddp.notebook_launch(lambda: module.DB, nprocs=2, devices="cpu").value is None
module.DB = None
# %% raises TypeError
nbddp.rank_setup(lambda rank: None)
