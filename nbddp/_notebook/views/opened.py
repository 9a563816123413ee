"""Shows what was opened from a folder: live, for as long as it runs."""

from __future__ import annotations

from nbddp._kernel.folders.folder_run import FolderRun
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._notebook import shell
from nbddp._notebook.views import display, sweep_view
from nbddp._run.run import Run
from nbddp._run.runs import Runs

_LAST_LINES = 10


def show_run(run: Run) -> dict[str, str]:
    job, control = run._job, run._job.control
    run._status()
    if (
        not isinstance(control, FolderRun)
        or not shell.has_front_end()
        or job.display is not None
        or run.status != "running"
    ):
        return display.again(job)
    view = display.choose("auto")(job)
    view.refresh(at_once=True)
    for note in control.new_notes():
        view.note(note)
    view.write(0, "stdout", "".join(run.output().splitlines(keepends=True)[-_LAST_LINES:]))
    control.observers.add(view)
    if run.status != "running":  # it has ended meanwhile, and its thread may have too
        view.close()
    return display.lasting_repr(job)


def show_runs(runs: Runs) -> dict[str, str]:
    """A sweep that is going on gets its view in place of a table, which would not keep up."""
    sweep = runs._sweep
    if isinstance(sweep, FolderSweep) and shell.has_front_end() and sweep.ending()[0] == "running":
        if sweep.view is None or sweep.view.shown_in != shell.current().execution_count:
            sweep_view.SweepView("auto", sweep).start()
        return {"text/html": "", "text/plain": "<Runs of the sweep above>"}
    return {}
