"""One job's way to one tracker: a queue and a thread, so that the supervisor never waits for the tracker."""

from __future__ import annotations

import contextlib
import contextvars
import queue
import threading
import time
from collections.abc import Iterator

from nbddp._compat.debug_log import log
from nbddp._run.images import LoggedImage
from nbddp._supervisor.trackers import sinks
from nbddp._supervisor.trackers.means import Point
from nbddp._supervisor.trackers.targets import Target

MOST_WAITING = 100_000  # steps and images
_SLOW = 30.0  # seconds behind

_sharing = threading.Lock()
_feeds: list[Feed] = []  # of all jobs in this process, while their threads run


class Feed:
    def __init__(self, target: Target, place: sinks.Place) -> None:
        self.target = target
        self.done = threading.Event()
        self._items: queue.SimpleQueue[tuple[float, Point | LoggedImage] | None] = queue.SimpleQueue()
        self._at_work_on: float | None = None  # when that item was queued
        self._problems: dict[str, str] = {}  # the first of each kind
        self._said: set[str] = set()
        self._takes_more = True
        with _sharing:
            others = [each for each in _feeds if not target.by_name and each.target.given is target.given]
            self._turn: threading.Lock = others[0]._turn if others else threading.Lock()
            self.place: sinks.Place = place._replace(
                is_apart=place.is_apart or any(each._takes_more and not each.place.is_apart for each in others)
            )
            _feeds.append(self)
        run = contextvars.copy_context().run  # so that what a callable prints goes to the job's cell
        threading.Thread(target=run, args=(self._work,), name="nbddp-tracker", daemon=True).start()

    def put(self, item: Point | LoggedImage) -> None:
        if self._items.qsize() >= MOST_WAITING:
            self._problems.setdefault("full", f"is {MOST_WAITING:,} steps behind, so it gets no later ones")
            self.end()
        if self._takes_more and not self.done.is_set():
            self._items.put((time.monotonic(), item))

    def end(self) -> None:
        if self._takes_more:
            self._takes_more = False
            self._items.put(None)

    def news(self, *, is_last: bool = False) -> list[str]:
        """What the user has not been told yet."""
        since = self._at_work_on
        if not self.done.is_set() and (is_last or (since is not None and time.monotonic() > since + _SLOW)):
            self._problems.setdefault("slow", "is slow, and gets the rest later, for as long as this process lives")
        new = {kind: text for kind, text in self._problems.copy().items() if kind not in self._said}
        self._said.update(new)
        return [f"{self.target.label} {text}. The run is not affected." for text in new.values()]

    def _work(self) -> None:
        try:
            with self._reporting("could not be opened"):
                self._at_work_on = time.monotonic()
                self._pass_on(sinks.open_sink(self.target, self.place, self._turn))
        finally:
            with _sharing:
                _feeds.remove(self)
            self.done.set()

    def _pass_on(self, sink: sinks.Sink) -> None:
        while (queued := self._items.get()) is not None:
            self._at_work_on, item = queued
            with self._reporting("failed, and misses each step at which it does"):
                sink.values(item) if isinstance(item, Point) else sink.image(item)
                if self._items.empty():
                    sink.flush()
            self._at_work_on = None
        with self._reporting("failed at the end"), contextlib.closing(sink):
            sink.flush()

    @contextlib.contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            log.debug("%s %s", self.target.label, what, exc_info=error)
            self._problems.setdefault("error", f"{what} ({type(error).__name__}: {error})")
