"""Any sequence of plain and %%ddp cells, pulls, pushes, errors and restarts gives what one process would."""

import os
import pathlib

import pytest

PROGRAM = pathlib.Path(__file__).with_name("random_cells.py")
LATER = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, int(os.environ.get("TEST_SEEDS", 5)))]


def check(nb, seed, steps, **options):
    nb.run(f"import runpy\nrunpy.run_path({str(PROGRAM)!r})['check'](get_ipython(), {seed}, {steps}, **{options})")


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.anywhere), 1, *LATER])
def test_random_cells_match_one_process(nb, seed):
    check(nb, seed, 60)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.anywhere), 1, *LATER])
def test_random_cells_with_values_that_stay_on_the_ranks(nb, seed):
    check(nb, seed, 80, staying=True)


@pytest.mark.parametrize("seed", [0, *LATER])
def test_random_cells_with_long_containers_match_one_process(nb, seed):
    check(nb, seed, 30, long=True, staying=bool(seed % 2))
