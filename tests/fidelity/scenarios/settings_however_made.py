"""A library's setting holds on the ranks whichever code made it, and so do large tables and warning filters."""

# %%
import pathlib
import warnings

import nbddp

pathlib.Path("installed_flags-1.0.dist-info").mkdir()
pathlib.Path("installed_flags.py").write_text("""
import os
BY_SCRIPT = BY_NEW_SCRIPT = BY_FUNCTION = BY_MODULE = BY_NAME = BY_METHOD = 0
PID, DEFAULTS, SUFFIXES = os.getpid(), {"size": 1}, [".a"]
class First: level = 0
class Second: level = 0
""")
pathlib.Path("boot.py").write_text("import installed_flags as lib\nlib.BY_SCRIPT = 1\ndel lib")
pathlib.Path("own_setup.py").write_text("""
import numpy
TABLE = numpy.ones((2000, 1000)).T[::2]
ROWS = [[at] for at in range(100_500)]
def _inner():
    import installed_flags
    installed_flags.BY_MODULE = 1
def configure(): _inner()
class Runner:
    def start(self):
        import installed_flags as lib
        lib.BY_METHOD = 1
""")
# %% %run boot.py
# %%
import installed_flags
import own_setup

pathlib.Path("boot.py").unlink()


def set_up():
    import installed_flags as inside

    inside.BY_FUNCTION = 1


def configure(owner, **settings):
    for key, value in settings.items():
        setattr(owner, key, value)


class BadBatch(UserWarning):
    pass


class WorseBatch(BadBatch):
    pass


def look():
    lib = installed_flags
    flags = lib.BY_SCRIPT, lib.BY_FUNCTION, lib.BY_MODULE, lib.BY_NAME, lib.BY_METHOD, lib.First.level, lib.Second.level
    try:
        warnings.warn("odd", WorseBatch, stacklevel=1)
    except BadBatch:
        return flags, lib.DEFAULTS, lib.SUFFIXES, own_setup.TABLE[333, 777], own_setup.ROWS[-1]


set_up(), own_setup.configure(), configure(installed_flags, BY_NAME=1)
runner = own_setup.Runner()
runner.start()
for kind in (installed_flags.First, installed_flags.Second):
    kind.level = 1
installed_flags.DEFAULTS.update(size=2), installed_flags.SUFFIXES.append(".b")
own_setup.TABLE[333, 777], own_setup.ROWS[-1][0] = 5, 6
warnings.filterwarnings("error", category=BadBatch)
expected = (1,) * 7, {"size": 2}, [".a", ".b"], 5, [6]
assert nbddp.notebook_launch(look, nprocs=2, devices="cpu").rank_values == [expected] * 2
assert len(set(nbddp.notebook_launch(lambda: installed_flags.PID, nprocs=2, devices="cpu").rank_values)) == 2
# %% %%ddp 2 --devices cpu
assert look() == expected, look()
# %%
del warnings.filters[0]
# A script that the cell writes after nbddp has first read that cell.
for text, value in ("", 0), ("import installed_flags as lib; lib.BY_NEW_SCRIPT = 1", 1):
    pathlib.Path("late.py").write_text(text)
    get_ipython().run_line_magic("run", "late.py")
    assert nbddp.notebook_launch(lambda: installed_flags.BY_NEW_SCRIPT, nprocs=2, devices="cpu").value == value

# %%
# A library whose submodule adds methods to its classes, as fastai's do.
import importlib

pathlib.Path("extended-1.0.dist-info").mkdir(), pathlib.Path("extended").mkdir()
pathlib.Path("extended/__init__.py").write_text("class Learner: pass")
pathlib.Path("extended/everything.py").write_text("from extended import Learner\nLearner.fit = lambda self: 'fitted'")
importlib.invalidate_caches()
# %%
from extended.everything import Learner

learner = Learner()
run = launch(lambda: learner.fit())
assert run.value == "fitted" and "import extended.everything" in run.source
# %% %%ddp 2
assert learner.fit() == "fitted"
