"""A run's state as text and as HTML. Whatever the user named is escaped."""

from __future__ import annotations

from html import escape

from nbddp._launch.run import RunState
from nbddp._protocol.messages import Bar

MOST_BARS = 8

_COLOURS = {"running": "#2f81f7", "finished": "#2da44e", "stopped": "#d29922", "failed": "#e5534b"}
_FONT = "font: 13px/1.7 var(--jp-ui-font-family, system-ui, sans-serif); font-variant-numeric: tabular-nums"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def size(count: int) -> str:
    for unit, factor in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= factor:
            return f"{count / factor:.{1 if count < 10 * factor else 0}f} {unit}"
    return f"{count} B"


def bars(state: RunState) -> list[Bar]:
    """The open bars, and as many of the latest closed ones as there is room for."""
    latest = sorted(state.bars.values(), key=lambda bar: (not bar.closed, bar.id))[-MOST_BARS:]
    return sorted(latest, key=lambda bar: bar.id)


def fraction(bar: Bar) -> float:
    return min(1.0, max(0.0, bar.done / bar.total)) if bar.total else float(bar.closed)


def _status(state: RunState) -> str:
    return state.phase if state.status == "running" else state.status


def status_text(state: RunState) -> str:
    return f"{state.title}: {_status(state)}, {state.where}, {duration(state.elapsed)}"


def bar_text(bar: Bar) -> str:
    percent = f"{fraction(bar):.0%} " if bar.total else ""
    return f"{bar.label + ': ' if bar.label else ''}{percent}{bar.stats}"


def text(state: RunState) -> str:
    return "\n".join([status_text(state), *map(bar_text, bars(state))])


def status_html(state: RunState) -> str:
    return (
        f'<div style="{_FONT}"><span style="color: {_COLOURS[state.status]}">&#9679;</span> '
        f"<b>{escape(state.title)}</b> {_status(state)} "
        f'<span style="opacity: .7">&middot; {state.where} &middot; {duration(state.elapsed)}</span></div>'
    )


def remark_html(text: str) -> str:
    return f'<div style="{_FONT}; opacity: .6">{escape(text)}</div>'


def label_html(label: str) -> str:
    return f'<span style="{_FONT}; white-space: pre">{escape(label)}</span>'


def _bar_html(bar: Bar, state: RunState) -> str:
    colour = _COLOURS["finished" if fraction(bar) == 1 else state.status]
    return (
        f'<div style="display: flex; align-items: center; gap: 8px">{label_html(bar.label) if bar.label else ""}'
        '<div style="flex: 0 1 300px; height: 8px; border-radius: 4px; background: #8883">'
        f'<div style="width: {fraction(bar):.1%}; height: 100%; border-radius: 4px; background: {colour}"></div>'
        f"</div>{label_html(bar.stats)}</div>"
    )


def html(state: RunState) -> str:
    return f"<div>{status_html(state)}{''.join(_bar_html(bar, state) for bar in bars(state))}</div>"
