"""A matplotlib backend whose `show` sends each open figure to the notebook."""

from __future__ import annotations

import base64
import io
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from nbddp._protocol import messages
from nbddp._rank.display import publishing

FigureCanvas = FigureCanvasAgg


def png(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return base64.b64encode(image.getvalue()).decode()


def show(*_: Any, **__: Any) -> None:
    from matplotlib import pyplot

    try:
        for figure in map(pyplot.figure, pyplot.get_fignums() if publishing.showing else ()):
            publishing.show(messages.Show({"image/png": png(figure), "text/plain": repr(figure)}))
    finally:
        pyplot.close("all")
