"""The output below a live view, with the script `controls.js`: a Stop button that works while a cell is running."""

from __future__ import annotations

import functools
import importlib.resources
import uuid
import weakref
from html import escape

from nbddp._notebook import shell
from nbddp._notebook.lab import tap
from nbddp._run.job import Job

_jobs: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()  # by the key of a view


def are_possible() -> bool:
    """VS Code may use a Jupyter server's kernel, but its outputs cannot reach that server."""
    return tap.current is not None and "__vsc_ipynb_file__" not in shell.current().user_ns


def label_of(job: Job) -> str:
    """What a live view's button does now. A run in the foreground has the notebook's own."""
    if not job.description.in_background:
        return ""
    return "Kill" if job.status.phase == "stopping" else "Stop"


def press(job: Job, label: str) -> None:
    """Do what the button said. A page that lags behind must not kill with one that says Stop."""
    if label == label_of(job):
        job.control.press_stop()


def _press(key: str, label: str) -> None:
    if (job := _jobs.get(key)) is not None:
        press(job, label)


@functools.cache
def _script() -> str:
    text = importlib.resources.files(__package__).joinpath("controls.js").read_text(encoding="utf-8")
    source = " ".join(line.strip() for line in text.splitlines() if not line.lstrip().startswith("//"))
    return f"<script>({source})(document.currentScript)</script>"


class Controls:
    """An output of its own, since a click on a button that is being replaced would be lost."""

    def __init__(self, cell: shell.Cell, key: str, job: Job | None = None) -> None:
        """`key` is the view's. The button stops `job`, and shows only while the view is live and gives it a label."""
        self._cell, self._key = cell, key
        self._id: str | None = None
        if job is not None and tap.current is not None:
            _jobs[key], tap.current.on_button = job, _press

    def show(self, *, is_running: bool) -> None:
        """Call it after each update of the view."""
        if is_running and self._id is None and tap.current is not None and are_possible():
            self._id = uuid.uuid4().hex
            where = f'data-kernel="{tap.current.kernel_id}" data-cell="{escape(self._cell.id or "")}"'
            html = f'<span class="nbddp-controls" data-key="{self._key}" {where}></span>{_script()}'
            self._cell.display({"text/html": html, "text/plain": ""}, self._id, update=False)
        elif not is_running and self._id is not None:
            self._cell.display({"text/html": "", "text/plain": ""}, self._id, update=True)
            self._id = None

    def cleared(self) -> None:
        """The cell's outputs are gone."""
        self._id = None
