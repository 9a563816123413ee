"""A later torch may drop any private name."""

import ast
import os
import pathlib
import sys
import tomllib

import pytest
import torch
from kernels import PRELUDE, ROOT, TRAINING
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from resumable import JOB

import nbddp
from nbddp._compat import internals

OF_EVERY_PICKLED_MODEL = {"_modules", "_parameters"}
NOT_TORCHS = {
    "_study_id",
    *("_replace", "_asdict", "_make", "_getframe", "_current_frames", "_current_exceptions", "_run_exitfuncs"),
    *("_clear", "_shutdown", "_config", "_repr_mimebundle_", "_private", "_registry"),
}


def test_private_names_of_torch_are_reached_only_through_find():
    sources = pathlib.Path(nbddp.__file__).parent.rglob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}
    assert private >= OF_EVERY_PICKLED_MODEL and private - own - NOT_TORCHS == OF_EVERY_PICKLED_MODEL - own


def test_this_torch_costs_no_feature():
    assert not internals.lost_features(torch)


@pytest.mark.parametrize(
    "shipped",
    ["torch 2.6.0a0+ecf3bae40a.nv25.1", "torch 2.6.0+cu124", "torch 3.0.0", "ipywidgets 7.7.1", "Python 3.15.0"],
)
def test_installing_replaces_nothing_that_a_platform_ships(shipped):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    name, version = shipped.split()
    assert version in {**wanted, "Python": SpecifierSet(project["requires-python"])}[name]


@pytest.mark.slow
def test_without_any_of_them_a_job_still_trains_stops_resumes_and_recovers(new_kernel, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "from nbddp._compat import internals\ninternals.find = lambda owner, path, default=None: default"
    )
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    kernel = new_kernel(env, f"{PRELUDE}%load_ext nbddp\n{TRAINING}")

    @kernel.run
    def cell():
        global alone
        assert launch(lambda: sys.modules["nbddp._compat.internals"].find(torch, "_C")).value is None
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 12)
        launch(train, 2), launch(train, 2, 2)
        odd = torch.eye(2).to_sparse(), torch.tensor([1j]).conj().imag, nn.Parameter(torch.ones(1))
        assert_close(launch(lambda: odd).value, odd)

    assert len(cell.notes) == 1 and "nbddp does without stopping between batches" in cell.notes[0]
    kernel.run("%%ddp 2 --devices cpu\nnet = nbddp.prepare(model)\nfit(net, opt, 4, 4)")
    kernel.fail("%%ddp\ndist.barrier() if nbddp.rank() else 1 / 0", "ZeroDivisionError")
    kernel.run("%%ddp\nfit(net, opt, 4, 8)")
    kernel.run("%ddp stop\nassert_close(model.state_dict(), alone.state_dict())")

    cell = kernel.start("launch(lambda: (train(1), print('going'), train(10**6)))")
    kernel.wait_for_output(cell, "going")
    kernel.interrupt()
    assert "are updated" in kernel.finish(cell).error["evalue"]

    kernel.run(JOB)

    @kernel.run
    def _():
        def die(step):
            assert step != 7 or os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"

        run = launch(job, kwargs=dict(hook=die), run_dir="broken", max_restarts=1, seed=1)  # noqa: F821
        assert run.metrics["loss"] == launch(job, run_dir="whole", seed=1).metrics["loss"]  # noqa: F821

    kernel.check_clean()
