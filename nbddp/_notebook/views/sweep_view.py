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
from nbddp._notebook.lab import tap
from nbddp._notebook.lab.controls import Controls
from nbddp._notebook.views import style, sweep_board, sweep_page
from nbddp._notebook.views.snapshots import FRESH_FOR, Snapshot

_EVERY, _TEXT_EVERY = 0.5, 5.0  # seconds
_SHARE = 0.05  # the most of its time that the kernel spends on drawing


def choose(mode: str) -> Callable[[FolderSweep], SweepView]:
    return functools.partial(SweepView, "text" if mode != "none" and not shell.has_front_end() else mode)


class SweepView:
    def __init__(self, mode: str, sweep: FolderSweep) -> None:
        self.shown_in = shell.current().execution_count if shell.has_front_end() else None
        self._mode, self._sweep = mode, sweep
        self._cell = shell.Cell()
        self._id, self._is_drawn = uuid.uuid4().hex, False
        self._controls = Controls(self._cell, self._id)
        self._pause = 0.0  # seconds between two drawings
        self._said: set[str] = set()
        self._drawing = threading.Lock()
        self._is_closed = False
        tap.keep(self._cell)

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
        self._pause = every = _TEXT_EVERY if self._mode in ("text", "none") else _EVERY
        try:
            while not self._sweep.is_over_within(self._pause):
                began = time.thread_time()
                self._draw()
                self._pause = max(every, (time.thread_time() - began) / _SHARE)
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

    def _show(self, board: sweep_board.Board) -> None:
        is_running = board.state == "running"
        snapshot = Snapshot(self._id, str(self._sweep.path), is_sweep=True, fresh_for=FRESH_FOR + 2 * self._pause)
        make = snapshot.bundle if is_running else style.bundle
        self._cell.display(make(sweep_page.html(board), sweep_board.text(board)), self._id, update=self._is_drawn)
        self._is_drawn = True
        self._controls.show(is_running=is_running)

    def _publish(self, is_last: bool) -> None:
        if self._mode != "none":
            board = sweep_board.read(self._sweep)
        if self._mode == "text":
            self._say(sweep_board.text(board) if is_last else sweep_board.line(board))
        elif self._mode != "none":
            self._show(board)
        for note in self._sweep.facts.get("notes", ()):
            self.note(str(note))
        for run in self._sweep.runs():
            for note in control_of(run).new_notes():
                self.note(note)
