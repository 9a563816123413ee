"""Finds out whether the loop spends its time in a generator or an iterator of its own, which nothing can wrap and time.

Each heartbeat looks at the loop's stack. That is too seldom to time a step, but it tells what a measured time was for.
"""

from __future__ import annotations

import inspect
import os
import sys
import threading
import traceback

_DATA_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")  # its time is measured


class IteratorWatch:
    def __init__(self) -> None:
        self._thread: int | None = None  # the loop's, while it is watched
        self._looks = self._sightings = 0

    def begin(self) -> None:
        """In the loop's thread, once it makes steps."""
        if self._thread is None:
            self._thread, self._looks, self._sightings = threading.get_ident(), 0, 0

    def end(self) -> None:
        self._thread = None

    def look(self) -> float:
        """Look once more, and give the share of the looks that found the loop in an iterator."""
        thread = self._thread
        if thread is not None and thread != threading.get_ident() and (top := sys._current_frames().get(thread)):
            codes = [frame.f_code for frame, _ in traceback.walk_stack(top)]
            is_iterating = any(code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__" for code in codes)
            self._looks += 1
            self._sightings += is_iterating and not any(code.co_filename.endswith(_DATA_LOADER) for code in codes)
        return self._sightings / max(1, self._looks)
