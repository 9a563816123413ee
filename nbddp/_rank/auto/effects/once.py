"""Runs an action that all ranks have come to on one of them, and gives its result or its exception to all."""

from __future__ import annotations

import contextlib
import os
import pathlib
import pickle
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from nbddp._rank import context
from nbddp._rank.auto.mirroring import Mirror


class Outcome(NamedTuple):
    value: Any
    is_own: bool  # this rank has run the action
    is_shared: bool  # with the other ranks


class Once:
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self._writers: dict[str, bool] = {}  # by folder, whether this rank writes there

    def run(self, what: str, subject: Any, action: Callable[[], Any], *, path: str | None = None) -> Outcome:
        """No rank goes on before all have come and the action is over, so all see the same files before and after.

        A rank that comes alone, or with a `subject` of its own such as a temporary file, acts for itself. What is
        written at `path` is written once for each file system that the nodes have there.
        """
        mirror = self.mirror
        everyones = mirror.roll_call(what, repr(subject))
        if everyones is None or len(set(everyones)) > 1:
            with mirror.privately():
                return Outcome(action(), True, False)
        value, error = None, None
        with mirror.privately():
            if acts := mirror.rank == 0 if path is None else self._writes_at(path):
                try:
                    value = action()
                except Exception as raised:
                    error = raised
        everyones = mirror.roll_call(f"the end of {what}", (_packed(value), _packed(error))) or []
        if error is not None:
            raise error
        for _, failure in everyones:
            if failure is not None:
                raise pickle.loads(failure)
        return Outcome(value if acts or everyones[0][0] is None else pickle.loads(everyones[0][0]), acts, True)

    def _writes_at(self, path: str) -> bool:
        """Each node's first rank leaves a mark in the folder, and writes unless it sees that of an earlier node."""
        rank = context.current
        assert rank is not None
        if rank.local_world_size == rank.world_size:
            return rank.rank == 0
        if (parent := os.path.dirname(path)) not in self._writers:
            folder = next(each for each in pathlib.Path(path).parents if each.is_dir())
            mark = folder / f".nbddp-node-{secrets.token_hex(8)}"
            with contextlib.suppress(OSError):  # the action will say why
                if rank.local_rank == 0:
                    mark.touch()
            marks = self.mirror.gather("a file's writing", str(mark))
            self._writers[parent] = rank.local_rank == 0 and not any(map(os.path.exists, marks[: rank.rank]))
            self.mirror.meet("a file's writing")
            mark.unlink(missing_ok=True)
        return self._writers[parent]


def _packed(obj: Any) -> bytes | None:
    """None for what stays with the rank that has it, such as an open file."""
    try:
        return None if obj is None else pickle.dumps(obj)
    except Exception:
        return pickle.dumps(RuntimeError(f"{type(obj).__name__}: {obj}")) if isinstance(obj, Exception) else None
