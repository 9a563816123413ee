"""What an export writes, and what a run knows of its code. `test_exported_weights.py` runs the scripts."""

import pathlib

import pytest
import scenarios
from exports import CHECKING
from kernels import ROOT

import nbddp


@scenarios.each_in(pathlib.Path(__file__).parent / "scenarios")
def test_scenario(nb, path):
    nb.run(CHECKING)
    scenarios.run(nb, path)


def test_a_released_sweep_has_no_source_and_says_so():
    runs = nbddp.list_runs(ROOT / "tests/data/sweep-9b64866")
    with pytest.raises(RuntimeError, match="no source: an earlier nbddp wrote its folder"):
        runs[0].source
    assert runs.diff().without_source == list(range(len(runs))) and list(runs.diff().values) == ["steps"]
