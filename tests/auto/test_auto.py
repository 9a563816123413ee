"""With auto=True a program means what it means in one process."""

import pathlib

import pytest
import scenarios

HERE = pathlib.Path(__file__).parent


@pytest.mark.parametrize("nprocs", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_programs_of_many_styles_are_split_or_say_why_not(nb, nprocs):
    nb.run((HERE / "one_gpu_programs.py").read_text())
    notes = nb.run(f"run = launch(run_all, nprocs={nprocs}, auto=True)").notes
    notes = [note for note in notes if "run.all_weights" not in note]
    nb.run(f"assert_close(run.rank_values, [run_all()] * {nprocs}, rtol=1e-8, atol=1e-9)")
    reasons = nb.value("{name: why for name, (_, why) in PROGRAMS.items() if why}")
    said = {note.partition(" runs whole")[0]: note for note in notes}
    assert said.keys() == reasons.keys() and len(said) == len(notes), notes
    assert [said[name] for name, why in reasons.items() if why not in said[name]] == []


@pytest.mark.parametrize(("nprocs", "seeds"), [(2, range(6)), pytest.param(3, range(6, 40), marks=pytest.mark.slow)])
def test_generated_programs(nb, nprocs, seeds):
    nb.run((HERE / "random_programs.py").read_text())
    nb.run(f"""
        run_all = lambda: [random_program(seed) for seed in {seeds}]
        assert_close(launch(run_all, nprocs={nprocs}, auto=True).rank_values[-1], run_all(), rtol=1e-8, atol=1e-9)
    """)


@scenarios.each_in(
    HERE / "scenarios",
    compiled_models=pytest.mark.slow,
    files_written_from_c=pytest.mark.frameworks,
    loading_as_one=pytest.mark.slow,
    with_the_rest_of_nbddp=pytest.mark.slow,
    with_frameworks=pytest.mark.frameworks,
)
def test_scenario(nb, path):
    scenarios.run(nb, path)
