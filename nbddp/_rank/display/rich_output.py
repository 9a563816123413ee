"""`display`, figures, a cell's last value and IPython's magics, in a rank. IPython is imported on first need."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

import torch

from nbddp._protocol import messages
from nbddp._rank import imports
from nbddp._rank.display import publishing
from nbddp._rank.link import Link
from nbddp._transfer.state import code

_DISPLAY_FUNCTIONS = ("display", "publish_display_data", "clear_output")
_SHELL_WORDS = frozenset(["get_ipython", "MachineShell"])
_JUST_REPR = (bool, int, float, str, torch.Tensor, torch.Size)


def install(link: Link, *, shows: bool) -> None:
    publishing.link, publishing.showing = link, shows
    vars(builtins).update(get_ipython=_shell, display=_display)
    imports.after_import("IPython.core.display", _need_the_shell)
    imports.after_import("matplotlib", _draw_for_the_notebook)


def start_shell_for(*parts: types.CodeType | None) -> None:
    """If this code has magics or `!` lines. An interrupt during IPython's import would break it for later cells."""
    if any(not _SHELL_WORDS.isdisjoint(code.uses(part).words) for part in parts if part is not None):
        _shell()


def show_result(value: Any) -> None:
    if value is None or not publishing.showing:
        return
    if type(value) in _JUST_REPR:
        publishing.show(messages.Show({"text/plain": repr(value)}, action="result"))
        return
    data, metadata = _shell().display_formatter.format(value)
    if data:
        publishing.show(messages.Show(data, metadata, action="result"))


def show_figures() -> None:
    """As at the end of any cell."""
    if (figures := sys.modules.get("nbddp._rank.display.figures")) is not None:
        figures.show()


def _shell() -> Any:
    from nbddp._rank.display import rank_shell

    return rank_shell.get()


def _display(*args: Any, **kwargs: Any) -> Any:
    from IPython.display import display

    return display(*args, **kwargs)


def _need_the_shell(display: types.ModuleType) -> None:
    """A patch to IPython: with no shell these print a repr, and a shell costs too much to make unasked."""
    functions = sys.modules.get("IPython.core.display_functions", display)  # their home from IPython 8 on
    for name in _DISPLAY_FUNCTIONS:
        original = getattr(functions, name)

        @functools.wraps(original)
        def with_shell(*args: Any, _original: Any = original, **kwargs: Any) -> Any:
            _shell()
            return _original(*args, **kwargs)

        for holder in (functions, display, sys.modules.get("IPython.display")):
            if holder is not None and vars(holder).get(name) is original:
                setattr(holder, name, with_shell)


def _draw_for_the_notebook(matplotlib: types.ModuleType) -> None:
    matplotlib.rcParams["backend"] = "module://nbddp._rank.display.figures"
