"""A sweep is stopped, moved, deleted and resumed as one thing."""

import shutil

import pytest
from cell_code import cell_text
from kernels import ROOT

pytestmark = pytest.mark.usefixtures("registry")


@cell_text
def GATED():
    global gated, one_by_one, until

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def gated(x):
        open(f"began-{x}", "a").write("x")
        while x == 1 and not os.path.exists("go"):
            time.sleep(0.01)
        nbddp.save({"x": x})
        return x

    def one_by_one(values, **options):
        return nbddp.sweep(gated, {"x": values}, devices="cpu", max_parallel=1, **options)


@pytest.mark.slow
def test_a_listing_stops_and_awaits_whole_sweeps(nb):
    nb.run(GATED)

    @nb.run
    def _():
        runs = one_by_one([0, 1, 2], detach=True, run_dir="elsewhere")
        until(lambda: os.path.exists("began-1"))
        assert [run.status for run in nbddp.list_runs().stop()] == ["stopped", "finished"]
        assert len(runs.wait()) == 2 and not os.path.exists("began-2")

        # The stopped trial waits behind a new one, so the listing finds it as it was left.
        runs = one_by_one([0, 1.0, 1, 2], background=True, run_dir="elsewhere", resume=True)
        listing = nbddp.list_runs(".")
        open("go", "w").close()
        assert listing.wait().values == [2, 1, 1.0, 0]
        runs.wait()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["background", "detach"])
def test_a_moved_folder_is_followed(nb, how):
    nb.run(f"{GATED}\nhow = {how!r}")

    @nb.run
    def _():
        runs = one_by_one([0, 1, 2], run_dir="s", **{globals()["how"]: True})
        until(lambda: os.path.exists("began-1"))
        first, watcher = runs[0], nbddp.list_runs("s")
        os.rename("s", "moved")
        assert runs.run_dir.name == "moved" and first.value == 0
        open("go", "w").close()
        assert runs.wait().values == watcher.wait().values == nbddp.list_runs("moved").wait().values == [0, 1, 2]
        assert not os.path.exists("s") and all(run.checkpoints.last for run in runs)


@pytest.mark.slow
@pytest.mark.parametrize("is_taken", [False, True])
def test_a_deleted_folder_is_made_again_and_no_other_sweep_is_harmed(nb, is_taken):
    nb.run(f"{GATED}\nis_taken = {is_taken}")

    @nb.run
    def cell():
        import shutil

        runs, is_taken = one_by_one([0, 1, 2], run_dir="s", background=True), globals()["is_taken"]
        until(lambda: os.path.exists("began-1") and runs[0].status == "finished")
        shutil.rmtree("s")
        if is_taken:
            one_by_one([7, 8], run_dir="s")
        open("go", "w").close()
        assert runs.wait().values == nbddp.list_runs(runs.run_dir).values == [0, 1, 2]
        assert [os.path.getsize(f"began-{x}") for x in range(3)] == [2, 1, 1]
        assert nbddp.list_runs("s").wait().values == ([7, 8] if is_taken else [0, 1, 2])

    assert any("was deleted during the sweep" in note for note in cell.notes)


@pytest.mark.slow
def test_one_bad_value_costs_only_its_own_trials(nb):
    @nb.run
    def _():
        runs = nbddp.sweep(lambda by, x: x // by, {"by": [0, 1], "x": range(3)}, devices="cpu", max_parallel=1)
        assert runs.values == [None, None, None, 0, 1, 2]


def test_a_resume_after_a_change_runs_nothing_until_it_is_told_how(nb):
    nb.run("def scale(x): return x\ndef job(x): return scale(x)\nwhere = {'devices': 'cpu', 'run_dir': 's'}")
    nb.run("nbddp.sweep(job, {'x': [1]}, **where)\ndef scale(x): return 10 * x")
    resume = "nbddp.sweep(job, {'x': [1, 2]}, **where, resume=True"
    assert "changed since: scale." in nb.fail(f"{resume})", "ValueError").error["evalue"]
    assert nb.value(f"len(nbddp.list_runs('s')), {resume}, allow_code_change=True).values") == (1, [1, 20])


@pytest.mark.slow
def test_the_folders_of_9b64866_open_and_resume(nb, tmp_path):
    for name in ("detached-9b64866", "sweep-9b64866"):
        shutil.copytree(ROOT / "tests" / "data" / name, tmp_path / name)

    @nb.run
    def cell():
        model = nn.Linear(2, 1)
        opt = torch.optim.Adam(model.parameters())

        def train(steps, act=None, shape=None):
            net, first = nbddp.prepare(model), nbddp.restore({"model": model, "opt": opt, "step": 0})["step"]
            for _ in range(first, steps):
                net(torch.ones(1, 2)).sum().backward(), opt.step(), nbddp.log(loss=0)
            return {"first": first}

        old = nbddp.load_run("detached-9b64866").wait()
        weights = old.weights
        assert old.rank_values == [{"steps": 2}] * 2 and len(old.metrics["loss"]) == 2 and "step 1" in old.output(1)
        launch(train, 2, detach=True, run_dir="detached-9b64866", resume=True).wait()
        assert_close(nbddp.load_run("detached-9b64866").weights, weights, rtol=0, atol=0)

        assert [run.status for run in nbddp.list_runs("sweep-9b64866")] == ["finished", "failed"]
        grid = {"steps": [2, 5], "act": [nn.Tanh], "shape": [(2, "a")]}
        runs = nbddp.sweep(train, grid, devices="cpu", run_dir="sweep-9b64866", resume=True)
        assert runs.values == [{"steps": 2}, {"first": 3}] and len(runs[1].metrics["loss"]) == 5
        with pytest.raises(ValueError, match="changed since"):  # from now on it has the code
            nbddp.sweep(lambda **_: 0, grid, devices="cpu", run_dir="sweep-9b64866", resume=True)

    assert any("did not record its code" in note for note in cell.notes)
