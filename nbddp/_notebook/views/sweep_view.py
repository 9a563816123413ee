"""A sweep's live view. A thread draws it, so that the trials never wait for it."""

from __future__ import annotations

import functools
import sys
import threading
import time
import uuid
from collections.abc import Callable

from nbddp._compat import interruptible
from nbddp._kernel.folders.folder_sweep import FolderSweep, control_of
from nbddp._notebook import shell
from nbddp._notebook.views import style, sweep_board, sweep_page

_EVERY, _TEXT_EVERY = 0.5, 5.0  # seconds
_SHARE = 0.05  # the most of its time that the kernel spends on drawing


def choose(mode: str) -> Callable[[FolderSweep], SweepView]:
    return functools.partial(SweepView, "text" if mode != "none" and not shell.has_front_end() else mode)


class SweepView:
    def __init__(self, mode: str, sweep: FolderSweep) -> None:
        self.shown_in = shell.current().execution_count if shell.has_front_end() else None
        self._mode, self._sweep = mode, sweep
        self._cell = shell.Cell()
        self._id: str | None = None
        self._said: set[str] = set()
        self._drawing = threading.Lock()
        self._is_closed = False

    def note(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(f"nbddp: {text}")

    def _say(self, text: str) -> None:
        self._cell.write("stderr", f"{text}\n")
        sys.stderr.flush()

    def start(self) -> None:
        self._draw()  # the output must exist before the cell ends
        interruptible.Task("nbddp-view").start(self._follow)

    def _follow(self) -> None:
        pause = every = _TEXT_EVERY if self._mode in ("text", "none") else _EVERY
        try:
            while not self._sweep.is_over_within(pause):
                began = time.thread_time()
                self._draw()
                pause = max(every, (time.thread_time() - began) / _SHARE)
        except Exception as error:
            self._switch_off(error)
        self.close()

    def _switch_off(self, error: Exception) -> None:
        self._is_closed = True
        self.note(f"The display failed ({type(error).__name__}: {error}), so it is off. The sweep goes on.")

    def close(self) -> None:
        """Once the sweep is over."""
        self._draw(is_last=True)

    def _draw(self, *, is_last: bool = False) -> None:
        with self._drawing:
            if self._is_closed:
                return
            self._is_closed = is_last
            try:
                self._publish(is_last)
            except Exception as error:
                self._switch_off(error)

    def _publish(self, is_last: bool) -> None:
        if self._mode != "none":
            board = sweep_board.read(self._sweep)
        if self._mode == "text":
            self._say(sweep_board.text(board) if is_last else sweep_board.line(board))
        elif self._mode != "none":
            from IPython.display import publish_display_data

            bundle = style.bundle(sweep_page.html(board), sweep_board.text(board))
            is_update, self._id = self._id is not None, self._id or uuid.uuid4().hex
            with self._cell.publishing():
                publish_display_data(bundle, transient={"display_id": self._id}, update=is_update)
        for note in self._sweep.facts.get("notes", ()):
            self.note(str(note))
        for run in self._sweep.runs():
            for note in control_of(run).new_notes():
                self.note(note)
