"""Random plain and %%ddp cells leave the notebook as the same cells would in one process."""

import pathlib

import pytest


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.anywhere), *range(1, 6)])
def test_random_cells_match_one_process(nb, seed):
    program = pathlib.Path(__file__).with_name("random_cells.py")
    nb.run(f"""
        import runpy
        runpy.run_path({str(program)!r})["check"](get_ipython(), seed={seed}, cells=60)
    """)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_cells_with_long_containers_match_one_process(nb, seed):
    program = pathlib.Path(__file__).with_name("random_cells.py")
    nb.run(f"""
        import runpy
        runpy.run_path({str(program)!r})["check"](get_ipython(), seed={seed}, cells=30, long=True)
    """)
