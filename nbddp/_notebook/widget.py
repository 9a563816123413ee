"""The live view as ipywidgets."""

from __future__ import annotations

from typing import Any

import ipywidgets

from nbddp._launch.run import RunState
from nbddp._notebook import render


class Panel:
    def __init__(self) -> None:
        self._status = ipywidgets.HTML()
        self._rows: list[Any] = []  # reused, since an inner bar opens and closes many times
        self.box = ipywidgets.VBox([self._status])

    def show(self, state: RunState) -> None:
        self._status.value = render.status_html(state)
        bars = render.bars(state)
        while len(self._rows) < len(bars):
            progress = ipywidgets.FloatProgress(max=1.0)
            self._rows.append(ipywidgets.HBox([ipywidgets.HTML(), progress, ipywidgets.HTML()]))
        for bar, row in zip(bars, self._rows, strict=False):
            label, progress, stats = row.children
            label.value = render.label_html(bar.label)
            progress.value = render.fraction(bar)
            stats.value = render.label_html(bar.stats)
        self.box.children = (self._status, *self._rows[: len(bars)])

    def close(self) -> None:
        """ipywidgets keeps every widget, and its layout and style, until it is closed."""
        for widget in (self.box, self._status, *self._rows, *(each for row in self._rows for each in row.children)):
            for part in (widget, widget.layout, getattr(widget, "style", None)):
                if part is not None:
                    part.close()
