"""Libraries' settings, torch's global hooks, imports for their effect, and the notebook's log file."""

# %%
import io
import logging
import pathlib
import sys

import matplotlib
import pandas
import sklearn
import torch

import nbddp

pathlib.Path("registers_itself.py").write_text("import sys\nsys.was_registered = True")
import registers_itself  # noqa: F401


class Saved:
    pass


@pandas.api.extensions.register_dataframe_accessor("rows")
class Rows:
    def __init__(self, frame):
        self.count = len(frame)


assert nbddp.notebook_launch(lambda: pandas.DataFrame([1, 2]).rows.count, nprocs=2, devices="cpu").value == 2


sklearn.set_config(assume_finite=True)
pandas.set_option("display.max_rows", 7)
matplotlib.rcParams["lines.linewidth"] = 9
torch.serialization.add_safe_globals([Saved])
hook = torch.nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out + 1)
logger, handler = logging.getLogger("training"), logging.FileHandler("train.log")
logger.addHandler(handler), logger.setLevel(logging.INFO)


def look():
    torch.save(Saved(), file := io.BytesIO()), file.seek(0)
    logger.info("from rank %d", nbddp.rank())
    settings = sklearn.get_config()["assume_finite"], pandas.get_option("display.max_rows")
    hooked = torch.nn.Identity()(torch.zeros(())).item()
    return *settings, matplotlib.rcParams["lines.linewidth"], hooked, sys.was_registered, type(torch.load(file))


assert nbddp.notebook_launch(look, nprocs=2, devices="cpu").rank_values == [(True, 7, 9, 1, True, Saved)] * 2
assert sorted(pathlib.Path("train.log").read_text().splitlines()) == ["from rank 0", "from rank 1"]
# %% %%ddp 2 --devices cpu
before = look()
# %%
sklearn.set_config(assume_finite=False), pandas.reset_option("display.max_rows"), matplotlib.rcdefaults()
hook.remove()
# %% %%ddp
after = look()
# %%
logger.removeHandler(handler), handler.close()
others = [each for each in torch.serialization.get_safe_globals() if each is not Saved]
torch.serialization.clear_safe_globals(), torch.serialization.add_safe_globals(others)
assert (before, after) == ((True, 7, 9, 1, True, Saved), (False, 60, 1.5, 0, True, Saved))
assert len(pathlib.Path("train.log").read_text().splitlines()) == 6
