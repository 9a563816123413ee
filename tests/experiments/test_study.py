"""An Optuna study whose trials are stopped, or whose kernel dies."""

import contextlib
import itertools
import sqlite3

import pytest
from kernels import wait_until

from nbddp._kernel.experiments.study import StudySource

optuna = pytest.importorskip("optuna")
pytestmark = pytest.mark.filterwarnings("error", "ignore::optuna.exceptions.ExperimentalWarning")

SPACE = {"a": [0, 1], "b": [0, 1, 2]}
SAMPLERS = {
    "grid": lambda: optuna.samplers.GridSampler(SPACE, seed=0),
    "brute force": lambda: optuna.samplers.BruteForceSampler(seed=0),
}


def call(trial, name, *arguments):
    return trial.answer(0, ("call", name, arguments, {}))


def suggest(trial, names):
    return tuple(call(trial, "suggest_int", name, 0, max(SPACE[name])) for name in names)


def storage_of(kind, folder):
    if kind == "journal":
        return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(folder / "log")))
    return None if kind == "memory" else f"sqlite:///{folder}/study.db"


@pytest.mark.parametrize("storage", ["memory", "sqlite", "journal"])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_stopped_trials_run_again_however_far_they_had_got(sampler, storage, tmp_path):
    study = optuna.create_study(sampler=SAMPLERS[sampler](), storage=storage_of(storage, tmp_path))
    source = StudySource(study)
    stopped = [source.begin(index, {}) for index in range(3)]
    for trial, names in zip(stopped, ("ab", "a", ""), strict=True):
        suggest(trial, names)
        call(trial, "report", 9.0, 0)
    for trial in stopped:
        trial.end("stopped")

    source, tried = StudySource(study), []
    while (trial := source.begin(len(tried), {})) is not None:
        tried.append(suggest(trial, "ab"))
        call(trial, "report", 1.0, 0)
        trial.answer(0, ("value", 0.0))
        trial.end("finished")
    assert sorted(tried) == list(itertools.product(*SPACE.values()))
    assert [(each.state.name, each.intermediate_values) for each in study.trials] == [("COMPLETE", {0: 1.0})] * 6


def test_a_trial_beats_while_it_runs_and_one_that_has_gone_silent_fails(tmp_path):
    storage = optuna.storages.RDBStorage(f"sqlite:///{tmp_path}/study.db", heartbeat_interval=1, grace_period=600)
    source = StudySource(study := optuna.create_study(storage=storage))
    living, dead = source.begin(0, {}), source.begin(1, {})
    dead._heartbeat.stop()  # as when its kernel is killed
    with contextlib.closing(sqlite3.connect(tmp_path / "study.db", isolation_level=None)) as database:
        assert database.execute("UPDATE trial_heartbeats SET heartbeat = '2000-01-01 00:00:00'").rowcount == 2
        wait_until(lambda: database.execute("SELECT 1 FROM trial_heartbeats WHERE heartbeat > '2001-01'").fetchall())
    source.begin(2, {}).end("stopped")
    assert [each.state.name for each in study.trials] == ["RUNNING", "FAIL", "WAITING"]
    living.end("failed")


@pytest.mark.slow
def test_a_stopped_sweep_resumes_with_the_whole_grid(nb):
    @nb.run
    def _():
        import optuna

        def objective(trial):
            n = trial.suggest_int("n", 1, 3)
            while trial.number == 1 and not os.path.exists("resumed"):
                open("began", "w").close()
                time.sleep(0.01)
            return n

        def sweep(**options):
            sampler = optuna.samplers.GridSampler({"n": [1, 2, 3]})
            study = optuna.create_study(study_name="s", storage="sqlite:///s.db", sampler=sampler, load_if_exists=True)
            return study, nbddp.sweep(
                objective, study, n_trials=3, devices="cpu", max_parallel=1, run_dir="s", **options
            )

        _, runs = sweep(background=True)
        while not os.path.exists("began"):
            time.sleep(0.01)
        runs.stop(), open("resumed", "w").close()
        study, runs = sweep(resume=True)
        assert sorted(each.value for each in study.trials) == sorted(runs.values) == [1, 2, 3]


def test_a_trial_whose_result_the_disk_refused_runs_again_on_a_resume(nb):
    @nb.run
    def _():
        import shutil

        import optuna

        def objective(trial):
            n = trial.suggest_int("n", 1, 3)
            if trial.number == 0 and not os.path.exists("mended"):
                os.makedirs("s/trial-000/result/value0.pt/in-the-way")
            return n

        study = optuna.create_study(sampler=optuna.samplers.GridSampler({"n": [1, 2, 3]}))
        options = {"n_trials": 3, "devices": "cpu", "max_parallel": 1, "run_dir": "s"}
        assert [run.status for run in nbddp.sweep(objective, study, **options)] == ["failed", "finished", "finished"]
        shutil.rmtree("s/trial-000/result"), open("mended", "w").close()
        runs = nbddp.sweep(objective, study, **options, resume=True)
        assert sorted(each.value for each in study.trials) == sorted(runs.values) == [1, 2, 3]
