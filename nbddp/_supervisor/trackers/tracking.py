"""The observer behind `log_to`."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbddp._run.images import LoggedImage
from nbddp._run.job import Job
from nbddp._run.metrics import Record
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.trackers.feed import Feed
from nbddp._supervisor.trackers.means import Means, Point
from nbddp._supervisor.trackers.sinks import Place
from nbddp._supervisor.trackers.targets import Target

_LOOK_EVERY = 0.25
_END_WAIT = 5.0  # seconds, for the notebook's own objects
_END_WAIT_BY_NAME = 30.0  # these are imported, opened and closed too


class Tracking(Observer):
    label = "log_to"

    def __init__(
        self,
        job: Job,
        targets: Sequence[Target],
        *,
        apart: bool,
        folder: Callable[[], RunFolder],
        params: Callable[[], Mapping[str, Any]],
        note: Callable[[str], None],
        interrupts: Callable[[], int],
    ) -> None:
        """`folder` makes one if the run has none. `params` gives a trial's, and `interrupts` counts them so far."""
        self._job, self._targets, self._apart = job, targets, apart
        self._folder, self._params, self._note, self._interrupts = folder, params, note, interrupts
        self._means = Means(job.description.size)
        self._feeds: list[Feed] = []
        self._due = 0.0
        self._said_late = self._is_closed = False

    def _start(self) -> None:
        """At the first value, so that a job that logs nothing leaves no empty run in the tracker."""
        if self._feeds:
            return
        folder = self._folder() if any(each.by_name for each in self._targets) else self._job.status.folder
        name = f"{self._job.description.title}-{uuid.uuid4().hex[:6] if folder is None else folder.path.name}"
        run_dir, status = None if folder is None else folder.path, self._job.status
        place = Place(name, run_dir, self._apart, self._params, lambda: status.state == "failed")
        self._feeds = [Feed(target, place) for target in self._targets]
        for feed in self._feeds:
            if feed.place.is_apart and not self._apart and feed.target.kind != "callable":
                self._note(
                    f"Another run is logging to that {feed.target.label} run, so this is one of its own: {name}."
                )

    def attempt(self) -> None:
        self._means.restart()

    def metrics(self, rank: int, logged: list[Record]) -> None:
        if logged:
            self._start()
            self._means.add(rank, logged)

    def image(self, image: LoggedImage) -> None:
        self._start()
        for feed in self._feeds:
            if feed.target.kind != "callable":
                feed.put(image)

    def refresh(self, *, at_once: bool = False) -> None:
        status = self._job.status
        if self._feeds and (now := status.clock()) >= self._due:
            self._give(self._means.final(now, status.ranks))
            self._due = now + max(_LOOK_EVERY, 10 * (status.clock() - now))
            self._report()

    def _give(self, points: list[Point]) -> None:
        for feed in self._feeds:
            for point in points:
                feed.put(point)

    def _report(self, *, is_last: bool = False) -> None:
        for feed in self._feeds:
            for text in feed.news(is_last=is_last):
                self._note(text)
        if self._means.late is not None and not self._said_late:
            self._said_late, (name, step) = True, self._means.late
            self._note(
                f"{name} was logged at step {step} after the trackers had been given that step or a later one, so only "
                "run.metrics has such values. Give each name rising steps."
            )

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed, began, interrupts = True, time.monotonic(), min(1, self._interrupts())
        self._give(self._means.rest())
        for feed in self._feeds:
            feed.end()
        for feed in self._feeds:
            deadline = began + (_END_WAIT_BY_NAME if feed.target.by_name else _END_WAIT)
            while not feed.done.wait(0.05) and time.monotonic() < deadline and self._interrupts() <= interrupts:
                pass
        self._report(is_last=True)
