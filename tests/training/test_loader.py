"""`nbddp.loader` keeps what it is given, and over all ranks gives each sample once."""

import pathlib
import shutil

import pytest
import scenarios
from kernels import ROOT

HERE = pathlib.Path(__file__).parent


@pytest.mark.parametrize(
    ("nprocs", "count", "workers"),
    [(2, 2, 0), pytest.param(3, 3, 0, marks=pytest.mark.slow), pytest.param(2, 2, 4, marks=pytest.mark.slow)],
)
def test_random_loaders_give_one_processs_samples(nb, nprocs, count, workers):
    nb.run((HERE / "random_loaders.py").read_text())
    assert (
        nb.value(f"launch(run, {nprocs + workers}, {count}, {workers}, nprocs={nprocs}).rank_values") == [[]] * nprocs
    )


@scenarios.each_in(HERE / "scenarios", ranks_come_apart=pytest.mark.slow, streams_and_samplers=pytest.mark.slow)
def test_scenario(nb, path):
    scenarios.run(nb, path)


def test_a_resume_gives_the_orders_of_an_unbroken_run_also_from_9b64866(nb, tmp_path):
    shutil.copytree(ROOT / "tests" / "data" / "orders-9b64866", tmp_path / "old")
    nb.run((ROOT / "tests" / "support" / "seeded_orders.py").read_text())

    @nb.run
    def _():
        import json

        def resumed(folder):
            return [list(each.values()) for each in launch(draws, run_dir=folder, resume=True).rank_values]  # noqa: F821

        with open("old/later_draws.json") as file:
            later = json.load(file)
        with pytest.raises(ZeroDivisionError):  # the checkpoints that are written meanwhile keep the old rules
            launch(draws, 9, run_dir="old", resume=True)  # noqa: F821
        assert resumed("old") == [each[3:] for each in later]

        whole = [list(each.values()) for each in launch(draws, seed=3, run_dir="whole").rank_values]  # noqa: F821
        with pytest.raises(ZeroDivisionError):
            launch(draws, 6, seed=3, run_dir="new")  # noqa: F821
        assert resumed("new") == [each[6:] for each in whole]
        assert len({tuple(step[at] for step in whole[0]) for at in range(0, 10, 2)}) == 5
