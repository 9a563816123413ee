"""The kernel's handle on one node's agent. A thread starts the agent, and then sorts what it says."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from nbddp._cluster.base import Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes import frames, handshake
from nbddp._cluster.nodes.byte_streams import Transport
from nbddp._cluster.nodes.spool import Spool
from nbddp._cluster.nodes.stream import Stream
from nbddp._compat.debug_log import log
from nbddp._transfer.memory.segment import Segment

numbers = itertools.count()  # of groups, questions and claims

Listener = Callable[[object, Segment | None], None]


class Loss(NamedTuple):
    """How a node's stream has ended."""

    silent_for: float | None  # seconds, unless it was closed
    last_words: str
    had_started: bool


class NodeLost(ConnectionError):
    """Its text says why, and goes on from "was lost:"."""


class Node:
    info: wire.NodeInfo  # once `ready` is done

    def __init__(
        self,
        name: str,
        transport: Transport,
        explain: Callable[[Node, Loss], str],
        *,
        timeout: float | None,
        spool: Spool | None = None,
        on_sigterm: Callable[[Node], object] | None = None,
    ) -> None:
        """Start the agent, without waiting.

        explain: words for a loss. It is called in this node's thread, and may take a while.
        timeout: seconds of silence after which both ends give up. None for a transport that watches over itself.
        on_sigterm: with this the agent and its ranks outlast a SIGTERM, and it is called instead.
        """
        self.name = name
        self.ready: Future[None] = Future()
        self.has_answered = False  # the transport has got as far as a Python
        self.lost: NodeLost | None = None
        self.clock_error = 0.0  # which rank failed first is told by the nodes' clocks
        self.gpus: list[str] | None = None  # once they are known
        self._transport, self._explain, self._on_sigterm = transport, explain, on_sigterm
        self._greeting = wire.Greet(timeout, spool.path if spool else None, on_sigterm is not None)
        self._reader = frames.FrameReader(transport.reading, lambda: not self.stream.has_ended)
        self.stream: Stream = Stream(self._reader, transport.writing)
        self.stream.spool = spool
        self._lock = threading.Lock()
        self._closed_for: str | None = None
        self._listeners: dict[int, Listener] = {}
        self._questions: dict[int, Future[Any]] = {}
        threading.Thread(target=self._live, name="nbddp-node", daemon=True).start()

    @property
    def is_up(self) -> bool:
        """Or still starting."""
        return not self.stream.has_ended

    def listen(self, group: int, listener: Listener | None) -> None:
        """Have a group's news passed on, and at last a `NodeLost`, if it comes to that. None ends it."""
        with self._lock:
            if listener is None:
                self._listeners.pop(group, None)
            elif self.lost is not None:
                listener(self.lost, None)
            else:
                self._listeners[group] = listener

    def ask(self, question: object, fd: int | None = None) -> Future[Any]:
        answer, number = Future[Any](), next(numbers)
        with self._lock:
            if self.lost is not None:
                answer.set_exception(self.lost)
                return answer
            self._questions[number] = answer
        self.stream.send(wire.Question(number, question), fd, lane=number)
        return answer

    def last_words(self) -> str:
        return self._transport.last_words()

    def close(self, why: str = "the connection to its node was closed.") -> None:
        self._closed_for = self._closed_for or why
        self.stream.close()
        self._transport.close()

    def _live(self) -> None:
        try:
            handshake.shake(self.name, self._reader, self._transport.writing, self._note_answer)
        except Exception as refusal:
            os.close(self._transport.writing)
            error = refusal
        else:
            self.ask(self._greeting).add_done_callback(self._take_info)
            error = self.stream.serve(self._hear)
        self.stream.close()
        self._end(error)

    def _note_answer(self) -> None:
        self.has_answered = True

    def _take_info(self, answer: Future[wire.NodeInfo]) -> None:
        if answer.exception() is not None:
            return self.stream.close()
        self.info, asked_at = answer.result(), time.time()
        self.stream.writes_to_spool = self.info.sees_spool
        if self.stream.spool is not None and not self.info.sees_spool:
            self.stream.spool.remove()
        self._reader.patience = self._greeting.timeout

        def take_time(clock: Future[float]) -> None:
            if clock.exception() is None:
                self.clock_error = clock.result() - (asked_at + time.time()) / 2
                self.ready.set_result(None)

        self.ask(wire.ReadClock()).add_done_callback(take_time)

    def _hear(self, message: object, segment: Segment | None) -> None:
        match message:
            case wire.News(group, content) if (listener := self._listeners.get(group)) is not None:
                listener(content, segment)
            case wire.Answer(number, value, None):
                self._questions.pop(number).set_result(value if segment is None else segment)
            case wire.Answer(number, _, error):
                self._questions.pop(number).set_exception(error)
            case wire.Terminating() if self._on_sigterm is not None:
                self._on_sigterm(self)

    def _end(self, error: Exception) -> None:
        why = self._closed_for or "the connection to its node has ended."
        try:
            if isinstance(error, StartError):
                why = str(error)
            elif not isinstance(error, (EOFError, BrokenPipeError, frames.Silence)):
                why = f"nbddp's stream to {self.name} failed: {type(error).__name__}: {error}"
            elif self._closed_for is None:
                silent_for = self._greeting.timeout if isinstance(error, frames.Silence) else None
                why = self._explain(self, Loss(silent_for, self._transport.last_words(), self.ready.done()))
        finally:
            log.debug("the node %s is gone: %s", self.name, why)
            self._transport.close()
            os.close(self._transport.reading)
            if self.stream.spool is not None:
                self.stream.spool.remove()
            with self._lock:
                self.lost = NodeLost(why)
                listeners, self._listeners = self._listeners, {}
                questions, self._questions = self._questions, {}
            if not self.ready.done():
                self.ready.set_exception(StartError(why))
            for listener in listeners.values():
                listener(self.lost, None)
            for answer in questions.values():
                answer.set_exception(NodeLost(why))


def results(futures: Sequence[Future[Any]], waiting: Waiting = lambda _: None, why: str | None = None) -> list[Any]:
    """Wait for all, in a way that an interrupt can end. The first error is raised as soon as there is one."""
    while (found := wait(futures, 0.05, "FIRST_EXCEPTION")).not_done:
        for done in found.done:
            done.result()
        waiting(why)
    return [each.result() for each in futures]


def gpus_of(nodes: Sequence[Node], waiting: Waiting = lambda _: None) -> list[list[str]]:
    """Those that torch can use on each."""
    unknown = [node for node in nodes if node.gpus is None]
    for node, gpus in zip(unknown, results([node.ask(wire.ListGpus()) for node in unknown], waiting), strict=True):
        node.gpus = gpus
    return [node.gpus or [] for node in nodes]
