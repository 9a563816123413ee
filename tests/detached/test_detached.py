"""`detach=True`, and runs that are opened from their folders."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from cell_code import cell_text
from kernels import ROOT, TRAINING, wait_until

pytestmark = pytest.mark.usefixtures("registry")


@cell_text
def GATED():
    global gated, until

    def gated(steps=10**9):
        net = nbddp.prepare(model)
        for step in range(steps):
            fit(net, opt, 1, step)
            print("step", step)
            if nbddp.broadcast(os.path.exists("enough")):
                return {"steps": step + 1}
            time.sleep(0.01)

    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def command(registry, folder, *words):
    line = [sys.executable, "-m", "nbddp", *words]
    return subprocess.run(
        line, cwd=folder, env={**os.environ, **registry.env}, capture_output=True, text=True, timeout=90
    )


@pytest.mark.anywhere
def test_it_is_a_background_run_that_stores_its_result(trainer, registry):
    @trainer.run
    def cell():
        global Report, job, run, sched

        class Report:
            def __init__(self, rank):
                self.rank = rank

        def job(steps):
            fit(nbddp.prepare(model), opt, steps, sched=sched)
            history.append(steps)
            print("done")
            return Report(nbddp.rank())

        global history
        history, sched = [], torch.optim.lr_scheduler.StepLR(opt, 2, 0.5)
        whole = launch(job, 5, in_place=False, seed=1)
        assert whole.run_dir is None and whole.params == {}
        mask = os.umask(0o002)
        run = launch(job, 5, detach=True, seed=1, bring_back=["history"])
        os.umask(mask)
        assert run.wait() is run is nbddp.last_run() and run.status == "finished" and history == [5]
        assert same(snapshot(model), whole.weights) and run.metrics == whole.metrics and type(run.value) is Report

        stored = nbddp.load_run(run.run_dir)
        assert [each.rank for each in stored.wait().rank_values] == [0, 1] and type(stored.value) is Report
        assert stored.metrics == whole.metrics and stored.output(1) == "done\n" and same(stored.weights, whole.weights)
        for source in (whole, run, stored):
            other = Net()
            other_opt = torch.optim.Adam(other.parameters())
            other_sched = torch.optim.lr_scheduler.StepLR(other_opt, 9)
            source.load_into(net=other, opt=other_opt, sched=other_sched)
            assert same(snapshot(other), whole.weights) and other_sched.state_dict() == sched.state_dict()
            assert_close(other_opt.state_dict()["state"], opt.state_dict()["state"], rtol=0, atol=0)
        stored.load_into(history=(again := ["old"]))
        assert again == [5]

    assert "done" in cell.stdout and any("detached, in nbddp-runs/" in note for note in cell.notes)
    assert not registry.entries()

    @trainer.run
    def _():
        stored, other = nbddp.load_run(run.run_dir), Net()
        before = snapshot(other)

        class Refuses:
            state_dict = dict

            def load_state_dict(self, state):
                if state:
                    raise ZeroDivisionError

        for error, text, objects in [
            (KeyError, "no 'optimizer'. It has model, .*opt", {"optimizer": opt}),
            (ValueError, "does not fit", {"opt": torch.optim.Adam(other.head.parameters())}),
            (ValueError, "does not fit", {"opt": torch.optim.SGD(other.parameters())}),
            (TypeError, "cannot be loaded into", {"sched": 3}),
            (ZeroDivisionError, None, {"sched": Refuses()}),
        ]:
            with pytest.raises(error, match=text):
                stored.load_into(model=other, **objects)
            assert same(snapshot(other), before)
        with pytest.raises(ValueError, match="does not fit this model"):
            stored.load_into(model=nn.Linear(6, 1))

        kept = globals().pop("Report")
        with pytest.raises(RuntimeError, match=r"could not be loaded.*Report.*Define"):
            _ = stored.value
        assert same(stored.weights, snapshot(model)) and stored.metrics["loss"]
        globals()["Report"] = kept
        run.run_dir.chmod(0o777)
        with pytest.raises(RuntimeError, match=r"can be written by other users.*chmod go-w"):
            _ = stored.value
        run.run_dir.chmod(0o755)
        assert stored.value.rank == 0


def test_watchers_keep_up_and_can_stop_it_wherever_its_folder_is(trainer, registry, tmp_path):
    trainer.run(GATED)

    @trainer.run
    def _():
        global run, watcher
        run = launch(gated, detach=True, run_dir="a/" + "long" * 40)
        watcher = nbddp.load_run(run.run_dir)
        for count in (5, 30):
            until(
                lambda count=count: (
                    len(watcher.metrics.get("loss", ())) > count and f"step {count}" in watcher.output(1)
                )
            )
        assert watcher.status == "running" and "in gated" in watcher.stacks()[1] and "Cell In[" in watcher.stacks()[0]
        assert watcher.peek().keys() == run.peek().keys() == model.state_dict().keys()
        with pytest.raises(TimeoutError):
            watcher.wait(0.01)
        with pytest.raises(RuntimeError, match="Another run is using"):
            launch(gated, run_dir=run.run_dir, resume=True)
        (listed,) = nbddp.list_runs()
        assert listed.run_dir == run.run_dir and "running" in repr(nbddp.list_runs())
        os.rename(run.run_dir, "moved")
        until(lambda: watcher.run_dir.name == run.run_dir.name == "moved")

    processes = registry.processes()
    assert not set(processes) & set(trainer.descendants(spares=True))
    assert not [each for each in processes[0].net_connections("inet")] and registry.path.stat().st_mode & 0o077 == 0
    shown = trainer.run("watcher")
    assert "running" in shown.pages[-1]

    trainer.process.suspend()  # with the kernel that started it, and three watchers
    try:
        log = tmp_path / "moved" / "logs" / "rank0.log"
        size = log.stat().st_size
        wait_until(lambda: log.stat().st_size > size + 300)
    finally:
        trainer.process.resume()

    @trainer.run
    def _():
        assert watcher.stop().status == "stopped" == run.wait().status and watcher.value is None
        assert nbddp.load_run("moved").speed.shares == run.speed.shares != []
        assert (
            same(watcher.weights, snapshot(model)) and watcher.metrics == run.metrics == nbddp.load_run("moved").metrics
        )

    trainer.read_until(lambda: "Stopped between two iterations" in shown.pages[-1])
    registry.check_gone(processes)
    assert not registry.entries()


def test_a_failure_keeps_its_traceback_and_the_weights(trainer):
    @trainer.run
    def _():
        global Diverged, job, run

        class Diverged(KeyError):
            pass

        def job():
            train()
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os._exit(3)
            raise Diverged("the loss is NaN")

        run = launch(job, detach=True, max_restarts=1)

    for code in ("run.wait()", "nbddp.load_run(run.run_dir).wait()"):
        cell = trainer.fail(code, "Diverged")
        assert "the loss is NaN" in cell.error["evalue"] and "raise Diverged(" in cell.traceback
    assert "Restart 1 of 1" in cell.stderr
    trainer.run("assert same(nbddp.load_run(run.run_dir).weights, launch(train, in_place=False).weights)")
    assert "only be" in trainer.fail("launch(train, detach=True, log_to=print)", "ValueError").traceback


def test_a_killed_supervisor_takes_its_ranks_along_and_the_folder_resumes(trainer, registry, tmp_path):
    trainer.run(GATED)
    trainer.run(
        "run = launch(gated, detach=True, run_dir='r'); watcher = nbddp.load_run('r'); until(lambda: watcher.metrics)"
    )
    processes = registry.processes()
    processes[0].kill()
    registry.check_gone(processes)
    for code in ("run", "watcher", "nbddp.load_run('r')"):
        assert "supervising process was killed" in trainer.fail(f"{code}.wait()", "WorkerError").error["evalue"]
    assert not registry.entries()
    facts = json.loads((tmp_path / "r" / "run.json").read_text())
    (tmp_path / "r" / "run.json").write_text(json.dumps({**facts, "boot": "an earlier one"}))
    assert "machine was restarted" in trainer.fail("nbddp.load_run('r').wait()", "WorkerError").error["evalue"]

    trainer.run("run = launch(gated, detach=True, run_dir='r', resume=True); until(lambda: 'step 3' in run.output())")
    processes = registry.processes()
    os.rename(tmp_path / "r", tmp_path / "Trash")  # as Jupyter deletes
    wait_until((tmp_path / "r" / "run.json").exists)
    processes[0].send_signal(signal.SIGTERM)
    trainer.run("assert run.wait().status == 'stopped' and same(nbddp.load_run('r').weights, snapshot(model))")
    registry.check_gone(processes)


def test_a_run_that_cannot_be_reached_is_followed_and_stopped_by_its_files(trainer, registry):
    trainer.run(GATED)

    @trainer.run
    def _():
        run = launch(gated, background=True, run_dir="r")
        until(lambda: run.metrics)
        assert "in gated" in nbddp.load_run("r").stacks()[0] and not nbddp.list_runs()
        own, os.environ["NBDDP_RUNTIME_DIR"] = (
            os.environ["NBDDP_RUNTIME_DIR"],
            os.environ["NBDDP_RUNTIME_DIR"] + "/other",
        )
        watcher = nbddp.load_run("r")  # as on another machine
        count = len(watcher.metrics["loss"])
        until(lambda: len(watcher.metrics["loss"]) > count + 5 and f"step {count + 5}" in watcher.output())
        with pytest.raises(RuntimeError, match="cannot be seen from here"):
            watcher.stacks()
        assert watcher.stop().status == "stopped" and watcher.metrics == run.wait().metrics
        assert watcher.output(1) == run.output(1)
        os.environ["NBDDP_RUNTIME_DIR"] = own


def test_a_detached_cell(trainer):
    @trainer.run
    def _():
        global losses, stale, steps, xml
        import xml.dom.minidom

        stale, losses, steps = iter([1]), [], 4

    @trainer.run
    def _():
        # %%ddp 2 --devices cpu --detach --seed 3 --run-dir cell
        global fresh, fresh_opt, stale
        stale, fresh = 2, Net()
        fresh_opt = torch.optim.SGD(fresh.parameters(), 0.1, momentum=0.9)
        fit(nbddp.prepare(fresh), fresh_opt, steps)
        losses.append(xml.dom.minidom.parseString("<a/>").firstChild.tagName)
        steps * stale

    @trainer.run
    def _():
        run, stored = nbddp.last_run().wait(), nbddp.load_run("cell")
        assert run.value == stored.value == 8 and run.seed == 3 and losses == ["a"] and len(run.metrics["loss"]) == 4
        assert same(stored.weights, snapshot(fresh)) and fresh_opt.param_groups[0]["params"][0] is fresh.body.weight
        stored.load_into(fresh_opt=torch.optim.SGD(fresh.parameters()), losses=(again := []))
        assert again == ["a"]
        with pytest.raises(KeyError):
            stored.load_into(X=X)  # which did not change

    trainer.run("%%ddp 1 --devices cpu --detach\nx = 1\nx / 0")
    assert "x / 0" in trainer.fail("nbddp.last_run().wait()", "ZeroDivisionError").traceback


def test_what_a_watched_run_prints_goes_under_its_own_view(nb):
    @nb.run
    def _():
        def job(name):
            while not os.path.exists("speak"):
                time.sleep(0.01)
            print(name, "speaks")
            while not os.path.exists("enough"):
                time.sleep(0.01)

        global launched
        launched = nbddp.Runs(
            launch(job, each, nprocs=1, background=True, run_dir=each, display="none") for each in "ab"
        )

    wait_until(lambda: all((nb.folder / name / "logs").exists() for name in "ab"))
    listing = nb.run("first, second = nbddp.load_run('a'), nbddp.load_run('b')")
    both, again = nb.run("from IPython.display import display\ndisplay(first, second)"), nb.run("first")
    (nb.folder / "speak").touch()
    nb.read_until(lambda: both.stdout.endswith("\n") and again.stdout.endswith("\n"))
    nb.read_until(lambda: any("a speaks" in page for page in both.pages + listing.pages))  # a widget is in no cell
    nb.run("open('enough', 'w').close(), first.wait(), second.wait(), launched.wait()")
    assert (listing.stdout, both.stdout, again.stdout) == ("", "b speaks\n", "a speaks\n")


def test_opening_a_folder_runs_no_code_from_it_and_old_folders_open(nb, tmp_path):
    shutil.copytree(ROOT / "tests" / "data", tmp_path / "kept")

    @nb.run
    def _():
        assert {each.run_dir.name for each in nbddp.list_runs("kept")} >= {"run-format-1", "detached-format-1"}
        for folder in ("kept/detached-format-1", "kept/detached-format-1/result"):
            os.chmod(folder, 0o755)
        run, model = nbddp.load_run("kept/detached-format-1"), nn.Linear(2, 1)
        run.load_into(model=model, opt=(opt := torch.optim.Adam(model.parameters())))
        assert run.wait().rank_values == [{"rank": 0}, {"rank": 1}] and opt.state[model.weight]["step"] == 3
        sweep = nbddp.list_runs("kept/sweep-format-1")
        assert [each.params for each in sweep] == [{"lr": 0.1}, {"lr": 0.0}] and sweep.best(
            "loss", mode="min"
        ).value == 10
        with pytest.raises(ZeroDivisionError):
            sweep[1].wait()

        class Trap:
            def __reduce__(self):
                return os.mkdir, ("sprung",)

        for name in ("states.pt", "value0.pt"):
            torch.save(Trap(), run.run_dir / "result" / name)
        run.run_dir.chmod(0o775)
        run = nbddp.load_run(run.run_dir)
        assert "finished" in repr(nbddp.list_runs("kept")) and run.metrics["loss"]
        for name, error in (("weights", ValueError), ("value", RuntimeError)):
            with pytest.raises(error):
                getattr(run, name)
        assert not os.path.exists("sprung")


@pytest.mark.slow
def test_from_a_terminal(trainer, registry, tmp_path):
    trainer.run(GATED)
    trainer.run("run = launch(gated, detach=True, run_dir='elsewhere'); until(lambda: run.metrics)")
    listing = command(registry, tmp_path, "runs").stdout
    assert all(word in listing for word in ("elsewhere", "gated", "running", "steps", "2 ranks on the CPU", "age"))
    line = [sys.executable, "-m", "nbddp", "watch", "elsewhere"]
    with subprocess.Popen(
        line, cwd=tmp_path, env={**os.environ, **registry.env}, stdout=subprocess.PIPE, text=True
    ) as watch:
        assert watch.stdout.readline().startswith("step")
        stopped = command(registry, tmp_path, "stop", "elsewhere")
        assert "gated: stopped" in watch.communicate(timeout=30)[0] and watch.returncode == 0
    assert "Stopped between two iterations" in stopped.stdout and stopped.returncode == 0
    missing = command(registry, tmp_path, "watch", "nowhere")
    assert missing.returncode == 2 and "There is no run" in missing.stderr
    trainer.run("run.wait()")


@pytest.mark.slow
def test_watch_ends_on_a_sweep_whose_own_error_is_a_timeout(nb, registry, tmp_path):
    nb.run("def download(x): raise TimeoutError('no answer')")
    nb.fail("nbddp.sweep(download, {'x': [1]}, devices='cpu', run_dir='late')", "TimeoutError")
    watched = command(registry, tmp_path, "watch", "late")
    assert watched.returncode == 1 and "TimeoutError: no answer" in watched.stderr


@pytest.mark.gpu
def test_on_the_device(nb, registry):
    nb.run(TRAINING)

    @nb.run
    def _():
        model.to(KIND)
        whole = launch(train, nprocs=1, devices=[0], in_place=False)
        run = launch(train, nprocs=1, devices=[0], detach=True).wait()
        other = Net().to(KIND)
        nbddp.load_run(run.run_dir).load_into(model=other, opt=(other_opt := torch.optim.Adam(other.parameters())))
        assert same(snapshot(other), whole.weights) and same(snapshot(model), whole.weights)
        assert (
            other_opt.state[other.head.weight]["exp_avg"].device == other.head.weight.device == model.head.weight.device
        )
