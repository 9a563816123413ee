"""What a failed launch leaves for the debugger: the rank's frames, with copies of their variables."""

from __future__ import annotations

import types
from typing import Any

from nbddp._protocol import messages
from nbddp._run import tracebacks
from nbddp._run.run import last_run
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable


class _NotCopied:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return f"<not copied from the rank: {self._text}>"


class PostMortem:
    """The variables load only if someone debugs, since loading may import libraries."""

    def __init__(
        self, rank: int, error: messages.RemoteError, found: messages.Locals, segment: Segment, table: ObjectTable
    ) -> None:
        self.rank = rank
        self._frames, self._found = error.frames, found.frames
        self._content = segment.map() if segment.size else memoryview(b"")  # unlike the segment, it takes no descriptor
        self._table = table.only_code()

    def traceback(self) -> types.TracebackType | None:
        with Segment() as segment:
            segment.write(len(self._content), [self._content])
            spans = {each for frame in self._found for each in frame.values()}
            loaded = {span: self._load(segment, span) for span in spans}
        variables = [{name: loaded[span] for name, span in frame.items()} for frame in self._found]
        return tracebacks.from_frames(self._frames, variables)

    def _load(self, segment: Segment, span: messages.Span | str) -> Any:
        if isinstance(span, str):
            return _NotCopied(span)
        try:
            return delta.unpack(self._table, segment, span, copy=True).value
        except Exception as error:
            return _NotCopied(f"{type(error).__name__}: {error}")


def offer(post_mortem: PostMortem) -> None:
    """To `%ddp debug`, until another run begins."""
    if (run := last_run()) is not None:
        run._job.post_mortem = post_mortem


def latest() -> PostMortem | None:
    if (run := last_run()) is None:
        return None
    if run._job.post_mortem is None:
        run._job.control.offer_the_debugger()
    found: PostMortem | None = run._job.post_mortem
    return found
