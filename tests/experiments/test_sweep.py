"""`sweep` and `Runs`."""

import pytest
from cell_code import cell_text
from kernels import wait_until


@cell_text
def TRIAL():
    global trial

    def trial(lr, steps=3):
        for group in opt.param_groups:
            group["lr"] = lr
        began, draw = time.time(), torch.rand(()).item()
        train(steps)
        nbddp.log(val_loss=F.mse_loss(model(X), Y))
        return {"draw": draw, "began": began, "ended": time.time(), "ranks": nbddp.world_size()}


@pytest.mark.anywhere
def test_each_trial_equals_a_launch_of_its_own(trainer, registry):
    trainer.run(TRIAL)
    trainer.run("where = {'cluster': nodes_2} if 'nodes_2' in globals() else {}")

    @trainer.run
    def cell():
        global runs, where
        before = snapshot(model)
        runs = nbddp.sweep(
            trial,
            {"lr": [0.0, 0.03], "steps": range(2, 4)},
            devices="cpu",
            nprocs=2,
            max_parallel=2,
            seed=5,
            metric="val_loss",
            mode="min",
            **where,
        )
        assert [tuple(run.params.values()) for run in runs] == [(0.0, 2), (0.0, 3), (0.03, 2), (0.03, 3)]
        assert same(snapshot(model), before) and not opt.state
        assert len({each["draw"] for each in runs.values}) == 1 and {each["ranks"] for each in runs.values} == {2}
        assert all(
            sum(other["began"] <= each["began"] < other["ended"] for other in runs.values) <= 2 for each in runs.values
        )
        alone, best = launch(trial, 0.03, 3, in_place=False, seed=5), runs.best()
        assert best is runs[-1] and best.metrics == alone.metrics and best.run_dir.parent == runs.run_dir
        best.load_into(model=model, opt=opt)
        assert same(snapshot(model), alone.weights) and opt.param_groups[0]["lr"] == 0.03

        table = runs.to_pandas()
        assert list(table["lr"]) == [0, 0, 0.03, 0.03] and table["val_loss"][3] == alone.metrics["val_loss"][0]
        assert set(table["status"]) == {"finished"} and runs.best("ended", mode="max").value["ended"] == max(
            table["ended"]
        )
        (axes,) = runs.plot("loss").axes
        assert [line.get_label() for line in axes.lines][-1] == "lr=0.03, steps=3 (best)" and len(axes.lines) == 4
        assert nbddp.Runs([runs[0], alone]).best("val_loss", mode="min") is alone
        assert [run.params for run in nbddp.list_runs(runs.run_dir)] == [run.params for run in runs]
        assert len(nbddp.list_runs()) == 4

    page = [each for each in cell.pages if "4 trials" in each][-1]
    assert "4 done, 0 failed" in page and "in trial 3 (lr=0.03, steps=3)" in page and page.count("<polyline") == 4
    shown = trainer.run("runs")
    assert "<table" in shown.of("execute_result")[0]["data"]["text/html"]
    assert shown.result.split()[:4] == ["lr", "steps", "status", "val_loss"]


def test_a_failed_trial_costs_only_itself_and_a_resume_repeats_only_that(nb):
    @nb.run
    def cell():
        global job, runs

        def job(x, act):
            open(f"ran-{x}-{act(1)}", "a").write("x")
            if not os.path.exists("mended"):
                os._exit(5) if x == 3 else 1 / (x - 1)
            return float("nan") if x == 2 else act(x)

        grid = {"x": range(4), "act": [lambda x: x, lambda x: -x]}
        runs = nbddp.sweep(job, grid, devices="cpu", run_dir="s")
        assert [run.status for run in runs] == ["finished", "finished", "failed", "failed"] * 2
        assert runs.best(mode="max").value == 0 and runs.values[2] is None and runs.wait() is runs
        with pytest.raises(ZeroDivisionError):
            runs[2].wait()
        with pytest.raises(nbddp.WorkerError, match="status 5"):
            runs[7].wait()
        with pytest.raises(FileExistsError, match="resume=True"):
            nbddp.sweep(job, grid, devices="cpu", run_dir="s")

        open("mended", "w").close()
        again = nbddp.sweep(
            job, {"act": [lambda x: -x], "x": [4, 3, 0]}, devices="cpu", run_dir="s", resume=True, display="none"
        )
        assert again.values == [-4, -3, 0] and again[0].seed == runs[0].seed
        assert [os.path.getsize(f"ran-{x}--1") for x in (4, 3, 0)] == [1, 2, 1]
        replaced = nbddp.sweep(job, [{"x": 0, "act": abs}], devices="cpu", run_dir="s", overwrite=True, display="none")
        assert [each for each in os.listdir("s") if each.startswith("trial")] == [replaced[0].run_dir.name]

    assert "2 done, 2 NaN, 4 failed" in cell.pages[-1] and cell.pages[-1].count("1 / (x - 1)") == 1
    assert "act=&lt;lambda&gt; #2" in cell.pages[-1] and "as did trial 7" in cell.pages[-1]
    nb.run("where = {'devices': 'cpu', 'max_parallel': 2, 'run_dir': 'alike'}")
    failed = nb.fail("nbddp.sweep(lambda x: [][x], {'x': range(50)}, **where)", "IndexError")
    assert "The first 3 trials all failed" in failed.traceback and nb.value("len(nbddp.list_runs('alike'))") < 20


def test_a_returned_dict_is_scored_and_a_resume_keeps_or_changes_the_goal(nb):
    @nb.run
    def cell():
        global runs

        def job(x):
            nbddp.log(epoch=1, **{f"val_{at}": at for at in range(12)}, wanted=x)
            return {**{f"sample {at}": 0.0 for at in range(300)}, "top1": torch.tensor(x / 4), "error": 1 - x / 4}

        options = {"trials": {"x": [1, 3, 2]}, "devices": "cpu", "run_dir": "s"}
        assert nbddp.sweep(job, **options, metric="top1", mode="max").best().params == {"x": 3}
        assert nbddp.sweep(job, **options, resume=True).best().number == nbddp.list_runs("s").best().number == 1
        assert nbddp.sweep(job, **options, resume=True, metric="error", mode="max").best().params == {"x": 1}
        runs = nbddp.sweep(job, {"x": [1, 2]}, devices="cpu", metric="wanted")
        with pytest.raises(ValueError, match="Say which way is better"):
            runs.best()

    ends = [each for each in cell.pages if "</b> finished" in each]
    assert "Highest top1: 0.75, in trial 1 (x=3)" in ends[0] and "Highest top1: 0.75" in ends[1]
    assert any("Highest error: 0.75, in trial 0 (x=1)" in each for each in ends)
    assert "Highest" not in ends[-1] and "Lowest" not in ends[-1] and ends[-1].count("<polyline") == 2

    nb.run("%matplotlib inline")
    for code in ("runs.plot()", "runs.plot();", "figure = runs.plot()", "figure", "runs[0].metrics.plot('wanted')"):
        outputs = nb.run(code).of("display_data", "execute_result")
        assert ["image/png" in each["data"] for each in outputs] == [True], code


def test_a_resumed_trial_goes_on_from_its_checkpoint(nb):
    @nb.run
    def _():
        def job(last):
            first = nbddp.restore({"step": 0})["step"]
            for step in range(first, last):
                assert step < 2 or os.path.exists("mended")
                nbddp.log(x=step)
                nbddp.save({"step": step + 1})
            return first

        options = {"trials": {"last": [1, 4]}, "devices": "cpu", "run_dir": "s"}
        assert [run.status for run in nbddp.sweep(job, **options)] == ["finished", "failed"]
        open("mended", "w").close()
        runs = nbddp.sweep(job, **options, resume=True)
        assert runs.values == [0, 2] and list(runs[1].metrics["x"]) == [0, 1, 2, 3]


def test_an_interrupt_keeps_what_was_done(trainer):
    @trainer.run
    def _():
        global job

        def job(steps):
            train(3)
            open(f"began-{steps}", "w").close()
            train(steps)
            return steps

    @trainer.start
    def cell():
        global runs
        with pytest.raises(nbddp.Interrupted, match="1 of 4 trials") as raised:
            nbddp.sweep(job, {"steps": [1, 10**9, 10**9 + 1, 2]}, devices="cpu", max_parallel=2)
        runs = raised.value.runs
        assert [run.status for run in runs] == ["finished", "stopped", "stopped"] and runs[2].weights
        assert runs.best("loss", mode="min") is runs.best("loss", mode="max") is runs[0]

    wait_until(lambda: all((trainer.folder / f"began-{10**9 + each}").exists() for each in range(2)))
    assert "steps=1000000001" in trainer.wait_for_page(cell, "1 done, 0 failed, 2 running, 1 waiting")
    trainer.interrupt()
    assert trainer.finish(cell).error is None, cell.traceback
    assert "1 done, 2 interrupted, 0 failed, 1 not started" in cell.pages[-1]

    @trainer.run
    def _():
        runs = nbddp.sweep(job, {"steps": [10**8, 5]}, devices="cpu", max_parallel=1, background=True)
        while not os.path.exists(f"began-{10**8}"):
            with pytest.raises(TimeoutError):
                runs.wait(0.05)
        assert [run.status for run in runs.stop()] == ["stopped"]


def test_a_study_with_pruning_and_several_ranks(nb):
    pytest.importorskip("optuna")

    @nb.run
    def cell():
        import optuna

        class Even(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                return trial.number % 2 == 0 and trial.last_step == 1

        def objective(trial):
            x, act = trial.suggest_float("x", 1, 2), trial.suggest_categorical("act", [nn.ReLU, nn.Tanh])
            assert len(set(nbddp.gather(x))) == 1 and issubclass(act, nn.Module) and trial.params["x"] == x
            trial.set_user_attr("rank", nbddp.rank())
            for step in range(3):
                trial.report(torch.tensor(step + 10.0 * nbddp.rank()), step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return torch.tensor(x, dtype=torch.float64) if trial.number != 5 else "no number"

        study = optuna.create_study(pruner=Even())
        study.tell(study.ask(), 0.5), study.tell(study.ask(), 9.0)
        runs = nbddp.sweep(objective, study, n_trials=4, nprocs=2, devices="cpu", max_parallel=2)
        assert [each.state.name for each in study.trials[2:]] == ["PRUNED", "COMPLETE", "PRUNED", "FAIL"]
        assert [run.status for run in runs] == ["stopped", "finished", "stopped", "failed"]
        assert [run.params for run in runs] == [each.params for each in study.trials[2:]]
        best = study.trials[runs.best().number]
        assert best.number == 3 and runs.best().value == best.value == best.params["x"]
        assert best.intermediate_values == {0: 0, 1: 1, 2: 2} and best.user_attrs == {"rank": 0}
        assert runs[:1].best().number == 2 and "pruned" in repr(runs[0]) and "must return a number" in repr(runs[3])

        sampler = optuna.samplers.GridSampler({"n": [1, 2]})
        study = optuna.create_study(directions=["minimize", "maximize"], sampler=sampler, storage="sqlite:///study.db")
        runs = nbddp.sweep(
            lambda trial: (n := trial.suggest_int("n", 1, 2), -n), study, n_trials=5, devices="cpu", max_parallel=1
        )
        assert sorted(each.values for each in study.trials) == [[1, -1], [2, -2]]
        for text, options in (
            ("n_trials=40", {}),
            ("cannot be detached", {"n_trials": 2, "detach": True}),
            ("is to minimize and maximize", {"n_trials": 2, "mode": "min"}),
        ):
            with pytest.raises(ValueError, match=text):
                nbddp.sweep(objective, study, **options)

    page = [each for each in cell.pages if "4 trials" in each][-1]
    assert "1 done, 2 pruned, 1 failed" in page and "in trial 3 (" in page and "trial 0, from before this sweep" in page
    assert cell.notes == ["None has finished with a score. Lowest value so far: 1, in trial 2, which was pruned."]
    assert "several objectives" in cell.pages[-1] and "value 1" in cell.pages[-1]


def test_bad_input_starts_nothing(nb):
    @nb.run
    def _():
        import builtins
        import threading

        lock = threading.Lock()
        for error, text, trials, options in [
            (TypeError, r"put it in \[ \]", {"lr": 0.1}, {}),
            (TypeError, "must be a list", {"lr": "ab"}, {}),
            (ValueError, "nothing to try", {"lr": []}, {}),
            (TypeError, "a dict of lists", [0.1, 0.2], {}),
            (TypeError, "do not fit", {"rate": [1]}, {}),
            (TypeError, "Cannot send", {"lr": [lock]}, {}),
            (ValueError, "max_parallel must be", {"lr": [1]}, {"max_parallel": 0}),
            (TypeError, "functools.partial", {"lr": [1]}, {"epochs": 3}),
            (ValueError, "needs a run_dir", {"lr": [1]}, {"resume": True}),
            (ValueError, 'must be "min" or "max"', {"lr": [1]}, {"mode": "maximize"}),
            (TypeError, "metric must be the name", {"lr": [1]}, {"metric": ["loss"]}),
            (ValueError, "Add resume=True", {"lr": [1]}, {"allow_code_change": True}),
        ]:
            with pytest.raises(error, match=text):
                nbddp.sweep(lambda lr: lr, trials, devices="cpu", **options)
        with pytest.raises(TypeError, match="list of runs"):
            nbddp.Runs(["runs/a"])
        assert not os.listdir() and not set(nbddp.__all__) & set(dir(builtins))


@pytest.mark.gpu(count=2)
def test_the_pool_of_devices(trainer):
    @trainer.run
    def _():
        def job(fold):
            open(f"at-{fold}", "w").close()
            train()
            while fold < 3 and not all(os.path.exists(f"at-{each}") for each in range(3)):  # so three run at once
                time.sleep(0.01)
            return str(model.head.weight.device)

        runs = nbddp.sweep(job, {"fold": range(4)}, devices=[0, 0, 1])
        assert [run.status for run in runs] == ["finished"] * 4 and all(each.startswith(KIND) for each in runs.values)
        assert sorted(repr(run).split("on GPU ")[1][0] for run in runs[:3]) == ["0", "0", "1"]
        assert same(runs[3].weights, launch(train, nprocs=1, devices=[0], in_place=False).weights)
        assert "GPUs 0, 1" in repr(nbddp.sweep(job, {"fold": [9]}, nprocs=2)[0])
        with pytest.raises(ValueError, match="has fewer"):
            nbddp.sweep(job, {"fold": [9]}, nprocs=2, devices=[1])


@pytest.mark.slow
def test_two_hundred_trials_fill_neither_the_kernel_nor_the_page(nb):
    @nb.run
    def cell():
        import psutil

        wide = nn.Linear(250, 1000)  # 1 MB

        def job(at):
            wide.weight.data.fill_(at)
            for step in range(300):
                nbddp.log(loss=at + 1 / (step + 1))

        nbddp.sweep(job, {"at": range(4)}, devices="cpu", display="none")
        before = psutil.Process().memory_info().rss
        runs = nbddp.sweep(job, {"at": range(200)}, devices="cpu")
        for at, run in enumerate(runs):
            run.load_into(wide=wide)
            assert wide.weight[0, 0] == at
        assert psutil.Process().memory_info().rss - before < 50e6 and len(repr(runs).splitlines()) < 70

    assert "200 done" in cell.pages[-1] and max(map(len, cell.pages)) < 150_000


def test_each_trial_is_a_run_of_its_own_in_a_tracker(nb):
    @nb.run
    def _():
        seen = {}

        def tracker(values, step, run):
            seen.setdefault(run, []).append((step, values["x"]))

        nbddp.sweep(lambda x: [nbddp.log(x=x) for _ in range(2)], {"x": [1, 2]}, devices="cpu", log_to=tracker)
        assert sorted(seen.values()) == [[(0, 1), (1, 1)], [(0, 2), (1, 2)]]
