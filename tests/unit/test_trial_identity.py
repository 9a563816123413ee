"""What a resume takes for the same trial, and for the same code. Each notebook is a new `__main__`."""

import contextlib
import importlib
import json
import sys
import textwrap
import types

import pytest

from nbddp._kernel.experiments.sweep_folder import Layout
from nbddp._supervisor.plan import FolderOptions

NOTEBOOK = """
import argparse, dataclasses, enum, functools, logging, pathlib, torch
from torch import nn

EPOCHS, unused = 3, 1
X, log = torch.randn(8, 2), logging.getLogger("trial")
balance = torch.tensor([1.0, 2.0])
args = argparse.Namespace(decay=0.1, data=pathlib.Path("a"))

class Mode(enum.Enum):
    FAST = 1

@dataclasses.dataclass
class Config:
    width: int = 4
    tags: list = dataclasses.field(default_factory=lambda: ["x"])

class Net(nn.Module):
    "A model."
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5))
    def forward(self, x):
        return self.body(x).tanh()
    @property
    def size(self):
        return 10

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 8
    def __getitem__(self, at):
        return X[at] * 7

@torch.no_grad()
def evaluate():
    return model(X).mean(dim=0)

@functools.cache
def weight(step, *, warm=5):
    return step / warm if step in {"a", "b", "c", 1} else weight(0)

def other():
    return "other"

model, loader = Net(), torch.utils.data.DataLoader(Rows(), batch_size=2)
opt = torch.optim.SGD(model.parameters(), 0.01)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)

def trial(k):
    class Inner:
        "Local."
    for _ in range(EPOCHS):  # each
        log.info(Config(), Mode.FAST, args, Inner)
        print(loader, sched, opt, weight(k), balance)
    return evaluate()
"""


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """Lays a sweep out, with all trials finished. Gives which of them were kept from the last call."""

    def lay_out(source, values="[1]", seed=None, allow=False):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(textwrap.dedent(source), vars(main))
        listed = [{"k": each} for each in eval(values, vars(main))]
        layout = Layout("trial", main.trial, listed, len(listed))
        with contextlib.ExitStack() as cleanup:
            layout.take(FolderOptions(str(tmp_path / "s"), resume=True), seed, cleanup, allow_code_change=allow)
            trials = layout.write(seed=seed or 0)["trials"]
        for trial in trials:
            (folder := tmp_path / "s" / trial["folder"]).mkdir(exist_ok=True)
            (folder / "run.json").write_text(json.dumps({"status": "finished", "result": {}}))
        return [trial["kept"] for trial in trials]

    return lay_out


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("return evaluate()", "return -evaluate()", "trial"),
        ("model(X).mean(", "model(X).sum(", "evaluate"),
        ("mean(dim=0)", "mean(keepdim=0)", "evaluate"),
        ("warm=5", "warm=6", "weight"),
        (".tanh()", ".relu()", "Net"),
        ("return 10", "return 11", "Net"),
        ("Dropout(0.5)", "Dropout(0.2)", "Net, model"),
        ("X[at] * 7", "X[at] * 8", "Rows"),
        ("= 3, 1", "= 4, 1", "EPOCHS"),
        ("decay=0.1", "decay=0.2", "args"),
        ("width: int = 4", "width: int = 5", "Config"),
        ('["x"]', '["y"]', "Config"),
        ("FAST = 1", "FAST = 2", "Mode"),
        ("batch_size=2", "batch_size=4", "loader"),
        ("0.01", "0.02", "opt"),
        ("0.9**step", "0.8**step", "sched"),
        ("[1.0, 2.0]", "[1.0, 5.0]", "balance"),
        ("randn(8, 2)", "randn(9, 2)", "X"),
    ],
)
def test_a_change_is_refused_by_name_until_it_is_allowed(resume, tmp_path, old, new, named):
    resume(NOTEBOOK)
    before, changed = (tmp_path / "s" / "sweep.json").read_text(), NOTEBOOK.replace(old, new)
    with pytest.raises(
        ValueError, match=rf"since: {named}\. .*overwrite=True.*another run_dir.*allow_code_change=True"
    ):
        resume(changed)
    assert (tmp_path / "s" / "sweep.json").read_text() == before
    assert resume(changed, allow=True) == resume(changed) == [True]


@pytest.mark.parametrize(
    "changed",
    [
        NOTEBOOK,  # with other random weights and data
        "\n\n# a comment\n" + NOTEBOOK.replace("# each", "# every\n\n        # epoch"),
        NOTEBOOK.replace("A model.", "The model.").replace("Local.", "Inside."),
        NOTEBOOK.replace("def trial(k):", 'def trial(k):\n    "One trial."'),
        NOTEBOOK.replace("print(loader, sched,", "print(\nloader,\nsched,\n"),
        NOTEBOOK.replace('"other"', '"another"').replace("= 3, 1", "= 3, 2"),
        NOTEBOOK + "model(X).sum().backward(); opt.step(); sched.step(); model.eval(); list(loader); weight(1)",
        NOTEBOOK + NOTEBOOK[NOTEBOOK.index("class Net") : NOTEBOOK.index("class Rows")],  # its cell was run twice
    ],
)
def test_what_is_no_change(resume, changed):
    assert resume(NOTEBOOK) + resume(changed) == [False, True]


def test_another_seed_is_a_change(resume):
    assert resume(NOTEBOOK, seed=1) + resume(NOTEBOOK, seed=1) == [False, True]
    with pytest.raises(ValueError, match="since: the seed"):
        resume(NOTEBOOK, seed=2)


PLAIN = "import collections, functools, types, numpy as np, torch\ndef trial(k): pass\n"


@pytest.mark.parametrize(
    ("first", "equal", "different"),
    [
        ("{1, 9, 17}", "{17, 9, 1}", "{1, 9}"),
        ("{'a': {0, 8}, 'b': 2}", "{'b': 2, 'a': {8, 0}}", "{'a': 2, 'b': {0, 8}}"),
        ("types.SimpleNamespace(a=1, b=2)", "types.SimpleNamespace(b=2, a=1)", "types.SimpleNamespace(a=2, b=1)"),
        ("[(x := [1]), x]", "[[1], [1]]", "([1], [1])"),
        ("collections.OrderedDict(a=1, b=2)", "collections.OrderedDict(a=1, b=2)", "collections.OrderedDict(b=2, a=1)"),
        ("np.float64(0.5)", "0.5", "0.25"),
        ("np.eye(2, 3)", "np.asfortranarray(np.eye(2, 3))", "np.eye(2, 3, 1)"),
        ("torch.eye(2, 3)", "torch.eye(3, 2).T", "torch.eye(2, 3).double()"),
        ("torch.nn.LeakyReLU(0.1)", "torch.nn.LeakyReLU(0.1)", "torch.nn.LeakyReLU(0.2)"),
        ("torch.relu", "torch.relu", "torch.tanh"),
        ("functools.partial(max, key=abs)", "functools.partial(max, key=abs)", "functools.partial(max, key=len)"),
        ("lambda x, *, by=1: x * by", "lambda x, *, by=1: (x * by)", "lambda x, *, by=2: x * by"),
        ("(lambda a: lambda: a)(1)", "(lambda a: lambda: a)(1)", "(lambda a: lambda: a)(2)"),
        ("(by := 1) and (lambda: by)", "(by := 1) and (lambda: by)", "(by := 2) and (lambda: by)"),
        (
            "[w := torch.ones(2), lambda: w][1]",
            "[w := torch.ones(2), lambda: w][1]",
            "[w := -torch.ones(2), lambda: w][1]",
        ),
    ],
)
def test_values_count_by_their_content(resume, first, equal, different):
    assert [resume(PLAIN, f"[{each}]") for each in (first, equal, different)] == [[False], [True], [False]]


def test_a_value_s_code_counts_only_for_its_own_trials(resume):
    source = PLAIN + "def a(): return 1\ndef b(): return 2"
    resume(source, "[a, b]")
    changed = source.replace("return 2", "return 3")
    assert resume(changed, "[a]") == [True]
    with pytest.raises(ValueError, match=r"of 1 of these trials.*since: b\."):
        resume(changed, "[a, b]")


@pytest.mark.parametrize(
    "source",
    [
        "from own_package.losses import loss\ndef trial(k): return loss(k)",
        "import own_package.losses\ndef trial(k): return own_package.losses.loss(k)",
        "def trial(k):\n from own_package import losses\n return losses.loss(k)",
        "from own_package.losses import loss as trial",
    ],
)
def test_the_user_s_modules_count_as_they_are_on_disk(resume, tmp_path, monkeypatch, source):
    (package := tmp_path / "own_package").mkdir()
    (package / "__init__.py").write_text("")
    (package / "scales.py").write_text("SCALE = 2\nUNUSED = 1")
    losses = "from .scales import SCALE\ndef scaled(k): return SCALE * k\ndef loss(k): return scaled(k)\n"
    (package / "losses.py").write_text(losses)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    try:
        resume(source)
        (package / "losses.py").write_text(f'"""Losses."""\n# all of them\n{losses}def unrelated(): pass')
        (package / "scales.py").write_text("SCALE = 2\nUNUSED = 5")
        assert resume(source) == [True]
        (package / "scales.py").write_text("SCALE = 3")
        with pytest.raises(ValueError, match=r"since: own_package\.scales\.SCALE\."):
            resume(source)
    finally:
        for name in [name for name in sys.modules if name.startswith("own_package")]:
            del sys.modules[name]
