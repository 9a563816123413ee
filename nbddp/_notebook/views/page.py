"""A run's state as HTML, with no script and no style sheet. It takes the page's text colour, so it fits any theme.

Whatever the user named goes through `escape`.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from nbddp._notebook.views import render
from nbddp._notebook.views.style import (
    AMBER,
    BLUE,
    CARD,
    CODE,
    COLOURS,
    FONT,
    GREEN,
    RED,
    WRAPPED,
    dot,
    grid,
    muted,
    notice,
    with_still_image,
)
from nbddp._protocol.messages import Bar
from nbddp._run.curve import Curve
from nbddp._run.job import Job
from nbddp._run.previews import cut
from nbddp._run.speed import Speed

_STROKE = f'stroke="{BLUE}" stroke-linejoin="round"'
_BELOW = "margin-top: 6px; text-overflow: ellipsis"
_IN_A_ROW = "display: flex; column-gap: 14px; align-items: center"
_ONE_LINE = "white-space: nowrap; overflow: hidden; text-overflow: ellipsis"
_SHORT_LABEL, _LONGEST_LABEL = 20, 60  # characters
_CHARACTER = 8  # pixels, roughly
_WIDTH, _HEIGHT, _MARGIN = 240, 56, 3


def remark(text: str) -> str:
    return f'<div style="{FONT}">{muted(text)}</div>'


def _bar(bar: Bar, status: str, label_width: int) -> str:
    """In a narrow window its figures move to a line of their own."""
    colour = GREEN if render.fraction(bar) == 1 else COLOURS.get(status, BLUE)
    shape = "height: 8px; border-radius: 4px"
    filled = f'<div style="{shape}; width: {render.fraction(bar):.1%}; background: {colour}"></div>'
    track = f'<div style="{shape}; flex: 1 0 80px; background: #8883">{filled}</div>'
    tip = f' title="{escape(cut(bar.label, 500))}"' if len(bar.label) > _SHORT_LABEL else ""
    room = f"min-width: {min(label_width, _SHORT_LABEL * _CHARACTER)}px; {_ONE_LINE}"
    label = f'<div style="{room}"{tip}>{escape(cut(bar.label, _LONGEST_LABEL))}</div>' if label_width else ""
    widths = f"flex: 1 1 {label_width + 100}px; min-width: 0; max-width: {label_width + 314}px"
    return (
        f'<div style="{_IN_A_ROW}; flex-wrap: wrap"><div style="{_IN_A_ROW}; {widths}">{label}{track}</div>'
        f"{muted(cut(bar.stats, 200), WRAPPED)}</div>"
    )


def _bars(bars: Sequence[Bar], status: str) -> str:
    label_width = _CHARACTER * min(_LONGEST_LABEL, max((len(bar.label) for bar in bars), default=0))
    return grid("minmax(0, 1fr)", [_bar(bar, status, label_width) for bar in bars])  # so no label widens a widget


def _drawing(curve: Curve) -> str:
    """The mean as a line, from the lowest to the highest value as a band, and red marks for what was not finite."""
    stretches = sorted(curve.stretches.items())
    first, last = stretches[0][0], stretches[-1][0]
    finite = [(key, each) for key, each in stretches if each.count]
    # Halves, so that the difference of two huge values is still finite.
    low = min((each.low / 2 for _, each in finite), default=0.0)
    span = max((each.high / 2 for _, each in finite), default=0.0) - low

    def x(key: int) -> str:
        return f"{_MARGIN + (_WIDTH - 2 * _MARGIN) * ((key - first) / (last - first) if last > first else 0.5):.1f}"

    def y(value: float) -> str:
        height = min(1.0, max(0.0, (value / 2 - low) / span)) if span else 0.5
        return f"{_HEIGHT - _MARGIN - (_HEIGHT - 2 * _MARGIN) * height:.1f}"

    means = [f"{x(key)},{y(each.total / each.count)}" for key, each in finite]
    band = [f"{x(key)},{y(each.high)}" for key, each in finite] + [f"{x(key)},{y(each.low)}" for key, each in finite][
        ::-1
    ]
    marks = "".join(f"M{x(key)} 0v{_HEIGHT}" for key, each in stretches if each.broken)
    end = '<circle cx="{}" cy="{}" r="2" fill="{}"/>'.format(*means[-1].split(","), BLUE) if means else ""
    return (
        (f'<path d="{marks}" stroke="{RED}" stroke-opacity=".6" stroke-width="2"/>' if marks else "")
        + f'<polygon points="{" ".join(band)}" fill="{BLUE}" {_STROKE} opacity=".3"/>'
        + f'<polyline points="{" ".join(means)}" fill="none" {_STROKE} stroke-width="1.5"/>'
        + end
    )


def _curve(name: str, curve: Curve, *, final: bool) -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" style="display: block">'
    drawing = _drawing(curve)
    if final:
        drawing = with_still_image(start, drawing)
    finite = [each for each in curve.stretches.values() if each.count]
    extent = f"{min(each.low for each in finite):.3g} to {max(each.high for each in finite):.3g}" if finite else ""
    warning = f'<span style="color: {RED}">{render.broken(curve)}</span>' if render.broken(curve) else ""
    step = muted(f"step {curve.last_step:,}")
    row = "display: flex; justify-content: space-between; gap: 8px; white-space: nowrap"
    return (
        f'<div style="width: {_WIDTH}px; {CARD}">'
        f'<div style="{row}"><span style="{WRAPPED}">{escape(render.short(name))}</span>'
        f"<b>{curve.last:.4g}</b></div>{start}{drawing}</svg>"
        f'<div style="{row}; font-size: 11px">{warning or muted(extent)}{step}</div></div>'
    )


def _row(row: render.Row) -> list[str]:
    who, state = muted(f"{row.rank} \N{MIDDLE DOT} {row.device}"), dot(row.state) + escape(row.state)
    return [
        who,
        state,
        *map(muted, (row.speed, row.memory, row.gpu)),
        muted(row.line, f"{CODE}; display: block; text-overflow: ellipsis"),
    ]


def html(job: Job, latest: Sequence[str] = ()) -> str:
    """`latest` are the last lines printed, once there are too many for the cell."""
    status = render.status(job)
    curves, not_finite = render.curves(job), render.not_finite(job)
    cards = "".join(_curve(name, curve, final=job.status.state != "running") for name, curve in curves)
    light = dot("stopped" if not_finite and status == "finished" else status)
    facts = render.where(job), render.duration(job.status.elapsed), render.ended(job)
    parts = [
        f"<div>{light}<b>{escape(job.description.title)}</b> {status} ",
        muted(" ".join(f"\N{MIDDLE DOT} {fact}" for fact in facts if fact)) + "</div>",
        _bars(render.bars(job), status),
        (f'<div style="display: flex; flex-wrap: wrap; gap: 8px; margin-top: 6px">{cards}</div>' if cards else ""),
        muted(render.more_curves(job)),
        grid(
            "repeat(5, minmax(0, max-content)) minmax(0, 1fr)",
            [cell for row in render.rows(job) for cell in _row(row)],
            "font-size: 12px; white-space: nowrap",
        ),
        notice(not_finite, AMBER),
        notice(Speed(job)._warning(), BLUE),
        notice(job.status.hang or "", AMBER),
        notice(render.prompt_advice(job), BLUE),
        notice(render.outcome(job), COLOURS.get(status, BLUE)),
        (f'<div style="{CODE}; {_BELOW}">{escape(chr(10).join(["...", *latest]))}</div>' if latest else ""),
    ]
    # The classes keep MathJax away from a $ in a label.
    return f'<div class="nbddp tex2jax_ignore mathjax_ignore" style="{FONT}">{"".join(parts)}</div>'
