"""Where the user's own code is running."""

from __future__ import annotations

import linecache
import re
import sys
import threading
import types
from collections.abc import Iterator

from nbddp._compat import library_files


def frames() -> Iterator[types.FrameType]:
    """Those of the main thread, innermost first. On a GPU, autograd's hooks run in another."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        name = frame.f_code.co_filename
        if not library_files.is_library(name) and not name.startswith(("<frozen", "<string>")):
            yield frame
        frame = frame.f_back


def line() -> tuple[str, int] | None:
    """The innermost one's file and line."""
    return next(((frame.f_code.co_filename, frame.f_lineno) for frame in frames()), None)


def find_line(pattern: re.Pattern[str]) -> tuple[str, int] | None:
    """The file and number of the first line with a match, in the innermost running function that has one."""
    for frame in frames():
        file, numbers = frame.f_code.co_filename, {number for *_, number in frame.f_code.co_lines() if number}
        for number in sorted(numbers):
            if pattern.search(linecache.getline(file, number)):
                return file, number
    return None
