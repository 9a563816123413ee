"""A fault in one of nbddp's background threads is raised by `wait`, and shown."""

import pytest

BREAK = """
import {module} as module
owner = module.{owner}
def broken(*_, **__):
    raise LookupError("a fault of ours")
patch = pytest.MonkeyPatch()
patch.setattr(owner, {method!r}, broken)
"""
LAUNCH = "launch(int, nprocs=1, background=True)"
SWEEP = "nbddp.sweep(lambda x: x, {'x': [1]}, devices='cpu', background=True)"


@pytest.mark.parametrize(
    ("module", "owner", "method", "call"),
    [
        ("_supervisor.runner", "Runner", "_let_ranks_exit", LAUNCH),
        ("_kernel.returns.results", "Results", "free_what_was_sent", LAUNCH),
        ("_supervisor.sweeping", "Trial", "end", SWEEP),
        ("_supervisor.sweeping", "_Scheduler", "run", SWEEP),
    ],
)
def test_it_reaches_the_user(nb, module, owner, method, call):
    nb.run(BREAK.format(module=f"nbddp.{module}", owner=owner, method=method))
    try:
        cell = nb.fail(f"{call}.wait()", "LookupError")
    finally:
        nb.run("patch.undo()")
    assert "failed" in cell.pages[-1] and "a fault of ours" in cell.pages[-1]


def test_a_watcher_that_fails_leaves_nobody_waiting(nb, registry):
    nb.run("run = launch(time.sleep, 100, nprocs=1, background=True, run_dir='r')")
    nb.run(BREAK.format(module="nbddp._kernel.folders.folder_run", owner="FolderRun", method="_connect"))
    try:
        nb.run("patch.undo(); watcher = nbddp.load_run('r'); patch.setattr(owner, '_connect', broken)")
        assert "opens it anew" in nb.fail("watcher.wait()", "LookupError").traceback
    finally:
        nb.run("patch.undo(); run.stop()")
