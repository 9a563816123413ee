"""The live view as ipywidgets. It is one HTML widget, so that a refresh is one message however much has changed."""

from __future__ import annotations

import itertools
import threading
import uuid
from typing import Any

import ipywidgets

from nbddp._notebook import shell
from nbddp._notebook.lab import controls
from nbddp._notebook.views.snapshots import FRESH_FOR
from nbddp._run.job import Job

_TIPS = {"Stop": "Stop between two iterations", "Kill": "End the ranks now, and lose their work"}


class Panel:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._page = ipywidgets.HTML()
        # A button does not fire while a cell runs, so only a background run can have one.
        self._buttons = [ipywidgets.Button(description="Stop", icon="stop")] if job.description.in_background else []
        self._class, self._turns = f"nbddp-{uuid.uuid4().hex}", itertools.cycle("ab")
        for button in self._buttons:
            button.on_click(self._stop)
            button.add_class(self._class)
        self._events = {"pre_run_cell": self._disable, "post_run_cell": self._enable} if self._buttons else {}
        for event, callback in self._events.items():
            shell.current().events.register(event, callback)
        self._disable() if threading.current_thread() is threading.main_thread() else self._enable()
        self._box = ipywidgets.VBox([self._page, *self._buttons])

    def _disable(self, *_: object) -> None:
        for button in self._buttons:
            button.disabled, button.tooltip = True, "A cell is running. Interrupt it, or call run.stop()."

    def _enable(self, *_: object) -> None:
        for button in self._buttons:
            button.disabled, button.tooltip = False, _TIPS[button.description]

    def _stop(self, button: Any) -> None:
        controls.press(self._job, button.description)

    def bundle(self) -> dict[str, Any]:
        """ipywidgets 7, which Colab has, cannot make this without displaying it."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def show(self, html: str) -> None:
        for button in self._buttons:
            button.description = controls.label_of(self._job)
            if not button.disabled:
                button.tooltip = _TIPS[button.description]
            # The button goes as the view gets old. An animation starts anew only if its name changes.
            name = f"{self._class}-{next(self._turns)}"
            html += (
                f"<style>@keyframes {name}{{from,to{{visibility:visible}}}}"
                f".{self._class}{{visibility:hidden;animation:{name} {FRESH_FOR}s}}</style>"
            )
        self._page.value = html

    def close(self) -> None:
        """ipywidgets keeps every widget, and its layout and style, until it is closed."""
        for event, callback in self._events.items():
            shell.current().events.unregister(event, callback)
        for widget in (self._box, self._page, *self._buttons):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
