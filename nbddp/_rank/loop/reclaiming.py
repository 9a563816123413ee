"""Frees the device memory that a job has dropped and nbddp still holds, so that a rank needs no more than a script.

nbddp holds it in the table of objects, in the cycle between a model and its wrapper, and for `run.all_weights`.
"""

from __future__ import annotations

import contextlib
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbddp._devices import accelerator
from nbddp._rank.loop.models import Models
from nbddp._transfer.table.pruning import Pruner

_collect = gc.collect  # Python's own, before patch_torch replaces it


class Reclaimer:
    def __init__(self, models: Models) -> None:
        self.has_let_go = False  # of a model, in the last job
        self._models = models
        self._job: tuple[int, int] | None = None  # its process and its thread
        self._prune: Callable[[], None] = lambda: None
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def during(self, pruner: Pruner, after_pruning: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Around a job."""

        def prune() -> None:
            self.has_let_go |= pruner.prune()
            after_pruning()

        self.has_let_go = False
        if accelerator.current() != accelerator.CPU:
            self._job, self._prune = (os.getpid(), threading.get_ident()), prune
        try:
            yield
        finally:
            self._job, self._prune = None, lambda: None
            self._seen.clear()
            self._models.hold()
            with contextlib.suppress(RuntimeError):  # a broken device, which the job's own error reports
                pruner.put_back_survivors()

    def _is_due(self, once_for: Any) -> bool:
        if self._job is None or id(once_for) in self._seen or self._job != (os.getpid(), threading.get_ident()):
            return False
        if once_for is not None:
            self._seen[id(once_for)] = once_for
        return not accelerator.is_capturing(accelerator.current())

    def prune(self, *, once_for: Any = None) -> None:
        if self._is_due(once_for):
            self._prune()

    def reclaim(self, *, once_for: Any = None) -> int:
        """Gives the number of objects that the garbage collector found."""
        if not self._is_due(once_for):
            return 0
        self._prune()
        found = _collect()
        return found + _collect() if self._models.retire_dropped() else found
