"""The ranks compute what the cell would, and the notebook gets what they trained."""

import os
import pathlib

import pytest
import scenarios

HERE = pathlib.Path(__file__).parent
LATER = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, int(os.environ.get("TEST_SEEDS", 3)))]
SEEDS = pytest.mark.parametrize("seed", [0, *LATER])


@scenarios.each_in(
    HERE / "scenarios",
    metrics_count_all_samples=pytest.mark.frameworks,
    accelerate_in_cells=pytest.mark.frameworks,
    hugging_face_stream=pytest.mark.frameworks,
)
def test_scenario(nb, path):
    scenarios.run(nb, path)


@SEEDS
def test_ranks_see_what_a_fork_of_the_kernel_sees(nb, seed):
    nb.run(f"import runpy\nrunpy.run_path({str(HERE / 'random_state.py')!r})['check'](get_ipython(), {seed}, 12)")


@SEEDS
def test_random_notebooks_follow_the_rules(nb, seed):
    nb.run(f"import runpy\nrunpy.run_path({str(HERE / 'random_notebooks.py')!r})['check'](get_ipython(), {seed}, 80)")
