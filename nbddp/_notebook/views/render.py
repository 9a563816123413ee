"""A run's state in words. `page.py` sets the same facts in HTML."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from nbddp._notebook.views.snapshots import moment
from nbddp._protocol.messages import Bar
from nbddp._run import places
from nbddp._run.curve import Curve
from nbddp._run.job import Job
from nbddp._run.previews import cut
from nbddp._run.rank_status import RankStatus
from nbddp._run.speed import Speed

MOST_BARS = 8
MOST_CURVES = 12

_THE_LOSS = re.compile(r"((train(ing)?|val(id(ation)?)?|eval|test|total)[\W_])?loss", re.IGNORECASE)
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


def bars(job: Job) -> list[Bar]:
    """The open bars, and as many of the latest closed ones as there is room for."""
    latest = sorted(job.status.bars.values(), key=lambda bar: (not bar.closed, bar.id))[-MOST_BARS:]
    return sorted(latest, key=lambda bar: bar.id)


def fraction(bar: Bar) -> float:
    return min(1.0, max(0.0, bar.done / bar.total)) if bar.total else float(bar.closed)


def status(job: Job) -> str:
    return job.status.phase if job.status.state == "running" else job.state_name(job.status.state)


def outcome(job: Job) -> str:
    """Why it failed, and for a background run how it ended and what is left to do."""
    said = [f"{cut(job.outcome.rstrip('.'), 300)}."] if job.outcome else []
    if not job.description.in_background or job.status.state == "running":
        return " ".join(said) if job.status.state == "failed" else ""
    then = (
        "raises the error, with its traceback"
        if job.status.state == "failed"
        else "brings the results into the notebook"
    )
    return " ".join(said if job.control.is_collected else [*said, f"run.wait() {then}."])


def ended(job: Job) -> str:
    """When, so that nobody takes a saved display for that of a later run."""
    status = job.status
    return "" if status.ended is None else f"ended {moment(time.time() - (status.clock() - status.ended))}"


def prompting(job: Job) -> list[int] | None:
    """The ranks that wait for the user's input, if any do."""
    ranks = [rank for rank, view in enumerate(job.status.ranks) if view.is_at_a_prompt and view.is_running]
    return ranks if ranks and job.status.state == "running" else None


def prompt_advice(job: Job) -> str:
    if (ranks := prompting(job)) is None or job.description.in_background:
        return ""
    return (
        f"At {moment(time.time())}, {places.name_ranks(ranks)} asked for input. If this page has no box for it, as "
        "after a reload, interrupt the kernel: that stops the run between two iterations."
    )


def broken(curve: Curve) -> str:
    return "" if curve.first_broken is None else f"{curve.first_broken[1]} at step {curve.first_broken[0]}"


def curves(job: Job) -> list[tuple[str, Curve]]:
    """Those that there is room for, in the order of logging. The loss and what was not finite get room first."""

    def precedence(name: str, curve: Curve) -> tuple[bool, ...]:
        return not _THE_LOSS.fullmatch(name), curve.first_broken is None, "loss" not in name.lower()

    found = list(job.status.metrics._curves().items())
    shown = dict(sorted(found, key=lambda each: precedence(*each))[:MOST_CURVES])
    return [each for each in found if each[0] in shown]


def not_finite(job: Job) -> str:
    found = [(name, curve) for name, curve in job.status.metrics._curves().items() if curve.first_broken is not None]
    if not found:
        return ""
    name, curve = min(found, key=lambda each: each[1].first_broken or (0, 0.0))
    others = f" {len(found) - 1} more of the metrics were not finite." if found[1:] else ""
    return f"{short(name)} was {broken(curve)}.{others}"


def short(name: str) -> str:
    """Names most often differ at their ends."""
    return name if len(name) <= 100 else f"{name[:45]}\N{HORIZONTAL ELLIPSIS}{name[-54:]}"


def more_curves(job: Job) -> str:
    return (
        f"and {len(job.status.metrics) - MOST_CURVES} more in run.metrics"
        if len(job.status.metrics) > MOST_CURVES
        else ""
    )


class Row(NamedTuple):
    rank: str
    device: str
    state: str
    speed: str
    memory: str
    gpu: str
    line: str  # of code, where it has stood still for a while


def rows(job: Job) -> list[Row]:
    return [_row(rank, view, job) for rank, view in enumerate(job.status.ranks)]


def _row(rank: int, view: RankStatus, job: Job) -> Row:
    doing, line, memory, gpu = view.state, "", "", ""
    if view.is_running and any(each.is_at_a_prompt for each in job.status.ranks):
        doing = "at a prompt" if view.is_at_a_prompt else "may wait for the prompt"
    elif view.state == "running" and time.monotonic() > view.moved + _WAITING_AFTER:
        collective, place = view.collective(job.status.ranks), places.users(view.stack)
        doing = f"waits in {collective}" if collective else "busy"
        line = "" if place is None else cut(places.source(place), 70)
    if view.heartbeat is not None:
        usage = view.heartbeat.usage
        memory = f"{size(usage.memory)} RAM"
        gpu = "" if usage.gpu_memory is None else f"{size(usage.gpu_memory)} on the GPU"
        gpu += "" if usage.gpu_load is None or not view.is_running else f", {usage.gpu_load}% load"
    device = "CPU" if job.description.gpus is None else f"GPU {job.description.gpus[rank]}"
    return Row(f"rank {rank}", device, doing, _rate(view.rate), memory, gpu, line)


def _rate(rate: float | None) -> str:
    if rate is None:
        return ""
    number = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    return f"{number} step{'' if number == '1' else 's'}/s"


def where(job: Job) -> str:
    allocation = job.status.allocation if job.status.state == "running" else ""
    return f"{job.description.where} ({allocation})" if allocation else job.description.where


def status_text(job: Job) -> str:
    return f"{job.description.title}: {status(job)}, {where(job)}, {duration(job.status.elapsed)}"


def bar_text(bar: Bar) -> str:
    percent = f"{fraction(bar):.0%} " if bar.total else ""
    return f"{bar.label + ': ' if bar.label else ''}{percent}{bar.stats}"


def _curve_texts(job: Job) -> list[str]:
    texts = [
        f"{name} {curve.last:.4g}" + (f" ({broken(curve)})" if broken(curve) else "") for name, curve in curves(job)
    ]
    return [*texts, more_curves(job)] if more_curves(job) else texts


def images_text(job: Job) -> str:
    latest = [f"{short(each.name)} (step {each.step})" for each in job.status.images._latest()]
    more = " and more" if len(latest) > MOST_CURVES else ""
    return f"images: {', '.join(latest[:MOST_CURVES])}{more}" if latest else ""


def _row_text(row: Row) -> str:
    return f"{row.rank}: {', '.join(filter(None, row[2:6]))}"


def text(job: Job) -> str:
    lines = [status_text(job), *map(bar_text, bars(job)), ", ".join(_curve_texts(job))]
    notices = [Speed(job)._warning(), job.status.hang, outcome(job)]
    return "\n".join(filter(None, [*lines, images_text(job), *map(_row_text, rows(job)), *notices]))


def line(job: Job) -> str:
    """For a log, while it runs."""
    open_bars = (bar_text(bar) for bar in bars(job) if not bar.closed)
    ranks = [_row_text(row) for row in rows(job) if row.rank == "rank 0" or row.state != "running"]
    return " | ".join(filter(None, [status_text(job), *open_bars, ", ".join(_curve_texts(job)), *ranks[:4]]))
