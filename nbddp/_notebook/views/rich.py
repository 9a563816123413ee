"""A run's live view in a browser: HTML that is updated in place, or a widget."""

from __future__ import annotations

import dataclasses
import time
import uuid
from typing import Any

from nbddp._kernel.folders import running
from nbddp._notebook.lab.controls import Controls, label_of
from nbddp._notebook.views import page, render, style
from nbddp._notebook.views.plain import Quiet
from nbddp._notebook.views.snapshots import FRESH_FOR, Snapshot
from nbddp._run.images import LoggedImage
from nbddp._run.job import Job

_LIVE_EVERY = 0.25
_IMAGES_EVERY = 1.0
_FALLBACK_EVERY = 10.0  # seconds; each update draws the widget anew
_FRESH_AT_A_PROMPT = 3600  # seconds; the view stands still until the answer


class Html(Quiet):
    every = _LIVE_EVERY

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._id: str | None = None
        self._key = uuid.uuid4().hex
        self._controls = Controls(self._cell, self._key, job)
        self._images_id: str | None = None
        self._images_shown: list[LoggedImage] = []
        self._images_due = 0.0

    def refresh(self, *, at_once: bool = False) -> None:
        super().refresh(at_once=at_once)
        if (began := time.monotonic()) >= self._images_due and self._images_shown != self._job.status.images._latest():
            self._draw_images()
            self._images_due = began + max(_IMAGES_EVERY, 10 * (time.monotonic() - began))

    def _draw_images(self) -> None:
        """In an output of their own, since they are large, and change less often than the rest."""
        images = self._job.status.images
        self._images_shown, html = images._latest(), images._repr_html_()
        if html is not None or self._images_id is not None:
            self._make_room()
            is_update, self._images_id = self._images_id is not None, self._images_id or uuid.uuid4().hex
            self._cell.display({"text/html": html or "", "text/plain": ""}, self._images_id, update=is_update)

    def _must_draw_for_a_prompt(self) -> bool:
        """Or the view would first appear after the answer, in the middle of a debugger's transcript."""
        return self._id is None and any(view.is_at_a_prompt for view in self._job.status.ranks)

    def _publish(self, bundle: dict[str, Any]) -> None:
        is_update, self._id = self._id is not None, self._id or uuid.uuid4().hex
        self._cell.display(bundle, self._id, update=is_update)
        self._show_controls()

    def _show_controls(self) -> None:
        self._controls.show(is_running=self._job.status.state == "running")

    def answered(self, echo: str) -> None:
        super().answered(echo)
        self._due = min(self._due, time.monotonic())  # it says that a rank waits for input

    def _cleared(self) -> None:
        self._id, self._due = None, min(self._due, time.monotonic() + self.every)
        self._images_id, self._images_shown = None, []
        self._controls.cleared()

    def _static(self, *, lasts_longer: float = 0.0) -> dict[str, Any]:
        snapshot = snapshot_of(self._job, self._key)
        snapshot = dataclasses.replace(snapshot, fresh_for=snapshot.fresh_for + lasts_longer)
        return bundle_of(self._job, self._console.latest(5), snapshot)

    def _draw(self) -> None:
        self._publish(self._static())

    def _say_hang(self) -> None:
        """It is part of the page, and goes away with the hang."""

    def _make_room(self) -> None:
        if self._id is None and self._has_summary:
            self._publish(self._static())

    def close(self) -> None:
        super().close()
        if self._has_summary or self._id is not None:
            # With no trace of a widget, which a saved notebook would reopen as "model not found".
            self._publish(self._static())
        self._draw_images()


def snapshot_of(job: Job, key: str) -> Snapshot:
    fresh_for = FRESH_FOR if render.prompting(job) is None else _FRESH_AT_A_PROMPT
    return Snapshot(key, running.name_of(job), button=label_of(job), fresh_for=fresh_for)


def bundle_of(job: Job, latest: list[str], snapshot: Snapshot) -> dict[str, Any]:
    make = snapshot.bundle if job.status.state == "running" else style.bundle
    return make(page.html(job, latest), render.text(job))


class Widget(Html):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._panel: Any = None
        self._fallback_due = 0.0

    def _draw(self) -> None:
        from nbddp._notebook.views.widget import Panel

        self._panel = self._panel or Panel(self._job)
        self._panel.show(self._static()["text/html"])
        if time.monotonic() > self._fallback_due:  # what a saved notebook shows where the widget is gone
            self._fallback_due = time.monotonic() + _FALLBACK_EVERY
            self._publish({**self._panel.bundle(), **self._static(lasts_longer=_FALLBACK_EVERY)})

    def _show_controls(self) -> None:
        """The widget has its own button."""

    def _cleared(self) -> None:
        super()._cleared()
        self._fallback_due = 0.0

    def close(self) -> None:
        super().close()
        if self._panel is not None:
            self._panel.close()
            self._panel = None
