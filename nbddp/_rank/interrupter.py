"""Raises KeyboardInterrupt in the job when the kernel asks, but never inside an optimizer's step."""

from __future__ import annotations

import contextlib
import signal
import threading
import types
from collections.abc import Iterator

_AGAIN_AFTER = 0.002
_BOOKKEEPING = (__name__, "nbddp._protocol.channel", "nbddp._rank.reclaiming")


class Interrupter:
    def __init__(self) -> None:
        self._in_job = False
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
        if not self._wanted or not self._in_job:
            return
        if _is_at_the_jobs_edge(frame) or _is_uninterruptible(frame):
            threading.Timer(_AGAIN_AFTER, self._signal).start()
            return
        self._wanted, self.struck = False, True
        raise KeyboardInterrupt


def _is_at_the_jobs_edge(frame: types.FrameType | None) -> bool:
    """An exception on the way into or out of the job's `with` block would skip the block's clean-up."""
    if frame is not None and frame.f_code.co_qualname.startswith("_GeneratorContextManager.__e"):
        return frame.f_back is not None and frame.f_back.f_globals.get("__package__") == __package__
    return frame is not None and frame.f_code.co_qualname == "Loop.job"


def _is_uninterruptible(frame: types.FrameType | None) -> bool:
    """In an optimizer's step, in the middle of a message or of pruning, or in a finalizer, which would swallow it."""
    while frame is not None:
        name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
        in_step = module == "torch.optim.optimizer" and name.startswith("Optimizer.profile_hook_step.")
        if in_step or name.endswith(".__del__") or module in _BOOKKEEPING:
            return True
        frame = frame.f_back
    return False
