"""`log_to`: which means go out when, and what real trackers get."""

import os
import pathlib
import pickle
import subprocess
import sys
import threading

import pytest
from kernels import wait_until

from nbddp._protocol import messages
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._supervisor import trackers
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.trackers import feed, tracking
from nbddp._supervisor.trackers.means import Means


def due(means, now, *iterations):
    ranks = Status(len(iterations)).ranks
    for view, count in zip(ranks, iterations, strict=True):
        view.hear(messages.Heartbeat(count, 0, {}, messages.Usage(0), [], None))
    return [(point.step, point.values) for point in means.final(now, ranks)]


def log(means, rank, step, **values):
    means.add(rank, [(name, step, value, 0.0) for name, value in values.items()])


def test_a_step_waits_for_every_rank_and_for_all_that_is_logged_at_it():
    means = Means(2)
    log(means, 0, 0, loss=1, acc=0), log(means, 0, 1, loss=9, acc=9)
    assert due(means, 0, 5, 0) == due(means, 20, 9, 0) == []
    log(means, 1, 0, loss=2, acc=1), log(means, 1, 0, loss=6), log(means, 1, 1, loss=9)
    assert due(means, 21, 9, 1) == []
    log(means, 1, 1, acc=9)
    assert due(means, 21, 9, 1) == [(0, {"loss": 3, "acc": 0.5})]
    assert [point.step for point in means.rest()] == [1] and means.late is None


def test_what_one_rank_logs_alone_goes_out_while_the_run_lasts():
    means = Means(2)
    log(means, 0, 0, val=1)
    assert due(means, 0, 5, 5) == due(means, 1, 9, 9) == [] and due(means, 3, 9, 9) == [(0, {"val": 1})]
    log(means, 0, 1, val=2)
    assert due(means, 4, 9, 9) == due(means, 30, 9, 9) == [] and due(means, 35, 9, 9) == [(1, {"val": 2})]
    log(means, 1, 1, val=3)
    assert means.rest() == [] and means.late == ("val", 1)


def test_a_restart_repeats_no_step_and_replaces_one_that_was_half_logged():
    means = Means(2)
    for rank, step in ((0, 0), (1, 0), (0, 1), (1, 1), (0, 2)):
        log(means, rank, step, loss=1)
    assert due(means, 0, 2, 2) == [(0, {"loss": 1})]
    means.restart()
    assert due(means, 1, 0, 0) == due(means, 100, 0, 0) == []
    for step in range(3):
        log(means, 0, step, loss=2), log(means, 1, step, loss=4)
    assert [point[:2] for point in means.rest()] == [(1, {"loss": 3}), (2, {"loss": 3})] and means.late is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("mlflow", "not 'mlflow'"),
        ([print, 3], "not a int"),
        (os, "not <module"),
        (dict, "not <class"),
        (lambda values: 0, r"called with \(values, step\)"),
    ],
)
def test_bad_targets(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trackers.check(given)


def test_names(monkeypatch):
    assert [each.given for each in trackers.check_names(["a,b"], {"a": print, "b": [print, max]})] == [print, max]
    with pytest.raises(ValueError, match="the notebook has no 'c'"):
        trackers.check_names(["c"], {})
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ModuleNotFoundError, match="pip install wandb"):
        trackers.check("wandb")
    assert pickle.loads(pickle.dumps(trackers.Target("wandb"))).by_name and not trackers.check(print)[0].by_name


class Notes(Observer, list):
    note = list.append


def test_a_stuck_tracker_holds_up_neither_the_run_nor_the_others(monkeypatch):
    monkeypatch.setattr(tracking, "_END_WAIT", 0.2)
    monkeypatch.setattr(feed, "_SLOW", 0.0)
    go, late, prompt, notes = threading.Event(), [], [], Notes()

    def stuck(values, step):
        go.wait(30)
        late.append(step)

    supervisor = Supervisor(Job(Description("train", "here", 1), Status(1)), Interrupts(), notes)
    supervisor.track(trackers.check([stuck, lambda values, step, run: prompt.append((step, run[:6]))]))
    supervisor.observers.tell(lambda each: each.metrics(0, [("loss", step, 1.0, 0.0) for step in range(3)]))
    wait_until(lambda: supervisor.observers.refresh() or (len(prompt) == 2 and "stuck is slow" in str(notes)))
    supervisor.observers.close()
    wait_until(lambda: prompt == [(0, "train-"), (1, "train-"), (2, "train-")])
    assert str(notes).count("stuck is slow") == 1 and not late
    go.set()
    wait_until(lambda: late == [0, 1, 2])


@pytest.mark.anywhere
def test_callables_get_the_means_and_one_that_raises_is_reported_once(trainer, flags):
    @trainer.run
    def cell():
        global got, keep
        got = []

        def keep(values, step):
            got.append((step, values))

        def job():
            train(30)
            nbddp.is_main() and nbddp.log(val=0.5, step=10**6)
            while not os.path.exists(flag("seen")):  # so they are told while the run lasts
                nbddp.log(waiting=1)
                time.sleep(0.01)

        def broken(values, step):
            if "waiting" in values and step > 0:
                open(flag("seen"), "w").close()
            raise OSError("no network")

        run = launch(job, log_to=[broken, keep])
        for name in run.metrics:
            given = [(step, values[name]) for step, values in got if name in values]
            assert given == list(zip(run.metrics.steps(name), run.metrics[name])), name
        assert run.status == "finished" and not os.path.exists("nbddp-runs")

    (note,) = cell.notes
    assert "The tracker broken failed" in note and "OSError: no network" in note
    trainer.run("got.clear()")
    trainer.run("%%ddp 2 --devices cpu --log-to keep\nnbddp.log(a=nbddp.rank(), b=2, step=7)")
    assert trainer.value("got") == [(7, {"a": 0.5, "b": 2.0})]


@pytest.mark.frameworks
def test_tensorboard_and_wandb(loopback_only, tmp_path):
    env = {**os.environ, "HOME": str(tmp_path), "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    env.update({f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")})
    command = [*loopback_only, sys.executable, pathlib.Path(__file__).with_name("real_trackers.py")]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0 and "all is there" in done.stdout, done.stdout + done.stderr
    assert "is slow" not in done.stderr and "not affected" not in done.stderr
    assert "The ranks do not have" not in done.stderr, done.stderr
