"""What one rank is doing, as its heartbeats tell: how fast it goes, and where it is."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nbddp._protocol import messages
from nbddp._run import places

_RATE_WINDOW = 3.0
_MOST_STEP_TIMES = 128


@dataclass
class RankStatus:
    clock: Callable[[], float]
    state: str = "starting"  # then "running", and at last as in `messages.Done`, or "died" or "ended"
    heartbeat: messages.Heartbeat | None = None
    stack: list[messages.Place] = field(default_factory=list)
    heard: float = 0.0
    moved: float = 0.0
    dump: str = ""  # by faulthandler, while it holds the GIL or once it has crashed
    inspection: messages.Inspection | None = None  # since its counts last changed
    inspected: float = -math.inf
    is_unaveraged: bool = False  # see `messages.LastStep`
    step_checked: float = -math.inf
    is_at_a_prompt: bool = False
    rate: float | None = None  # iterations a second
    step_times: tuple[messages.StepTime, ...] = ()  # the latest; replaced whole, since other threads read it
    _counts: deque[tuple[float, int]] = field(default_factory=deque)
    _beats: deque[float] = field(default_factory=lambda: deque(maxlen=3))  # when the latest heartbeats came
    _first: tuple[float, int] | None = None
    _is_past_dump: bool = False
    _is_aborted: bool = False

    def __post_init__(self) -> None:
        self.heard = self.moved = self.clock()

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def awaits_all(self) -> bool:
        """At the start of `save`, `restore` or `main_first`, which no rank leaves before all have come."""
        return self.state == "running" and self.heartbeat is not None and self.heartbeat.awaits_all

    @property
    def meetings(self) -> int:
        """How many such starts it has come to."""
        return 0 if self.heartbeat is None else self.heartbeat.meetings

    def has_run_since(self, moment: float) -> bool:
        """One heartbeat proves nothing: a rank that was held up may have made it long before it came."""
        return len(self._beats) == self._beats.maxlen and self._beats[0] > moment

    def hear(self, heartbeat: messages.Heartbeat) -> None:
        old, now = self.heartbeat, self.clock()
        self._beats.append(now)
        if old is None or _counts(old) != _counts(heartbeat):
            self.moved, self.inspection, self.inspected = now, None, -math.inf
            self._count(now, heartbeat.iterations)
        elif self._counts and now - self._counts[-1][0] > max(_RATE_WINDOW, 3 / (self.rate or 1)):
            self.rate = None
        if heartbeat.step_times:
            self.step_times = (*self.step_times, *heartbeat.step_times)[-_MOST_STEP_TIMES:]
        if self._is_past_dump and places.CRASH not in self.dump:
            self.dump = ""
        state, stack = "starting" if heartbeat.starting else "running", self.stack if self.dump else heartbeat.stack
        self.state, self.heartbeat, self.stack, self.heard = state, heartbeat, stack, now

    def _count(self, now: float, iterations: int) -> None:
        if not iterations or (self._counts and self._counts[-1][1] == iterations):
            return
        self._first = self._first or (now, iterations)
        self._counts.append((now, iterations))
        while len(self._counts) > 2 and self._counts[0][0] < now - _RATE_WINDOW:
            self._counts.popleft()
        self._rate_since(*self._counts[0])

    def _rate_since(self, then: float, before: int) -> None:
        now, iterations = self._counts[-1]
        self.rate = (iterations - before) / (now - then) if now - then > 0.1 else None

    def end(self, done: messages.Done) -> None:
        self._is_past_dump = True
        self.hear(done.heartbeat)
        self.state, self.moved = done.how, self.clock()
        if self._first is not None:
            self._rate_since(*self._first)

    def end_as(self, state: str) -> None:
        """Unless it has ended already."""
        if self.is_running:
            self.state = state

    def note_progress(self, *, heard: bool = False) -> None:
        self.moved = self.clock()
        self.heard = self.moved if heard else self.heard

    def note_prompt(self, is_waiting: bool) -> None:
        self.is_at_a_prompt = is_waiting

    def note_last_step(self, is_sound: bool) -> None:
        """After an abort every queued step gets done, so an answer that comes then says nothing."""
        if not self._is_aborted:
            self.is_unaveraged, self.step_checked = not is_sound, self.clock()

    def note_abort(self, asked_at: float) -> None:
        """A rank that has not answered the question of that time counts as unsound."""
        self.is_unaveraged |= self.step_checked < asked_at
        self._is_aborted = True

    def note_inspection(self, inspection: messages.Inspection | None) -> None:
        """None says that one was asked for."""
        if inspection is None:
            self.inspected = self.clock()
        else:
            self.inspection = inspection

    def read_dump(self, text: str) -> None:
        self._is_past_dump = text.endswith(messages.GOES_ON)
        self.dump += text.replace(messages.GOES_ON, "")
        self.stack = places.from_dump(self.dump) or self.stack

    def collective(self, everyone: Sequence[RankStatus]) -> str | None:
        """The collective that it waits in."""
        if self.heartbeat is not None and self.heartbeat.waits_in is not None:
            return self.heartbeat.waits_in
        on_stack = places.collective(self.stack)
        pending = self.inspection.pending if self.inspection is not None else None
        if on_stack == places.BACKWARD and not pending and not any(map(self.is_ahead_of, everyone)):
            return None  # it is computing
        return on_stack or next(iter((pending or {}).values()), None)

    def waits_for(self, other: RankStatus) -> bool:
        """In a collective that the other has not begun."""
        own, theirs = self.heartbeat, other.heartbeat
        if own is None or theirs is None or self.inspection is None or self.state != "running":
            return False
        pending = self.inspection.pending
        # Where torch cannot confirm the wait, the other's sends count as collectives, which errs towards no.
        their_sends = {} if pending is None else theirs.sends
        return any(
            own.collectives[group] - own.sends.get(group, 0) > theirs.collectives[group] - their_sends.get(group, 0)
            for group in self.is_ahead_of(other)
            if pending is None or group in pending
        )

    def is_ahead_of(self, other: RankStatus) -> list[str]:
        """The groups in which it has begun a collective that the other has not."""
        if self.heartbeat is None or other.heartbeat is None:
            return []
        theirs = other.heartbeat.collectives
        return [group for group, count in self.heartbeat.collectives.items() if count > theirs.get(group, count)]


def _counts(heartbeat: messages.Heartbeat) -> object:
    return heartbeat.iterations, heartbeat.draws, heartbeat.collectives, heartbeat.starting
