"""The live view as ipywidgets. It is one HTML widget, so that a refresh is one message however much has changed."""

from __future__ import annotations

import threading
from typing import Any

import ipywidgets

from nbddp._notebook import shell
from nbddp._run.job import Job


class Panel:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._page = ipywidgets.HTML()
        # A button does not fire while a cell runs, so only a background run can have one.
        self._buttons = [ipywidgets.Button(description="Stop", icon="stop")] if job.description.in_background else []
        for button in self._buttons:
            button.on_click(self._stop)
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
            button.disabled, button.tooltip = False, "Stop between two iterations"

    def _stop(self, button: Any) -> None:
        self._job.control.press_stop()
        button.description, button.tooltip = "Kill", "End the ranks now, and lose their work"

    def bundle(self) -> dict[str, Any]:
        """ipywidgets 7, which Colab has, cannot make this without displaying it."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def show(self, html: str) -> None:
        self._page.value = html

    def close(self) -> None:
        """ipywidgets keeps every widget, and its layout and style, until it is closed."""
        for event, callback in self._events.items():
            shell.current().events.unregister(event, callback)
        for widget in (self._box, self._page, *self._buttons):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
