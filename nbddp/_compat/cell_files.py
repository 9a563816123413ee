"""Which cell a piece of code is from, in every IPython from 7 on. Asking never imports IPython."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_numbers: dict[str, int] = {}  # of %%ddp cells, by file name
_labels: dict[str, str] = {}  # of another kernel's cells


def note(filename: str, number: int) -> None:
    _numbers[filename] = number


def source(filename: str) -> list[str] | None:
    """The text of a cell, which is in no file."""
    entry: Any = linecache.cache.get(filename)
    if entry is not None and len(entry) == 4 and entry[1] is None:
        return list(entry[2])
    entry = getattr(linecache, "_ipython_cache", {}).get(filename)  # IPython 7 gives its entries a time
    return None if entry is None else list(entry[2])


def label(filename: str) -> str | None:
    """As in "Cell In[7]"."""
    if filename in _labels:
        return _labels[filename]
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(filename) or ()) or None
    number = _numbers.get(filename)
    if number is None and (found := re.match(r"<ipython-input-(\d+)-", filename)):
        number = int(found[1])
    elif number is None and (lines := source(filename)) is not None:
        inputs = [each.strip() for each in shell.history_manager.input_hist_parsed]
        number = max((at for at, each in enumerate(inputs) if each == "".join(lines).strip()), default=None)
    return None if number is None else f"Cell In[{number}]"


def remember(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def export(filenames: Iterable[str] | None = None) -> dict[str, tuple[str | None, list[str]]]:
    """The labels and texts of these cells, or of all, for a process that does not have them."""
    names = list(linecache.cache) if filenames is None else filenames
    return {name: (label(name), lines) for name in names if (lines := source(name)) is not None}


def take(cells: Mapping[str, Sequence[Any]]) -> None:
    """What `export` gave."""
    for filename, (name, lines) in cells.items():
        if filename not in linecache.cache and not os.path.exists(filename):
            remember(filename, list(map(str, lines)))
            _labels.update({filename: str(name)} if name else {})
