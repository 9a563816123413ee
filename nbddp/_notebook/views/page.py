"""A run's state as HTML, with no script and no style sheet. It takes the page's text colour, so it fits any theme.

Whatever the user named goes through `escape`.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from html import escape

from nbddp._notebook.views import render
from nbddp._protocol.messages import Bar
from nbddp._run.curve import Curve
from nbddp._run.job import Job
from nbddp._run.speed import Speed

_BLUE, _GREEN, _AMBER, _RED = "#2f81f7", "#2da44e", "#d29922", "#e5534b"
_COLOURS = {"finished": _GREEN, "stopped": _AMBER, "interrupted": _AMBER, "failed": _RED, "died": _RED}
_FONT = "font: 13px/1.6 var(--jp-ui-font-family, system-ui, sans-serif); font-variant-numeric: tabular-nums"
_CODE = "font: 12px/1.5 var(--jp-code-font-family, monospace); white-space: pre; overflow: hidden"
_STROKE = f'stroke="{_BLUE}" stroke-linejoin="round"'
_CELL = "overflow: hidden; text-overflow: ellipsis"
_WRAPPED = "white-space: normal; overflow-wrap: anywhere"
_CARD = "padding: 3px 8px; border: 1px solid #8884; border-radius: 6px; box-sizing: content-box"
_WIDTH, _HEIGHT, _MARGIN = 240, 56, 3


def _muted(text: str, style: str = "") -> str:
    return f'<span style="opacity: .65; {style}">{escape(text)}</span>'


def _dot(state: str) -> str:
    colour = _COLOURS.get(state, _BLUE if state in ("running", "starting", "sending") else _AMBER)
    return f'<span style="color: {"#888" if state == "ended" else colour}">&#9679;</span> '


def remark(text: str) -> str:
    return f'<div style="{_FONT}">{_muted(text)}</div>'


def _grid(columns: str, cells: Sequence[str], style: str = "") -> str:
    inner = "".join(f'<div style="{_CELL}">{cell}</div>' for cell in cells)
    style = f"display: grid; grid-template-columns: {columns}; column-gap: 14px; align-items: center; {style}"
    return f'<div style="{style}; margin-top: 4px; justify-content: start">{inner}</div>' if cells else ""


def _bar(bar: Bar, status: str) -> list[str]:
    colour = _GREEN if render.fraction(bar) == 1 else _COLOURS.get(status, _BLUE)
    shape = "height: 8px; border-radius: 4px"
    filled = f'<div style="{shape}; width: {render.fraction(bar):.1%}; background: {colour}"></div>'
    track = f'<div style="{shape}; background: #8883">{filled}</div>'
    return [escape(bar.label[:60]), track, _muted(bar.stats[:200])]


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
    end = '<circle cx="{}" cy="{}" r="2" fill="{}"/>'.format(*means[-1].split(","), _BLUE) if means else ""
    return (
        (f'<path d="{marks}" stroke="{_RED}" stroke-opacity=".6" stroke-width="2"/>' if marks else "")
        + f'<polygon points="{" ".join(band)}" fill="{_BLUE}" {_STROKE} opacity=".3"/>'
        + f'<polyline points="{" ".join(means)}" fill="none" {_STROKE} stroke-width="1.5"/>'
        + end
    )


def _curve(name: str, curve: Curve, *, final: bool) -> str:
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" style="display: block">'
    drawing = _drawing(curve)
    if final:  # a notebook that is not trusted loses the svg tags, and shows the image inside them
        image = base64.b64encode(f"{start}{drawing}</svg>".encode()).decode()
        drawing += f'<desc><img src="data:image/svg+xml;base64,{image}"></desc>'
    finite = [each for each in curve.stretches.values() if each.count]
    extent = f"{min(each.low for each in finite):.3g} to {max(each.high for each in finite):.3g}" if finite else ""
    warning = f'<span style="color: {_RED}">{render.broken(curve)}</span>' if render.broken(curve) else ""
    step = _muted(f"step {curve.last_step:,}")
    row = "display: flex; justify-content: space-between; gap: 8px; white-space: nowrap"
    return (
        f'<div style="width: {_WIDTH}px; {_CARD}">'
        f'<div style="{row}"><span style="{_WRAPPED}">{escape(render.short(name))}</span>'
        f"<b>{curve.last:.4g}</b></div>{start}{drawing}</svg>"
        f'<div style="{row}; font-size: 11px">{warning or _muted(extent)}{step}</div></div>'
    )


def _row(row: render.Row) -> list[str]:
    who, state = _muted(f"{row.rank} \N{MIDDLE DOT} {row.device}"), _dot(row.state) + escape(row.state)
    return [
        who,
        state,
        *map(_muted, (row.speed, row.memory, row.gpu)),
        _muted(row.line, f"{_CODE}; display: block; text-overflow: ellipsis"),
    ]


def _notice(text: str, colour: str) -> str:
    style = f"margin-top: 6px; padding: 3px 8px; border-left: 3px solid {colour}; background: {colour}22; {_WRAPPED}"
    return f'<div style="{style}">{escape(text)}</div>' if text else ""


def html(job: Job, latest: Sequence[str] = ()) -> str:
    """`latest` are the last lines printed, once there are too many for the cell."""
    status = render.status(job)
    curves, not_finite = render.curves(job), render.not_finite(job)
    cards = "".join(_curve(name, curve, final=job.status.state != "running") for name, curve in curves)
    dot = _dot("stopped" if not_finite and status == "finished" else status)
    parts = [
        f"<div>{dot}<b>{escape(job.description.title)}</b> {status} ",
        _muted(f"\N{MIDDLE DOT} {job.description.where} \N{MIDDLE DOT} {render.duration(job.status.elapsed)}")
        + "</div>",
        _grid(
            "minmax(0, max-content) minmax(80px, 300px) minmax(0, max-content)",
            [cell for bar in render.bars(job) for cell in _bar(bar, status)],
        ),
        (f'<div style="display: flex; flex-wrap: wrap; gap: 8px; margin-top: 6px">{cards}</div>' if cards else ""),
        _muted(render.more_curves(job)),
        _grid(
            "repeat(5, minmax(0, max-content)) minmax(0, 1fr)",
            [cell for row in render.rows(job) for cell in _row(row)],
            "font-size: 12px; white-space: nowrap",
        ),
        _notice(not_finite, _AMBER),
        _notice(Speed(job)._warning(), _BLUE),
        _notice(job.status.hang or "", _AMBER),
        _notice(render.outcome(job), _COLOURS.get(status, _BLUE)),
        (f'<div style="{_CODE}; margin-top: 6px">{escape(chr(10).join(["...", *latest]))}</div>' if latest else ""),
    ]
    # The classes keep MathJax away from a $ in a label.
    return f'<div class="nbddp tex2jax_ignore mathjax_ignore" style="{_FONT}">{"".join(parts)}</div>'
