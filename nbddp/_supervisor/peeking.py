"""Takes other threads' requests for the weights of a job that goes on, and asks rank 0 for them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from nbddp._protocol import messages
from nbddp._run.result import Result
from nbddp._storage import checkpoint_files
from nbddp._storage.shard_folders import Place
from nbddp._supervisor.rank_group import RankGroup, Reply
from nbddp._transfer.memory.segment import Segment


class Peeks:
    """`request` is for any thread, and the rest for the supervisor's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Future[Segment | None]] = deque()
        self._is_over = False
        self._asked: RankGroup | None = None  # for the first that waits; after a restart it is another group

    def request(self) -> Future[Segment | None]:
        future: Future[Segment | None] = Future()
        with self._lock:
            if self._is_over:
                future.set_result(None)
            else:
                self._waiting.append(future)
        return future

    def ask(self, group: RankGroup) -> None:
        """Once the ranks have been sent their job."""
        if self._waiting and self._asked is not group and 0 in group.ranks.alive:
            self._asked = group
            group.send(messages.Peek(), [0])

    def answer(self, reply: Reply[messages.Peeked], new_place: Callable[[str], Place]) -> None:
        if reply.message.needs_all and self._asked is not None:
            try:
                return self._asked.send(messages.Peek(tuple(new_place("scratch"))))
            except OSError as error:
                reply.message.why_not = str(error)
        self._asked = None
        if self._waiting and (future := self._waiting.popleft()).set_running_or_notify_cancel():
            if reply.message.why_not is None:
                return future.set_result(reply.memory)
            future.set_exception(RuntimeError(f"The weights cannot be had now: {reply.message.why_not.rstrip('.')}."))
        if reply.segment is not None:
            reply.segment.close()

    def end(self) -> None:
        with self._lock:
            self._is_over = True
        while self._waiting:
            if (future := self._waiting.popleft()).set_running_or_notify_cancel():
                future.set_result(None)


def result_of(segment: Segment) -> Result:
    """The weights in what `Supervisor.peek` gave. They are mapped, not copied, and outlast the segment's closing."""
    os.lseek(segment.fd, 0, os.SEEK_SET)  # on macOS, opening the path below shares this position
    content = checkpoint_files.load(f"/dev/fd/{segment.fd}", Path("The copy of the weights"), checks_pieces=False)
    checkpoint_files.hold_pieces(content)
    facts = content[checkpoint_files.OWN_KEY]
    return Result(weights={name: content[name] for name in facts["models"]}, trained=facts["trained"])
