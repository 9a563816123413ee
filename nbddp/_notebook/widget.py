"""The live view as ipywidgets. It is one HTML widget, so that a refresh is one message however much has changed."""

from __future__ import annotations

import time
from typing import Any

import ipywidgets

from nbddp._launch.run import RunState

_DOUBLE_CLICK = 1.0  # seconds; a second click this soon is no wish to kill


class Panel:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._first_click = 0.0
        self._page = ipywidgets.HTML()
        # A button does not fire while a cell runs, so only a background run can have one.
        self._buttons = [ipywidgets.Button(description="Stop", icon="stop")] if state.in_background else []
        for button in self._buttons:
            button.tooltip = "Stop between two iterations"
            button.on_click(self._stop)
        self._box = ipywidgets.VBox([self._page, *self._buttons])

    def _stop(self, button: Any) -> None:
        if self._state.control is not None:
            self._first_click = self._first_click or time.monotonic()
            self._state.control.ask_to_stop(kill=time.monotonic() > self._first_click + _DOUBLE_CLICK)
            button.description, button.tooltip = "Kill", "End the ranks now, and lose their work"

    def bundle(self) -> dict[str, Any]:
        """ipywidgets 7, which Colab has, cannot make this without displaying it."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {"application/vnd.jupyter.widget-view+json": view}

    def show(self, html: str) -> None:
        self._page.value = html

    def close(self) -> None:
        """ipywidgets keeps every widget, and its layout and style, until it is closed."""
        for widget in (self._box, self._page, *self._buttons):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
