"""A run's live view in a browser: HTML that is updated in place, or a widget."""

from __future__ import annotations

import time
import uuid
from typing import Any

from nbddp._notebook.views import lab, page, render, style
from nbddp._notebook.views.plain import Quiet
from nbddp._run.images import LoggedImage
from nbddp._run.job import Job

_LIVE_EVERY = 0.25
_IMAGES_EVERY = 1.0
_FALLBACK_EVERY = 10.0  # seconds; each update draws the widget anew


class Html(Quiet):
    every = _LIVE_EVERY

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._id: str | None = None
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
            bundle = {"text/html": self._following(self._images_id, html or ""), "text/plain": ""}
            self._send(bundle, self._images_id, update=is_update)

    def _following(self, key: str, html: str) -> str:
        """With whatever keeps it up to date after the page is reloaded."""
        return html

    def _publish(self, bundle: dict[str, Any]) -> None:
        is_update, self._id = self._id is not None, self._id or uuid.uuid4().hex
        self._send(bundle, self._id, update=is_update)

    def _send(self, bundle: dict[str, Any], display_id: str, *, update: bool) -> None:
        from IPython.display import publish_display_data

        with self._cell.publishing():
            publish_display_data(bundle, transient={"display_id": display_id}, update=update)

    def _cleared(self) -> None:
        self._id, self._due = None, min(self._due, time.monotonic() + self.every)
        self._images_id, self._images_shown = None, []

    def _static(self) -> dict[str, Any]:
        return bundle_of(self._job, self._console.latest(5))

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


def bundle_of(job: Job, latest: list[str]) -> dict[str, Any]:
    return style.bundle(page.html(job, latest), render.text(job))


class InLab(Html):
    """With a script, by which the view goes on after the page is reloaded, and a Stop button that always works."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._key = uuid.uuid4().hex
        self._button: tuple[str, bool] | None = None  # its display, and whether it says Kill

    def _publish(self, bundle: dict[str, Any]) -> None:
        self._id, is_update = self._id or self._key, self._id is not None
        bundle = {**bundle, "text/html": self._following(self._key, bundle["text/html"])}
        self._send(bundle, self._key, update=is_update)
        if self._job.description.in_background:
            self._draw_button()

    def _following(self, key: str, html: str) -> str:
        job = self._job
        will_change = job.status.state == "running" or (job.description.in_background and not job.control.is_collected)
        lab.remember(key, html, job, will_change=will_change)
        return lab.following(key, html, job) if will_change else html

    def _draw_button(self) -> None:
        """In an output of its own, since a click on one that is being replaced would be lost."""
        old, running = self._button, self._job.status.state == "running"
        new = old[0] if old else uuid.uuid4().hex, self._job.status.phase == "stopping"
        if (running and new != old) or (old and not running):
            html = lab.button(self._key, kills=new[1]) if running else ""
            self._send({"text/html": html, "text/plain": ""}, new[0], update=old is not None)
            self._button = new if running else None

    def _cleared(self) -> None:
        super()._cleared()
        self._button = None


class Widget(Html):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._panel: Any = None
        self._fallback_due = 0.0

    def _draw(self) -> None:
        from nbddp._notebook.views.widget import Panel

        static = self._static()
        self._panel = self._panel or Panel(self._job)
        self._panel.show(static["text/html"])
        if time.monotonic() > self._fallback_due:  # what a saved notebook shows where the widget is gone
            self._fallback_due = time.monotonic() + _FALLBACK_EVERY
            self._publish({**self._panel.bundle(), **static})

    def _cleared(self) -> None:
        super()._cleared()
        self._fallback_due = 0.0

    def close(self) -> None:
        super().close()
        if self._panel is not None:
            self._panel.close()
            self._panel = None
