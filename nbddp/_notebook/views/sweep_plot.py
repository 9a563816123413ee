"""The curves of a sweep's trials. One that has a row in the table has the same pen in both, and its number at its end.

The labels are HTML over the drawing, so that they keep their size and the page's colour, also where SVG is removed.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from nbddp._notebook.views import render, style
from nbddp._notebook.views.sweep_board import Board
from nbddp._run.goal import Mode
from nbddp._run.summary import Points

_WIDTH, _HEIGHT, _MARGIN = 560, 200, 7
_FRAME = f"display: block; margin: 0; width: 100%; height: {_HEIGHT}px"
_MOST_POINTS = 4000  # of all curves together
_LABEL_WIDTH, _LABEL_HEIGHT = 26, 11
_DIVERGED = 1000.0  # times the usual trial's largest value
_LOG_FROM = 300.0  # the ratio of the highest value to the lowest

# For light and dark pages. Green is kept for the best.
_COLOURS = (
    "#2f81f7",
    "#f0883e",
    "#a371f7",
    "#e5534b",
    "#1fb5c4",
    "#db61a2",
    "#b8a000",
    "#a9744f",
    "#5f6fd8",
    "#7d99b3",
    "#c238cf",
)
_DASHES = {"solid": "none", "dashed": "7 5", "dotted": "1 4"}


class Pen(NamedTuple):
    colour: str
    dashes: str = "solid"
    width: float = 1.5


_PENS = [Pen(colour, dashes) for dashes in _DASHES for colour in _COLOURS]


class Scale(NamedTuple):
    low: float
    high: float
    is_log: bool

    def height(self, value: float) -> float:
        """From 0 to 1 for a value that is on the scale."""
        if self.high <= self.low:
            return 0.5
        if self.is_log:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2)  # halves, so that the difference is finite

    def middle(self) -> float:
        return math.sqrt(self.low) * math.sqrt(self.high) if self.is_log else self.low / 2 + self.high / 2


def pens(board: Board) -> dict[int, Pen]:
    """A different one for each row that has a curve, by its trial's position. A trial mostly keeps its own."""
    found: dict[int, Pen] = {}
    for each in sorted((row.standing for row in board.rows), key=lambda each: each.number):
        if not each.summary.curves.get(board.plotted or ""):
            continue
        if each is board.best and each.state == "finished":
            found[each.position] = Pen(style.GREEN, width=3)
        else:
            start = each.number % len(_PENS)
            found[each.position] = next(pen for pen in _PENS[start:] + _PENS if pen not in found.values())
    return found


def swatch(pen: Pen | None) -> str:
    line = "" if pen is None else f"; border-top: {math.ceil(pen.width)}px {pen.dashes} {pen.colour}"
    return f'<span style="display: inline-block; width: 20px; margin-right: 6px; vertical-align: middle{line}"></span>'


def scale_for(curves: Sequence[Points], mode: Mode | None, best: Sequence[tuple[int, float]] = ()) -> Scale:
    """One trial that diverges must not flatten all the others, but the good side and the best curve are never cut.

    Where it is not known which side is good, only what is huge is taken for a divergence.
    """
    lows, highs = ([extreme(value for _, value in each) for each in curves] for extreme in (min, max))
    low, high = min(lows), max(highs)
    if mode == "min" and (usual := statistics.median_low(highs)) > low:
        fence = usual + 4 * max(usual - low, abs(usual))
        high = max(each for each in highs if each <= fence)
    elif mode == "max" and (usual := statistics.median_high(lows)) < high:
        fence = usual - 4 * max(high - usual, abs(usual))
        low = min(each for each in lows if each >= fence)
    else:
        usual = statistics.median_low(max(abs(least), abs(most)) for least, most in zip(lows, highs, strict=True))
        fence = _DIVERGED * max(1.0, usual)
        low = low if mode == "min" else min(each for each in lows if each >= -fence)
        high = high if mode == "max" else max(each for each in highs if each <= fence)
    low, high = min([low, *(value for _, value in best)]), max([high, *(value for _, value in best)])
    is_wide = low > 0 and high > _LOG_FROM * low
    return Scale(low, high, is_wide and (mode == "min" or (mode is None and high > 100)))


def html(board: Board, own_pens: dict[int, Pen]) -> str:
    metric, numbers = board.plotted or "", {each.position: each.number for each in board.trials}
    curves = {each.position: points for each in board.trials if (points := each.summary.curves.get(metric))}
    if not curves:
        return ""
    best = curves.get(board.best.position, []) if board.best is not None else []
    scale = scale_for([*curves.values()], board.goal.mode if metric == board.goal.metric else None, best)
    first, last = min(each[0][0] for each in curves.values()), max(each[-1][0] for each in curves.values())

    def place(step: int, value: float) -> tuple[float, float]:
        across = (step - first) / (last - first) if last > first else 0.5
        up = min(3.0, max(-2.0, scale.height(value)))
        return _MARGIN + across * (_WIDTH - 2 * _MARGIN), _HEIGHT - _MARGIN - up * (_HEIGHT - 2 * _MARGIN)

    most, faint = max(12, _MOST_POINTS // len(curves)), max(0.15, min(0.5, 2 / math.sqrt(len(curves))))
    lines = []
    for at, points in reversed(curves.items()):  # the best on top
        kept = [
            *points[: -1 : math.ceil(len(points) / most)],
            points[-1],
            points[-1],
        ]  # twice, so that a lone one shows
        path = " ".join("{:.0f},{:.0f}".format(*place(*each)) for each in kept)
        pen = own_pens.get(at, Pen("#888", width=1))
        look = f'stroke="{pen.colour}" stroke-width="{pen.width if points[1:] else pen.width + 5}"'
        look += f' stroke-dasharray="{_DASHES[pen.dashes]}"' if at in own_pens else f' opacity="{faint:.2}"'
        lines.append(f'<polyline points="{path}" {look} vector-effect="non-scaling-stroke"/>')
    rules = "".join(f"M0 {y}h{_WIDTH}" for y in (_MARGIN, _HEIGHT // 2, _HEIGHT - _MARGIN))
    drawing = f'<path d="{rules}" stroke="#8884"/>{"".join(lines)}'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" '
        'preserveAspectRatio="none" fill="none" stroke-linecap="round" stroke-linejoin="round" '
        f'style="{_FRAME}">'
    )
    if board.state != "running":
        drawing = style.with_still_image(start, drawing, _FRAME)

    ends = [(str(numbers[at]), own_pens[at].colour, *place(*curves[at][-1])) for at in curves if at in own_pens]
    off = [str(numbers[at]) for at in curves if any(not scale.low <= value <= scale.high for _, value in curves[at])]
    notes = ["log scale"] if scale.is_log else []
    if off:
        notes.append(
            f"off the scale: trial{'s' if off[1:] else ''} {', '.join(off[:6])}{' and more' if off[6:] else ''}"
        )
    spread = "display: flex; justify-content: space-between; gap: 8px"
    return (
        f'<div class="nbddp-plot" style="max-width: {_WIDTH + 80}px; margin-top: 6px; {style.CARD}">'
        f'<div style="{spread}"><span style="{style.WRAPPED}">{escape(render.short(metric))}</span>'
        f"{style.muted('; '.join(notes), 'font-size: 11px')}</div>"
        f'<div style="margin: 0 {_LABEL_WIDTH}px 0 54px; font-size: 11px"><div style="position: relative">'
        f"{start}{drawing}</svg>{_ticks(scale)}{_end_labels(ends)}</div>"
        f'<div style="{spread}">{style.muted(f"step {first:,}")}{style.muted(f"{last:,}")}</div></div></div>'
    )


def _label(text: str, y: float, look: str) -> str:
    look = f"position: absolute; top: {y - _LABEL_HEIGHT / 2:.0f}px; line-height: {_LABEL_HEIGHT}px; {look}"
    return f'<span style="white-space: nowrap; {look}">{text}</span>'


def _ticks(scale: Scale) -> str:
    values = {_HEIGHT // 2: scale.middle()}
    if scale.high > scale.low:
        values = {_MARGIN: scale.high, **values, _HEIGHT - _MARGIN: scale.low}
    digits = next((each for each in (3, 4, 5) if len({f"{value:.{each}g}" for value in values.values()}) == 3), 3)
    look = "right: 100%; margin-right: 4px; opacity: .65"
    return "".join(_label(f"{value:.{digits}g}", y, look) for y, value in values.items())


def _end_labels(ends: Sequence[tuple[str, str, float, float]]) -> str:
    """`ends` has the number, colour, x and y of each, the best first. One with no room near its end is left out."""
    taken: list[tuple[float, float]] = []
    labels = []
    for number, colour, x, y in ends:
        for shift in itertools.chain.from_iterable((-each, each) for each in range(0, 2 * _LABEL_HEIGHT, 2)):
            is_free = all(abs(x - left) >= _LABEL_WIDTH or abs(y + shift - top) >= _LABEL_HEIGHT for left, top in taken)
            if is_free and 0 <= y <= _HEIGHT and 0 <= y + shift <= _HEIGHT:
                taken.append((x, y + shift))
                look = f"left: {x / _WIDTH:.1%}; margin-left: 5px; color: {colour}; font-weight: bold"
                labels.append(_label(number, y + shift, look))
                break
    return "".join(labels)
