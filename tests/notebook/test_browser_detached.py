"""Detached runs and sweeps, in real JupyterLab and chromium."""

import re

import pytest
from kernels import wait_until
from test_browser import lab  # noqa: F401

import nbddp

pytestmark = pytest.mark.browser

IDLE = "jupyterapp.shell.currentWidget.sessionContext.session?.kernel?.status === 'idle'"


@pytest.fixture
def night(tmp_path):
    yield tmp_path / "nbddp-runs" / "night"
    nbddp.list_runs(tmp_path).stop()


@pytest.mark.timeout(300)
def test_a_run_is_picked_up_after_a_restart_a_shutdown_and_a_reload(lab, night):  # noqa: F811
    from playwright.sync_api import expect

    lab.open(
        "nbddp.notebook_launch(train, args=(900,), nprocs=2, detach=True, run_dir='nbddp-runs/night');",
        "import nbddp\nnbddp.list_runs('nbddp-runs')",
        "nbddp.load_run('nbddp-runs/night')",
    )
    lab.run_cell(0), lab.run_cell(1)
    expect(lab.output(1)).to_contain_text("detached, in nbddp-runs/night")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.page.wait_for_function(IDLE)
    lab.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    lab.load()
    lab.run_cell(2), lab.run_cell(3)
    expect(lab.output(2)).to_contain_text(re.compile("nbddp-runs/night.*train.*running"))
    live = lab.output(3).locator(".nbddp").first
    expect(live).to_contain_text(re.compile(r"train running.*epochs\d+/900.*accuracy"))
    before = live.inner_text()
    wait_until(lambda: live.inner_text() != before)
    lab.screenshot(2, "list-runs"), lab.screenshot(3, "picked-up")
    lab.output(3).get_by_role("button", name="Stop").click()
    expect(lab.output(3)).to_contain_text("Stopped between two iterations")
    assert nbddp.load_run(night).weights.keys() == {"0.weight", "0.bias", "2.weight", "2.bias"}


@pytest.mark.timeout(300)
def test_a_sweep_is_one_display_that_a_saved_notebook_keeps(lab):  # noqa: F811
    from playwright.sync_api import expect

    lab.open(
        "def trial(lr, seed):\n"
        "    for step in range(30):\n"
        "        nbddp.log(epoch=step, val_top1=0.1 + (1 - 0.8**step) * (0.82 if lr == 0.2 else lr / 2) - seed / 99)\n"
        "    while (lr, seed) == (0.3, 1) and not os.path.exists('seen'):\n"
        "        time.sleep(0.02)\n"
        "    assert (lr, seed) != (0.1, 2), 'diverged'\n"
        "grid = {'lr': [0.03, 0.1, 0.2, 0.3], 'seed': range(5)}\n"
        "runs = nbddp.sweep(trial, grid, metric='val_top1', mode='max', max_parallel=2)\nruns[:3]"
    )
    lab.command("notebook:run-all-cells")
    expect(lab.output(1)).to_contain_text(re.compile("18 done, 1 failed, 1 running, 0 waiting"))
    rows = lab.output(1).locator(".nbddp tbody tr")
    expect(rows.first).to_contain_text(re.compile(r"^10.*finished0\.9187"))
    expect(rows.nth(18)).to_contain_text(re.compile("^16.*running"))
    lab.screenshot(1, "sweep-live")
    (lab.folder / "seen").touch()
    expect(lab.output(1).locator("table")).to_have_count(2)
    lab.command("docmanager:save")
    wait_until(lambda: "execute_result" in (lab.folder / "a.ipynb").read_text())
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    lab.load()
    expect(lab.output(1)).to_contain_text(
        re.compile("19 done, 1 failed.*Highest val_top1: 0.9187, in trial 10.*AssertionError: diverged", re.S)
    )
    expect(lab.output(1).locator("polyline")).to_have_count(20)
    plot = lab.output(1).locator(".nbddp-plot")
    frame, best = plot.locator("svg").bounding_box(), plot.locator("polyline").last.bounding_box()
    label = plot.get_by_text("10", exact=True).bounding_box()
    assert frame["y"] <= best["y"] and abs(label["y"] - best["y"]) < 12 and rows.count() == 20
    lab.screenshot(1, "sweep")
