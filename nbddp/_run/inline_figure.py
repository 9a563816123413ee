"""A matplotlib figure that a cell shows once. Importing this file needs matplotlib."""

from __future__ import annotations

import matplotlib.figure
from matplotlib import pyplot


class Figure(matplotlib.figure.Figure):
    """The inline back end shows each open figure as the cell ends, also one that the cell has shown as its value."""

    def _repr_mimebundle_(self, **_: object) -> None:
        """IPython calls this as it shows the figure, and then draws it as it does any other."""
        if "inline" in pyplot.get_backend():
            pyplot.close(self)


def new(width: float, height: float) -> matplotlib.figure.Figure:
    return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=Figure)
