"""Raises KeyboardInterrupt in the job when the kernel asks, but never inside an optimizer's step."""

from __future__ import annotations

import contextlib
import signal
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from nbddp._compat import library_files

_AGAIN_AFTER = 0.002


class Interrupter:
    def __init__(self, around_the_job: types.CodeType, bookkeeping: Iterable[types.ModuleType]) -> None:
        """No interrupt lands in the code of the job's `with` block, or below any code of these modules."""
        self._around_the_job = around_the_job
        self._bookkeeping = {__name__, *(module.__name__ for module in bookkeeping)}
        self._in_job = False
        self.on_outside_signal: Callable[[], object] = tuple  # for a SIGINT that the supervisor has not asked for
        self.reset()

    def reset(self) -> None:
        self._wanted = self.asked = self.struck = False

    @contextlib.contextmanager
    def job(self) -> Iterator[None]:
        """Outside this block an interrupt waits, so that none lands in nbddp's own bookkeeping."""
        signal.signal(signal.SIGINT, self._on_signal)  # anew, since the last job may have set its own
        try:
            self._in_job = True
            self._signal()
            yield
        finally:
            self._in_job = False

    def interrupt(self) -> None:
        """Any thread may call. A real signal also cuts a sleep short."""
        self._wanted = self.asked = True
        self._signal()

    def _signal(self) -> None:
        if self._wanted and self._in_job:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _on_signal(self, _: int, frame: types.FrameType | None) -> None:
        if not self.asked:
            self.on_outside_signal()
        if not self._wanted or not self._in_job:
            return
        if self._is_at_the_jobs_edge(frame) or self._is_uninterruptible(frame):
            threading.Timer(_AGAIN_AFTER, self._signal).start()
            return
        self.strike()

    def strike(self) -> NoReturn:
        """For the job's thread."""
        self._wanted, self.struck = False, True
        raise KeyboardInterrupt

    def _is_at_the_jobs_edge(self, frame: types.FrameType | None) -> bool:
        """An exception on the way into or out of the job's `with` block would skip the block's clean-up."""
        if frame is not None and frame.f_globals is vars(contextlib):
            return frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(library_files.PACKAGE)
        return frame is not None and frame.f_code is self._around_the_job

    def _is_uninterruptible(self, frame: types.FrameType | None) -> bool:
        """In an optimizer's step, in the middle of a message or of pruning, or in a finalizer, which swallows it."""
        return is_in_a_step(frame) or any(
            each.f_code.co_name == "__del__" or each.f_globals.get("__name__") in self._bookkeeping
            for each in _outwards(frame)
        )


def is_in_a_step(frame: types.FrameType | None) -> bool:
    return steps_on_stack(frame) > 0


def steps_on_stack(frame: types.FrameType | None) -> int:
    """Torch wraps every optimizer's `step` in this function."""
    return sum(
        each.f_globals.get("__name__") == "torch.optim.optimizer"
        and each.f_code.co_qualname.startswith("Optimizer.profile_hook_step.")
        for each in _outwards(frame)
    )


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
