"""Patches to tqdm, in ranks only: a bar that would be drawn on the terminal is reported to the kernel.

The methods are replaced in place, because the user's code and libraries hold the classes already.
"""

from __future__ import annotations

import functools
import io
import itertools
import os
import sys
import threading
import types
from typing import Any

import tqdm.std

from nbddp._protocol import messages
from nbddp._rank import context, imports
from nbddp._rank.link import Link

_FILE = 4  # the place of `file` among tqdm's arguments
_STATS_FORMAT = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"
_COUNT_FORMAT = "{n_fmt}{unit} [{elapsed}, {rate_fmt}{postfix}]"
_DRAWING = ("__init__", "__iter__", "status_printer", "display", "update", "close", "clear", "reset", "colour")


class _Nowhere(io.TextIOBase):
    """The file of a bar that is reported."""

    def write(self, text: str) -> int:
        return len(text)


def install(link: Link) -> None:
    bar_class: Any = tqdm.std.tqdm
    init, display, close = vars(bar_class)["__init__"], bar_class.display, bar_class.close
    numbers = itertools.count()

    def report(bar: Any, *, closed: bool = False) -> None:
        rank = context.current
        if rank is not None and rank.rank == 0 and rank.pid == os.getpid():
            link.show_bar(_describe(bar, closed))

    def patched_init(bar: Any, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("display", None)  # tqdm.notebook's
        file = args[_FILE] if len(args) > _FILE else kwargs.get("file")
        if file is None or file is sys.stderr or file is sys.stdout:
            bar._nbddp_number = next(numbers)
            if len(args) > _FILE:
                args = (*args[:_FILE], _Nowhere(), *args[_FILE + 1 :])
            else:
                kwargs["file"] = _Nowhere()
            kwargs["gui"] = False
            if kwargs.get("disable", False) is None:  # "only on a terminal", and the cell counts as one
                kwargs["disable"] = False
        init.__get__(bar)(*args, **kwargs)

    @functools.wraps(display)
    def patched_display(bar: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(bar, "_nbddp_number"):
            return display(bar, *args, **kwargs)
        report(bar)
        return True

    @functools.wraps(close)
    def patched_close(bar: Any) -> None:
        was_open = hasattr(bar, "_nbddp_number") and not getattr(bar, "disable", True)
        close(bar)
        if was_open:
            report(bar, closed=True)

    bar_class.__init__, bar_class.display, bar_class.close = patched_init, patched_display, patched_close
    bar_class.set_lock(threading.RLock())  # the default one is a semaphore in /dev/shm
    bar_class.monitor_interval = 0
    imports.after_import("tqdm.notebook", functools.partial(_make_plain, "tqdm_notebook"))
    imports.after_import("tqdm.rich", functools.partial(_make_plain, "tqdm_rich"))


def _make_plain(name: str, module: types.ModuleType) -> None:
    """These subclasses draw in ways of their own, which reach nobody from a rank."""
    for method in vars(cls := getattr(module, name)).keys() & _DRAWING:
        delattr(cls, method)


def _describe(bar: Any, closed: bool) -> messages.Bar:
    facts = bar.format_dict
    total = facts["total"] if facts["total"] not in (0, float("inf")) else None
    layout = {"bar_format": _STATS_FORMAT if total else _COUNT_FORMAT, "ncols": None, "prefix": ""}
    stats = bar.format_meter(**{**facts, **layout})
    leave = bar.pos == 0 if bar.leave is None else bool(bar.leave)
    label = str(facts["prefix"] or "").removesuffix(": ")
    return messages.Bar(bar._nbddp_number, label, float(facts["n"]), total and float(total), stats, closed, leave)
