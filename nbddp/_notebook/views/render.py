"""A run's state in words. `page.py` sets the same facts in HTML."""

from __future__ import annotations

import time
from typing import NamedTuple

from nbddp._protocol.messages import Bar
from nbddp._run import places
from nbddp._run.curve import Curve
from nbddp._run.rank_status import RankStatus
from nbddp._run.run import RunState

MOST_BARS = 8
MOST_CURVES = 12

_WAITING_AFTER = 2.0  # seconds without progress, after which a rank's row says where it is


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
    if state.status == "running" and state.phase == "sending" and state.sent[1]:
        return [Bar(-1, "sending", *state.sent, f"{size(state.sent[0])} of {size(state.sent[1])}")]
    latest = sorted(state.bars.values(), key=lambda bar: (not bar.closed, bar.id))[-MOST_BARS:]
    return sorted(latest, key=lambda bar: bar.id)


def fraction(bar: Bar) -> float:
    return min(1.0, max(0.0, bar.done / bar.total)) if bar.total else float(bar.closed)


def status(state: RunState) -> str:
    return state.phase if state.status == "running" else state.status


def outcome(state: RunState) -> str:
    """For a background run. In the foreground, the exception says it."""
    if not state.in_background or state.status == "running":
        return ""
    then = (
        "raises the error, with its traceback" if state.status == "failed" else "brings the results into the notebook"
    )
    said = [f"{state.outcome[:300].rstrip('.')}."] if state.outcome else []
    return " ".join(said if state.is_collected else [*said, f"run.wait() {then}."])


def broken(curve: Curve) -> str:
    return "" if curve.first_broken is None else f"{curve.first_broken[1]} at step {curve.first_broken[0]}"


def curves(state: RunState) -> list[tuple[str, Curve]]:
    """Those that there is room for, in the order of logging. One that was not finite is always among them."""
    found = list(state.metrics._curves().items())
    shown = dict(sorted(found, key=lambda each: each[1].first_broken is None)[:MOST_CURVES])
    return [each for each in found if each[0] in shown]


def not_finite(state: RunState) -> str:
    found = [(name, curve) for name, curve in state.metrics._curves().items() if curve.first_broken is not None]
    if not found:
        return ""
    name, curve = min(found, key=lambda each: each[1].first_broken or (0, 0.0))
    others = f" {len(found) - 1} more of the metrics were not finite." if found[1:] else ""
    return f"{short(name)} was {broken(curve)}.{others}"


def short(name: str) -> str:
    """Names most often differ at their ends."""
    return name if len(name) <= 100 else f"{name[:45]}\N{HORIZONTAL ELLIPSIS}{name[-54:]}"


def more_curves(state: RunState) -> str:
    return f"and {len(state.metrics) - MOST_CURVES} more in run.metrics" * (len(state.metrics) > MOST_CURVES)


class Row(NamedTuple):
    rank: str
    device: str
    state: str
    speed: str
    memory: str
    gpu: str
    line: str  # of code, where it has stood still for a while


def rows(state: RunState) -> list[Row]:
    return [_row(rank, view, state) for rank, view in enumerate(state.ranks)]


def _row(rank: int, view: RankStatus, state: RunState) -> Row:
    doing, line, memory, gpu = view.state, "", "", ""
    if view.is_running and any(each.is_at_a_prompt for each in state.ranks):
        doing = "at a prompt" if view.is_at_a_prompt else "may wait for the prompt"
    elif view.state == "running" and time.monotonic() > view.moved + _WAITING_AFTER:
        collective, place = view.collective(state.ranks), places.users(view.stack)
        doing = f"waits in {collective}" if collective else "busy"
        line = "" if place is None else places.source(place)[:70]
    if view.heartbeat is not None:
        usage = view.heartbeat.usage
        memory = f"{size(usage.memory)} RAM"
        gpu = "" if usage.gpu_memory is None else f"{size(usage.gpu_memory)} on the GPU"
        gpu += "" if usage.gpu_load is None or not view.is_running else f", {usage.gpu_load}% load"
    speed = "" if view.rate is None else f"{view.rate:,.0f} steps/s" if view.rate >= 100 else f"{view.rate:.3g} steps/s"
    device = "CPU" if state.gpus is None else f"GPU {state.gpus[rank]}"
    return Row(f"rank {rank}", device, doing, speed, memory, gpu, line)


def status_text(state: RunState) -> str:
    return f"{state.title}: {status(state)}, {state.where}, {duration(state.elapsed)}"


def bar_text(bar: Bar) -> str:
    percent = f"{fraction(bar):.0%} " if bar.total else ""
    return f"{bar.label + ': ' if bar.label else ''}{percent}{bar.stats}"


def _curve_texts(state: RunState) -> list[str]:
    texts = [f"{name} {curve.last:.4g}" + f" ({broken(curve)})" * bool(broken(curve)) for name, curve in curves(state)]
    return [*texts, more_curves(state)] if more_curves(state) else texts


def _row_text(row: Row) -> str:
    return f"{row.rank}: {', '.join(filter(None, row[2:6]))}"


def text(state: RunState) -> str:
    lines = [status_text(state), *map(bar_text, bars(state)), ", ".join(_curve_texts(state))]
    return "\n".join(filter(None, [*lines, *map(_row_text, rows(state)), state.hang, outcome(state)]))


def line(state: RunState) -> str:
    """For a log, while it runs."""
    open_bars = (bar_text(bar) for bar in bars(state) if not bar.closed)
    ranks = [_row_text(row) for row in rows(state) if row.rank == "rank 0" or row.state != "running"]
    return " | ".join(filter(None, [status_text(state), *open_bars, ", ".join(_curve_texts(state)), *ranks[:4]]))
