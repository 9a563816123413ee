"""The files that the program has open for writing.

Between two meetings, the rank that writes may be ahead of the others or behind them. So all ranks stand still while
the program looks at such a file or lists its folder, and each then sees what one process would see at that line.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._rank.auto import mirroring
from nbddp._rank.auto.effects.callers import is_the_program, paths_in
from nbddp._rank.auto.stand_ins import StandIns

_ENDINGS = ("", "-journal", "-wal", "-shm")  # a file's own, and those that SQLite makes beside it

_handles: Counter[str] = Counter()  # by file, and by folder with a final slash. They may outlast a cell.
_is_collecting = False


def install(stand_ins: StandIns) -> None:
    gc.callbacks.append(_note_collection)
    stand_ins.callback(gc.callbacks.remove, _note_collection)
    for name in ("stat", "lstat"):
        stand_ins.function(os, name, functools.partial(_look, includes))
    stand_ins.function(os, "listdir", functools.partial(_look, _holds_one))
    stand_ins.function(os, "scandir", _scan)


def add(path: str) -> Callable[[], None]:
    """All ranks have opened this file. Gives what to call when it has been closed."""
    affected = [os.path.dirname(path) + os.sep, *(path + ending for ending in _ENDINGS)]
    _handles.update(affected)
    return meeting_on_close(*affected)


def includes(file: Any) -> bool:
    return bool(_handles) and any(path in _handles for path in paths_in(file))


def _holds_one(folder: Any) -> bool:
    return bool(_handles) and any(path + os.sep in _handles for path in paths_in(folder))


def meeting_on_close(*affected: str) -> Callable[[], None]:
    return functools.partial(_after_closing, sys.exception(), affected)


@contextlib.contextmanager
def standing_still() -> Iterator[None]:
    mirror = mirroring.current
    assert mirror is not None
    has_met = mirror.roll_call("a look at a file") is not None
    try:
        with mirror.privately():
            yield
    finally:
        if has_met:
            mirror.roll_call("the end of a look at a file")


def _after_closing(handled_at_first: BaseException | None, affected: tuple[str, ...]) -> None:
    """The ranks do not meet on the way out of an error, or at a collector's whim. The file then stays watched."""
    mirror = mirroring.of_the_program()
    if mirror is None or sys.exception() is not handled_at_first or _is_collecting:
        return
    if mirror.roll_call("the closing of a file") is not None:
        _handles.subtract(affected)
        for path in affected:
            if not _handles[path]:
                del _handles[path]


def _note_collection(phase: str, _: Any) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


def _look(is_affected: Callable[[Any], bool], original: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_affected(_path_in(args, kwargs)) or not is_the_program():
        return original(*args, **kwargs)
    with standing_still():
        return original(*args, **kwargs)


def _scan(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _holds_one(_path_in(args, kwargs)) or not is_the_program():
        return original(*args, **kwargs)
    with standing_still(), original(*args, **kwargs) as scanned:
        entries = list(scanned)
        for entry in entries:
            if includes(entry):
                with contextlib.suppress(OSError):
                    entry.stat()  # which it remembers
    return _Scanned(entries)


def _path_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("path", os.curdir)


class _Scanned(contextlib.AbstractContextManager["_Scanned"]):
    """What `os.scandir` gives, read beforehand."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> _Scanned:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close
