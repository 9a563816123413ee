"""Which trial is the best, and how displays and tables say so. The sweeps are folders that are written here."""

import contextlib
import html
import json
import math
import re
import time

import pytest
from kernels import wait_until

import nbddp
from nbddp._notebook.views import render, sweep_board, sweep_page, sweep_plot
from nbddp._run import value_texts
from nbddp._storage import records
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._supervisor.observers import Observer


def write_run(path, status="finished", log=None, error=None, age=0, **facts):
    """`error` is its type, text and line."""
    folder = RunFolder(path)
    if error is not None:
        kind, text, line = error
        status, facts["outcome"], facts["error"] = "failed", f"rank 0 raised {kind}: {text}", True
    own = {"id": path.name, "title": "train", "status": status, "ranks": 1, "started": time.time() - age, "steps": 1}
    folder.write_info({**own, **facts})
    logged = [(name, step, each, 0.0) for name, curve in (log or {}).items() for step, each in enumerate(curve)]
    folder.metrics.write_text(records.values(0, logged) if logged else "")
    if error is not None:
        raised = {"frames": [{"function": "train", "line": line}]}
        folder.result.write_json(folder.result.error, {"text": f"Traceback to line {line}", "raised": raised})
    return folder


def write_sweep(path, trials, **facts):
    planned = [
        {"folder": f"trial-{at:03}", "params": each.setdefault("params", {"x": at}), "kept": False}
        for at, each in enumerate(trials)
    ]
    own = {"id": "s", "title": "train", "status": "finished", "started": time.time(), "where": "on the CPU"}
    SweepFolder(path).write_info({**own, "trials": planned, **facts})
    for plan, trial in zip(planned, trials, strict=True):
        write_run(path / plan["folder"], sweep="s", **trial)
    return nbddp.list_runs(path)


def board_of(runs):
    return sweep_board.read(runs._sweep)


def page_of(runs):
    return html.unescape(sweep_page.html(board_of(runs)))


def rows_of(runs):
    """The display's table, as text."""
    cells = (re.findall("<td.*?>(.*?)</td>", row) for row in page_of(runs).split("<tbody>")[1].split("<tr")[1:])
    return [[re.sub("<.*?>|\N{BLACK CIRCLE} ?", "", each).strip() for each in row] for row in cells]


@pytest.mark.parametrize("metric", ["val_top1", "val_psnr", "val_spearman", "val_mape", "val_loss", "val_accuracy"])
def test_the_direction_is_the_users_and_is_never_guessed(tmp_path, metric):
    trials = [{"log": {"epoch": [1, 2 + at], metric: [0.1, each]}} for at, each in enumerate([0.5, 0.9, 0.2])]
    for mode, word, order in (("max", "Highest", "102"), ("min", "Lowest", "201")):
        runs = write_sweep(tmp_path / mode, trials, metric=metric, mode=mode)
        assert runs.best() is runs.best(metric) is nbddp.Runs(list(runs)[::-1]).best() is runs[int(order[0])]
        said = re.compile(rf"{word} {metric}: 0\.\d, in trial {order[0]} \(x={order[0]}\)")
        assert all(map(said.search, (page_of(runs), repr(runs), runs._repr_html_(), sweep_board.text(board_of(runs)))))
        assert "".join(row[0] for row in rows_of(runs)) == order
        with pytest.raises(ValueError, match="Say which way is better"):
            runs.best("epoch")

    runs = write_sweep(tmp_path / "none", trials)
    assert not re.search("Lowest|Highest|bold; back|best$", repr(runs) + runs._repr_html_(), re.MULTILINE)
    assert board_of(runs).best is None and board_of(runs).plotted == metric and f'metric="{metric}"' in page_of(runs)
    assert runs.best(metric, mode="max") is runs[1]


def test_an_unfinished_trial_counts_only_if_none_has_finished(tmp_path, capsys):
    trials = [
        {"log": {"loss": [0.01]}, "status": "stopped", "pruned": True},
        {"log": {"loss": [0.02]}, "status": "stopped"},
        {"log": {"loss": [0.001]}, "error": ("OSError", "no data", 3)},
        {"log": {"loss": [0.005, math.nan]}},
        {"log": {"loss": [0.5]}},
    ]
    runs = write_sweep(tmp_path / "s", trials, metric="loss", mode="min")
    assert runs.best() is board_of(runs).best.run is runs[4] and not capsys.readouterr().err
    assert [row[:3] for row in rows_of(runs)] == [
        ["4", "finished", "0.5"],
        ["0", "pruned", "0.01"],
        ["1", "interrupted", "0.02"],
        ["3", "NaN", "NaN"],
        ["2", "failed", "0.001"],
    ]
    assert "1 done, 1 NaN, 1 pruned, 1 interrupted, 1 failed" in page_of(runs)
    assert render.text(runs[0]._job).startswith("train: pruned") and "no data" in render.text(runs[2]._job)
    states = [line.split()[2] for line in repr(runs).splitlines()[1:6]]
    assert states == ["pruned", "interrupted", "failed", "NaN", "finished"]
    assert list(runs.to_pandas()["note"]) == ["pruned", "interrupted", "OSError: no data", "loss is NaN", ""]
    assert all("OSError: no data" in each for each in (repr(runs), runs._repr_html_(), repr(runs[2]), page_of(runs)))

    runs = write_sweep(tmp_path / "t", trials[:4], metric="loss", mode="min")
    assert runs.best() is board_of(runs).best.run is runs[0]
    said = re.compile("None has finished with a score. Lowest loss so far: 0.01, in trial 0.*which was pruned")
    assert all(map(said.search, (capsys.readouterr().err, page_of(runs), repr(runs))))
    with pytest.raises(ValueError, match="apart from NaNs and failed runs"):
        runs[2:].best()


def test_a_returned_score_has_a_column_and_a_wrong_name_is_pointed_out(tmp_path):
    trials = [{"value": {"n": 5, "acc": each}, "log": {"epoch": [1], "loss": [1.0]}} for each in (0.92341, 0.92344)]
    runs = write_sweep(tmp_path / "dict", trials, metric="acc", mode="max")
    assert [row[2] for row in rows_of(runs)] == ["0.92344", "0.92341"] and board_of(runs).plotted == "loss"
    assert repr(runs).split()[:3] == ["x", "status", "acc"] and runs.best() is runs[1]
    assert board_of(write_sweep(tmp_path / "no goal", trials)).headings == ["loss", "n", "acc"]
    runs = write_sweep(tmp_path / "typo", trials, metric="accuracy", mode="max")
    assert re.search("No trial has logged or returned 'accuracy'.*epoch, loss.*n, acc", page_of(runs))
    runs = write_sweep(tmp_path / "number", [{"value": 0.1}, {"value": 0.9}], mode="max")
    assert "Highest value: 0.9" in page_of(runs) and runs.best() is runs[1]


def test_a_study_gives_the_numbers_and_the_direction_of_its_objective_alone(tmp_path):
    trials = [
        {"number": 40 + at, "value": each, "log": {"val_acc": [1 - each], "note": [7]}}
        for at, each in enumerate([0.7, 0.2])
    ]
    runs = write_sweep(tmp_path, trials, directions=["minimize"], metric="val_acc")
    assert [row[:4] for row in rows_of(runs)] == [["41", "finished", "0.2", "0.8"], ["40", "finished", "0.7", "0.3"]]
    assert runs.best().number == 41 and repr(runs).splitlines()[2].split()[:2] == ["1", "41"]
    assert list(runs.to_pandas()["trial"]) == [40, 41] and "in trial 41" in repr(runs)
    assert list(runs.to_pandas()["note"]) == [7, 7]
    with pytest.raises(ValueError, match="Say which way is better"):
        runs.best("val_acc")


def test_different_failures_are_each_shown_once(tmp_path):
    errors = [("MemoryError", f"tried {size} GiB", 7) for size in (2, 4.5, 16)]
    errors += [("KeyError", "'a'", 9), ("KeyError", "'<b>'", 9), ("KeyError", "'a'", 11)]
    runs = write_sweep(tmp_path, [{"error": each} for each in errors])
    assert sweep_board.failures(board_of(runs)) == [
        ("Trial 0 (x=0) failed, as did trials 1, 2:", "Traceback to line 7"),
        ("Trial 3 (x=3) failed:", "Traceback to line 9"),
        ("Trial 4 (x=4) failed:", "Traceback to line 9"),
        ("Trial 5 (x=5) failed:", "Traceback to line 11"),
    ]
    assert "'<b>'" in page_of(runs) and "'<b>'" not in sweep_page.html(board_of(runs))


def test_the_width_goes_to_what_varies(tmp_path):
    paths = [f"/data/projects/vision/imagenet/{each}/shards/train-00000-of-01024.tar" for each in ("clean", "noisy")]
    runs = write_sweep(tmp_path, [{"params": {"epochs": 3, "data": each}} for each in paths])
    board = board_of(runs)
    assert board.varied == ["data"] and "All have epochs=3" in page_of(runs) and "All have epochs=3" in repr(runs)
    assert [each.values["data"] for each in board.rows] == [
        f"…/imagenet/{each}/shards/…" for each in ("clean", "noisy")
    ]


@pytest.mark.parametrize(
    "values",
    [
        [0.10001, 0.10002, 0.3],
        [
            "gpt2",
            *(
                f"some-organisation/Model-Family-2-{size}-{kind}-hf"
                for size in ("7b", "13b")
                for kind in ("chat", "base")
            ),
        ],
        [{"optimizer": "adamw", "betas": (0.9, 0.99), "lr": each, "decay": 0.1} for each in (0.1, 0.01)],
        ["word " * 500 + each + " word" * 500 for each in ("a", "b", "a b")],
        ["x" * count for count in (100, 101, 116, 200)],
    ],
)
def test_shortened_values_still_differ(values):
    texts = value_texts.tell_apart(values)
    assert len(set(texts)) == len(values) and max(map(len, texts)) <= 40, texts


def test_the_plot_cuts_only_the_bad_side_of_a_trial_that_diverged():
    def scale(mode, *curves):
        return sweep_plot.scale_for([list(enumerate(each)) for each in curves], mode)

    accuracies = [[0.1, 0.12], [0.1, 0.15], [0.1, 0.14], [0.1, 0.92]]
    assert scale("max", *accuracies) == scale(None, *accuracies) == (0.1, 0.92, False)
    losses = [[2.3, 0.5], [2.3, 0.4], [2.3, 1e308]]
    assert scale("min", *losses) == scale(None, *losses) == (0.4, 2.3, False)
    assert scale("max", *([-each for each in curve] for curve in losses)) == (-2.3, -0.4, False)
    assert scale("max", *losses).high == 1e308 and scale("min", [2.0, 1e-4], [2.0, 1.0]).is_log


def test_many_trials_keep_their_best_and_their_failures_in_sight(tmp_path):
    trials = [{"log": {"acc": [0.0, 1 - abs(at - 50) / 100]}} for at in range(100)]
    trials[70] = {"error": ("ValueError", "bad", 1)}
    runs = write_sweep(tmp_path, trials, metric="acc", mode="max")
    rows, pens = rows_of(runs), sweep_plot.pens(board_of(runs))
    assert len(rows) == 32 and rows[0][0] == "50" and rows[-1][:2] == ["70", "failed"] and "68 more" in page_of(runs)
    assert len(set(pens.values())) == len(pens) == 31
    assert re.search(r"^\.\.\.\n50 .* best\n\.\.\.$", repr(runs), re.MULTILINE)


def test_a_listing_has_live_runs_first_and_one_row_for_a_sweep(tmp_path):
    trials = [{"value": at} for at in range(69)] + [{"error": ("ValueError", "bad", 1)}]
    write_sweep(tmp_path / "grid", trials, mode="max")
    write_run(tmp_path / "grid" / "trial-099", sweep="an earlier one")
    write_run(tmp_path / "old", age=100, error=("KeyError", "'label'", 1))
    live = write_run(tmp_path / "night", "running", age=1000)
    live.acquire()
    try:
        listing = nbddp.list_runs(tmp_path)
        _, first, sweep, old, _, when = repr(listing).splitlines()
    finally:
        live.write_info({**json.loads(live.info_file.read_text()), "status": "finished"})
        live.close()
    assert re.match("0 .*night .*running .*1 step ", first) and re.match("72 .*old .*failed .*KeyError: 'label'", old)
    assert re.match("1-71 .*69 done, 1 failed.*Highest value: 68, in trial 68. Trial 69 failed: ValueError: bad", sweep)
    assert (
        when.startswith("As of ")
        and len(listing.wait()) == 73
        and [listing[at].run_dir.name for at in (0, 72)] == ["night", "old"]
    )


def test_a_run_that_is_followed_by_its_files_passes_on_what_it_prints(tmp_path):
    class Listener(Observer):
        def write(self, rank, stream, text):
            heard.append(text)

    heard, folder = [], write_run(tmp_path, "running")
    folder.acquire()
    with contextlib.closing(folder):
        folder.append(folder.log(0), "before\n")
        run = nbddp.load_run(tmp_path)
        run._job.control.observers.add(Listener())
        folder.append(folder.log(0), "after\n")
        wait_until(lambda: heard)
        folder.write_info({**folder.info(), "status": "finished"})
    assert run.wait().output() == "before\nafter\n" and heard == ["after\n"]
