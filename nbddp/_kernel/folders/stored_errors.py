"""A failed run's exception, made again from its folder. Nothing is imported or unpickled for that."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from nbddp._compat import cell_files
from nbddp._kernel.folders import reading
from nbddp._protocol import messages
from nbddp._run import tracebacks
from nbddp._run.errors import WorkerError
from nbddp._storage import files
from nbddp._storage.folder import RunFolder


def error_of(folder: RunFolder, facts: reading.Facts) -> BaseException:
    stored = files.read_json(folder.result.error) if facts.get("error") else {}
    rank = stored.get("rank")
    if not stored and facts.get("unstored"):
        return OSError(reading.ending(facts)[1])
    if "raised" not in stored:
        why = stored.get("text") or reading.ending(facts)[1] or f"The run failed. {folder.errors} has the traceback."
        return WorkerError(why, rank)
    cell_files.take(stored.get("cells", {}))
    error = _revive(stored["raised"], rank)
    if rank is not None:
        error.add_note(f"Raised on rank {rank} of {stored['ranks']}, in the run at {folder.path}.")
    return error


def _revive(raised: dict[str, Any], rank: int | None) -> BaseException:
    name, text = raised["type_name"], raised["text"]
    error = _of_own_type(vars(sys.modules.get(raised["module"], object)).get(name), text)
    if error is None:
        error = WorkerError(f"{'The run' if rank is None else f'rank {rank}'} raised {name}: {text}", rank)
    for note in raised.get("notes", ()):
        error.add_note(note)
    if raised.get("cause"):
        error.__context__ = _revive(raised["cause"], rank)
        if raised["explicit_cause"]:
            error.__cause__ = error.__context__
    return error.with_traceback(tracebacks.from_frames([messages.Frame(**each) for each in raised.get("frames", ())]))


def _of_own_type(cls: Any, text: str) -> BaseException | None:
    """Its constructor is not called. A subclass gives the same text, and is caught as the original."""
    if isinstance(cls, type) and issubclass(cls, Exception):
        with contextlib.suppress(TypeError):
            is_plain = cls.__str__ is BaseException.__str__
            own: Any = (
                cls
                if is_plain
                else type(cls.__name__, (cls,), {"__str__": lambda _: text, "__module__": cls.__module__})
            )
            base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
            error: BaseException = base.__new__(own)
            error.args = (text,)
            return error
    return None
