"""A sweep's state as HTML. Its size does not grow with the number of trials, apart from thin curves."""

from __future__ import annotations

from collections import Counter
from html import escape

from nbddp._notebook.views import style, sweep_board, sweep_plot
from nbddp._notebook.views.snapshots import moment
from nbddp._notebook.views.sweep_board import Board, Row
from nbddp._run import run_table, standings, value_texts

_COLOURS = {
    "finished": style.GREEN,
    "pruned": style.GREY,
    "NaN": style.AMBER,
    "interrupted": style.AMBER,
    "failed": style.RED,
    "running": style.BLUE,
}
_CELL = "padding: 1px 10px 1px 4px; text-align: left; white-space: nowrap; border: none; vertical-align: top"


def _dot(state: str) -> str:
    return f'<span style="color: {_COLOURS[state]}">&#9679;</span> '


def _best_colour(board: Board) -> str:
    return style.GREEN if board.best is not None and board.best.state == "finished" else style.AMBER


def _progress(board: Board) -> str:
    counts, total = Counter(each.state for each in board.trials), len(board.facts["trials"])
    shares = "".join(
        f'<div style="width: {counts[state] / total:.2%}; background: {colour}"></div>'
        for state, colour in _COLOURS.items()
        if counts[state]
    )
    track = "display: flex; width: 240px; height: 8px; border-radius: 4px; overflow: hidden; background: #8883"
    row = "display: flex; flex-wrap: wrap; align-items: center; column-gap: 14px; margin-top: 4px"
    return f'<div style="{row}"><div style="{track}">{shares}</div><div>{sweep_board.counts(board)}</div></div>'


def _row(board: Board, row: Row, pens: dict[int, sweep_plot.Pen]) -> str:
    standing = row.standing
    swatch = sweep_plot.swatch(pens.get(standing.position)) if pens else ""
    last = " \N{MIDDLE DOT} ".join(run_table.clipped(each, 80) for each in (row.device, row.doing) if each)
    cells = [f"{swatch}{standing.number}", _dot(standing.state) + standing.state, *row.numbers]
    cells += (escape(row.values.get(name, "")) for name in board.varied)
    inner = "".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells)
    inner += f'<td style="{_CELL}; white-space: normal; min-width: {7 * min(22, len(last))}px">{style.muted(last)}</td>'
    look = f"background: {_best_colour(board)}22; font-weight: bold" if standing is board.best else "background: none"
    given = standings.values_of(standing.run)
    whole = value_texts.assignments({name: value_texts.cut(value_texts.whole(given[name]), 200) for name in row.values})
    return f'<tr style="{look}" title="{escape(whole)}">{inner}</tr>'


def _table(board: Board, pens: dict[int, sweep_plot.Pen]) -> str:
    if not board.rows:
        return ""
    names = ["trial", "status", *map(value_texts.brief, (*board.headings, *board.varied)), ""]
    heading = "".join(f'<th style="{_CELL}; font-weight: normal">{style.muted(name)}</th>' for name in names)
    rows = "".join(_row(board, row, pens) for row in board.rows)
    look = "margin: 0; width: auto; table-layout: auto; border-collapse: collapse; font-size: 12px; color: inherit"
    shared = f"All have {value_texts.assignments(board.shared)}." if board.shared else ""
    below = (
        f"<div>{style.muted(each, 'font-size: 12px')}</div>" for each in (sweep_board.left_out(board), shared) if each
    )
    return (
        f'<div style="overflow-x: auto; margin-top: 6px"><table style="{look}">'
        f'<thead style="border-bottom: 1px solid #8884"><tr style="background: none">{heading}</tr></thead>'
        f"<tbody>{rows}</tbody></table></div>{''.join(below)}"
    )


def _failure(failure: sweep_board.Failure) -> str:
    traceback = (
        f'<div style="{style.CODE}; overflow-x: auto">{escape(failure.traceback)}</div>' if failure.traceback else ""
    )
    look = f"margin-top: 6px; padding: 3px 8px; border-left: 3px solid {style.RED}; {style.WRAPPED}"
    return f'<div style="{look}">{escape(failure.heading)}{traceback}</div>'


def html(board: Board) -> str:
    facts, pens = board.facts, sweep_plot.pens(board)
    about = [value_texts.plural(len(facts["trials"]), "trial"), facts["where"], sweep_board.seconds(board)]
    if board.state != "running" and "seconds" in facts:
        about.append(f"ended {moment(facts['started'] + facts['seconds'])}")
    parts = [
        f"<div>{style.dot(board.state)}<b>{escape(facts['title'])}</b> {board.state} ",
        style.muted(" \N{MIDDLE DOT} ".join(["", *filter(None, about)])) + "</div>",
        _progress(board),
        style.notice(board.verdict, style.GREY if board.best is None else _best_colour(board)),
        sweep_plot.html(board, pens),
        _table(board, pens),
        *map(_failure, sweep_board.failures(board)),
        style.notice(board.outcome, style.RED),
        f'<div style="margin-top: 4px; {style.WRAPPED}">{style.muted(sweep_board.how_to_go_on(board))}</div>',
    ]
    return f'<div class="nbddp tex2jax_ignore mathjax_ignore" style="{style.FONT}">{"".join(parts)}</div>'
