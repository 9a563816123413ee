"""Chooses how a run is shown, and keeps a fault in showing it away from the run."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import threading
import uuid
import weakref
from collections.abc import Callable

from nbddp._kernel.folders.folder_run import FolderRun
from nbddp._notebook import shell
from nbddp._notebook.lab import controls
from nbddp._notebook.views.plain import Quiet, Text
from nbddp._notebook.views.rich import Html, Widget, bundle_of, snapshot_of
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._supervisor.observers import Observer

_NO_WIDGETS = ("KAGGLE_KERNEL_RUN_TYPE", "SAGEMAKER_INTERNAL_IMAGE_URI")  # where they often fail to render


def choose(mode: str) -> Callable[[Job], Display]:
    return functools.partial(Display, _view_for(mode))


def _view_for(mode: str) -> type[Quiet]:
    if mode == "none":
        return Quiet
    if mode == "text" or not shell.has_front_end():
        return Text
    if mode != "widget" and controls.are_possible():
        return Html
    has_widgets = importlib.util.find_spec("ipywidgets") is not None
    if mode == "widget" and not has_widgets:
        raise ModuleNotFoundError('display="widget" needs ipywidgets: pip install ipywidgets, or use display="html".')
    unreliable = mode == "auto" and any(name in os.environ for name in _NO_WIDGETS)
    return Html if mode == "html" or unreliable or not has_widgets else Widget


_watching: weakref.WeakSet[Quiet] = weakref.WeakSet()  # the views of runs that were opened from their folders


def _new_view(kind: type[Quiet], job: Job) -> Quiet:
    view = kind(job)
    if isinstance(view, Html) and isinstance(job.control, FolderRun):
        for earlier in list(_watching):
            earlier.make_way_for(view)
        _watching.add(view)
    return view


class Display(Observer):
    """The view in the cell that started a run, and those in the cells that have shown the run since."""

    def __init__(self, view: type[Quiet], job: Job) -> None:
        self._job = job
        self._views = [_new_view(view, job)]
        self._drawing = threading.RLock()
        job.display = self
        if issubclass(view, Html):
            job.shown_in = shell.current().execution_count

    @property
    def result(self) -> messages.Show | None:
        return self._views[0].result

    def _guarded(self, index: int, action: Callable[[Quiet], None]) -> None:
        with self._drawing:
            try:
                return action(self._views[index])
            except Exception as error:
                was_on, why = type(self._views[index]) is not Quiet, f"{type(error).__name__}: {error}"
            with contextlib.suppress(Exception):  # there is nowhere else to say it
                if was_on:
                    self._views[index] = Quiet(self._job)
                    self._views[index].note(f"The display failed ({why!a}), so it is off. The run goes on.")
                    action(self._views[index])

    def add_view(self, view: type[Quiet]) -> None:
        with self._drawing:
            self._views.append(_new_view(view, self._job))
            self._guarded(-1, lambda new: new.refresh() if self._job.status.state == "running" else new.close())

    def refresh(self, *, at_once: bool = False) -> None:
        for index in range(len(self._views)):
            self._guarded(index, lambda view: view.refresh(at_once=at_once))

    def write(self, rank: int | None, stream: str, text: str) -> None:
        """A run that is watched has no cell of its own, so each of its views gets what it prints."""
        for index in range(len(self._views) if isinstance(self._job.control, FolderRun) else 1):
            self._guarded(index, lambda view: view.write(rank, stream, text))

    def note(self, text: str) -> None:
        self._guarded(0, lambda view: view.note(text))

    def remark(self, text: str) -> None:
        self._guarded(0, lambda view: view.remark(text))

    def show(self, rank: int, output: messages.Show) -> None:
        self._guarded(0, lambda view: view.show(rank, output))

    def prompt(self, text: str, *, is_password: bool) -> None:
        self._guarded(0, lambda view: view.prompt(text, is_password=is_password))

    def answered(self, echo: str) -> None:
        self._guarded(0, lambda view: view.answered(echo))

    def close(self) -> None:
        with self._drawing:
            for index in range(len(self._views)):
                self._guarded(index, lambda view: view.close())
            if not self._job.description.in_background or self._job.control.is_collected:
                self._job.display = None


def lasting_repr(job: Job) -> dict[str, str]:
    """For the line below a live view. It is never updated, so it must not say that the run is running."""
    if job.status.state != "running" or not shell.has_front_end():
        return {}
    return {"text/plain": f"<Run {job.description.title}, {job.description.where}>"}


def again(job: Job) -> dict[str, str]:
    """For a `Run` that is shown. One that may still change gets a live view, above its repr."""
    if not shell.has_front_end() or job.shown_in == shell.current().execution_count:
        return lasting_repr(job)
    if (display := job.display) is not None and job.description.in_background:
        display.add_view(_view_for("auto"))
        return lasting_repr(job)
    return {
        "text/html": bundle_of(job, [], snapshot_of(job, uuid.uuid4().hex))["text/html"]
        + (job.status.images._repr_html_() or "")
    }
