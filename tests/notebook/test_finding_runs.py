"""A live run is found without a folder: by its id, and by the cell that started it."""

import os
import re
import subprocess
import sys

import pytest
from cell_code import cell_text
from kernels import wait_until

import nbddp
from nbddp._kernel.folders import running


@cell_text
def ENDLESS():
    global endless

    def endless():
        net = nbddp.prepare(model)
        print("under way", flush=True)
        while not os.path.exists("fail"):
            fit(net, opt, 1), time.sleep(0.02)
        raise ValueError("bad batch")


@pytest.fixture
def watcher(trainer, registry, monkeypatch):
    """This process sees the notebook's runs."""
    monkeypatch.setenv("NBDDP_RUNTIME_DIR", str(registry.path))
    trainer.run(ENDLESS)


def name_in(kernel, cell):
    kernel.read_until(lambda: cell.pages)
    return re.search(r"This is a snapshot from 20.*python -m nbddp watch ([0-9a-f]{8})<", cell.pages[-1])[1]


def test_a_foreground_run_without_a_folder_is_followed_by_the_id_in_its_display(trainer, watcher, registry):
    cell = trainer.start("launch(endless)")
    name = name_in(trainer, cell)
    assert [each.name for each in wait_until(running.find)] == [name]
    run = nbddp.load_run(name)
    wait_until(lambda: "under way" in run.output() and "loss" in run.metrics)
    assert (run.status, run.run_dir, run.value) == ("running", None, None) and run.peek().keys() >= {"head.bias"}
    (trainer.folder / "fail").touch()
    with pytest.raises(nbddp.WorkerError, match="bad batch"):
        run.wait()
    with pytest.raises(RuntimeError, match="only the kernel or script that started it"):
        run.weights
    last = trainer.finish(cell).pages[-1]
    assert "bad batch" in last and "ended 20" in last and "snapshot" not in last
    with pytest.raises(FileNotFoundError, match="no live run of yours"):
        nbddp.load_run(name)
    assert not registry.entries() and not (trainer.folder / "nbddp-runs").exists()


def test_a_cell_says_that_its_earlier_run_is_still_going(trainer, watcher):
    source = "runs = [launch(endless, background=True, nprocs=1) for _ in range(count)]\nruns[0]"
    trainer.run("count, before = 2, snapshot(model)")
    first = trainer.run(source)
    assert not first.notes and first.result == "<Run endless, 1 rank on the CPU>"  # which nothing would update
    trainer.run("count = 1")
    notes = trainer.run(source).notes
    names = re.findall(r"An earlier run of this cell is still going: endless.*?load_run\('(\w+)'\)", str(notes))
    assert len(names) == 2 and not trainer.run("launch(train, in_place=False)").notes
    trainer.run(f"lost = [nbddp.load_run(name) for name in {names}]")
    wait_until(lambda: trainer.value("bool(lost[0].metrics)"))
    trainer.run("lost[0].stop()\nassert not same(before, model.state_dict())\nlost[1].stop(), runs[0].stop()")


@pytest.mark.slow
def test_a_terminal_finds_the_live_runs(trainer, watcher):
    def command(*words):
        line = [sys.executable, "-m", "nbddp", *words]
        return subprocess.Popen(line, cwd=trainer.folder, env=os.environ, stdout=-1, stderr=-1, text=True)

    cell = trainer.start("%%ddp 2 --devices cpu\nendless()")
    name = name_in(trainer, cell)
    wait_until(running.find)
    with command("watch") as watch, command("stop") as unsure:
        assert watch.stdout.readline() == "under way\n"
        assert f"python -m nbddp stop {name}  # %%ddp, 2 ranks" in unsure.communicate(timeout=90)[1]
        assert nbddp.load_run(name).stop().status == "stopped"
        assert "%%ddp: stopped" in watch.communicate(timeout=30)[0] and watch.returncode == 0
    assert trainer.finish(cell).error["ename"] == "Interrupted"


@pytest.mark.slow
def test_a_new_kernel_knows_the_cells_detached_run_and_a_watcher_hears_of_a_killed_kernel(
    new_kernel, registry, monkeypatch
):
    monkeypatch.setenv("NBDDP_RUNTIME_DIR", str(registry.path))
    source = "run = launch(time.sleep, 600, nprocs=1, **options)"
    first, second = (new_kernel({**registry.env, "JPY_SESSION_NAME": "a.ipynb"}) for _ in range(2))
    first.run("options = {'detach': True}"), second.run("options = {'background': True}")
    first.run(source)
    (detached,) = wait_until(running.find)
    try:
        assert any("earlier run" in note and str(detached.folder) in note for note in second.run(source).notes)
        wait_until(lambda: len(running.find()) == 2)
        run = nbddp.load_run(running.find()[1].name)
        assert run.status == "running"
        second.process.kill()
        with pytest.raises(nbddp.WorkerError, match="kernel or script is killed"):
            run.wait(60)
    finally:
        nbddp.load_run(detached.folder).stop()
    wait_until(lambda: not registry.supervisors())
