"""What each rank is doing, as its heartbeats tell: how fast it goes, where it is, and whether it can ever go on."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbddp._protocol import messages
from nbddp._run import places

_NOTICE_AFTER = 5.0  # seconds without progress on any rank
_START_TIME = 60.0  # while a rank imports torch, starts its device and its process group, or loads the job
_SILENT_AFTER = 3.0
_SUSPECT_AFTER = 0.3
_INSPECT_EVERY = 2.0
_RATE_WINDOW = 3.0
_NEEDS_A_PEER = ("send", "recv", "send_object_list", "recv_object_list", "new_group")  # and has no count to compare


MISMATCH = "The ranks' collectives don't match"
MISMATCH_ADVICE = (
    "Every rank must make the same collectives, in the same order and with the same sizes, and backward() makes DDP's. "
    "Look for one under a condition that differs between ranks."
)


@dataclass
class RankStatus:
    state: str = "starting"  # then "running", and at last as in `messages.Done`, or "died" or "ended"
    heartbeat: messages.Heartbeat | None = None
    stack: list[messages.Place] = field(default_factory=list)
    heard: float = field(default_factory=time.monotonic)
    moved: float = field(default_factory=time.monotonic)
    dump: str = ""  # by faulthandler, since the last heartbeat
    inspection: messages.Inspection | None = None  # since its counts last changed
    inspected: float = 0.0
    is_unaveraged: bool = False  # see `messages.LastStep`
    step_checked: float = 0.0
    is_at_a_prompt: bool = False
    rate: float | None = None  # iterations a second
    _counts: deque[tuple[float, int]] = field(default_factory=deque)
    _first: tuple[float, int] | None = None

    @property
    def is_running(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def awaits_all(self) -> bool:
        """At the start of `save`, `restore` or `main_first`, which no rank leaves before all have come."""
        return self.state == "running" and self.heartbeat is not None and self.heartbeat.awaits_all

    def hear(self, heartbeat: messages.Heartbeat) -> None:
        old, now = self.heartbeat, time.monotonic()
        if old is None or _counts(old) != _counts(heartbeat):
            self.moved, self.inspection, self.inspected = now, None, 0.0
            self._count(now, heartbeat.iterations)
        elif self._counts and now - self._counts[-1][0] > max(_RATE_WINDOW, 3 / (self.rate or 1)):
            self.rate = None
        state = "starting" if heartbeat.starting else "running"
        self.state, self.heartbeat, self.stack, self.heard, self.dump = state, heartbeat, heartbeat.stack, now, ""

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
        self.hear(done.heartbeat)
        self.state, self.moved = done.how, time.monotonic()
        if self._first is not None:
            self._rate_since(*self._first)

    def read_dump(self, text: str) -> None:
        self.dump += text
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
        groups = self.is_ahead_of(other)
        if not groups or self.inspection is None or self.heartbeat is None or self.state != "running":
            return False
        if self.inspection.pending is not None:
            return not self.inspection.pending.keys().isdisjoint(groups)
        own, sends = self.heartbeat.collectives, self.inspection.sends
        return other.heartbeat is not None and any(
            own[group] - sends.get(group, 0) > other.heartbeat.collectives[group] for group in groups
        )

    def is_ahead_of(self, other: RankStatus) -> list[str]:
        """The groups in which it has begun a collective that the other has not."""
        if self.heartbeat is None or other.heartbeat is None:
            return []
        theirs = other.heartbeat.collectives
        return [group for group, count in self.heartbeat.collectives.items() if count > theirs.get(group, count)]


def _counts(heartbeat: messages.Heartbeat) -> object:
    return heartbeat.iterations, heartbeat.draws, heartbeat.collectives, heartbeat.starting


def to_inspect(views: Sequence[RankStatus]) -> list[int]:
    """The ranks to ask what they wait for. Their answer costs them milliseconds, so only those that stand still."""
    now, due = time.monotonic(), []
    stalled = still_for(views) > _NOTICE_AFTER - 1
    for rank, view in enumerate(views):
        if view.state == "running" and now > view.inspected + _INSPECT_EVERY:
            left_alone = any(view.is_ahead_of(other) for other in views if not other.is_running or other.awaits_all)
            if stalled or (left_alone and now > view.moved + _SUSPECT_AFTER):
                view.inspected = now
                due.append(rank)
    return due


def still_for(views: Sequence[RankStatus]) -> float:
    return time.monotonic() - max(view.moved for view in views)


def seem_to_hang(views: Sequence[RankStatus], *, start_slowly: bool) -> bool:
    starting = any(view.state == "starting" and places.users(view.stack) is None for view in views)
    patience = _START_TIME if start_slowly and starting else _NOTICE_AFTER
    return still_for(views) > patience and any(view.is_running for view in views)


def stranded(views: Sequence[RankStatus]) -> tuple[int, int] | None:
    """A rank whose code has ended, and one that waits for it."""
    over = [rank for rank, view in enumerate(views) if view.state in ("finished", "stopped", "interrupted")]
    for rank, view in enumerate(views) if over else ():
        if view.state != "running" or view.heartbeat is None:
            continue
        if (
            len(over) == len(views) - 1
            and places.collective(view.stack) in _NEEDS_A_PEER
            and view.heard > view.moved + 1
        ):
            return over[0], rank
        for other in over:
            if view.waits_for(views[other]):
                return other, rank
    return None


def alone_at_checkpoint(views: Sequence[RankStatus]) -> tuple[int, int] | None:
    """A rank that waits for all to come to `save` or `restore`, and one that never will."""
    for rank, view in enumerate(views):
        for other, absent in enumerate(views) if view.awaits_all else ():
            if view.heard > absent.moved + _SUSPECT_AFTER and (absent.state == "finished" or absent.waits_for(view)):
                return rank, other
    return None


def are_mismatched(views: Sequence[RankStatus]) -> bool:
    """Whether all ranks, which have stood still for a while, wait in collectives that are not the same one."""
    names = [view.collective(views) if view.state == "running" else None for view in views]
    if any(name is None or name in _NEEDS_A_PEER or name.startswith("nbddp.") for name in names):
        return False
    found = [view.inspection for view in views]
    if all(each is not None and each.pending for each in found):
        seen = [
            {group: (name, each.sizes.get(group)) for group, name in (each.pending or {}).items()}
            for each in found
            if each
        ]
        if all(each.keys() == seen[0].keys() for each in seen):
            return any(each != seen[0] for each in seen)
    return len(set(names)) > 1


def first_sound(views: Sequence[RankStatus]) -> int | None:
    """The first rank all of whose steps used averaged gradients."""
    return next((rank for rank, view in enumerate(views) if not view.is_unaveraged), None)


def in_collectives(stacks: Mapping[int, Sequence[messages.Place]]) -> str:
    """As in: rank 0 was in all_reduce at Cell In[7], line 12; rank 1 was in backward() at Cell In[7], line 9."""
    alike: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        name, place = places.collective(stack), places.users(stack)
        where = "" if place is None else f" at {places.file_name(place.file)}, line {place.line}"
        alike.setdefault(f" in {name}{where}" if name else where or " outside the notebook's code", []).append(rank)
    return "; ".join(f"{places.name_ranks(ranks)} {'were' if ranks[1:] else 'was'}{at}" for at, ranks in alike.items())


def whereabouts(views: Sequence[RankStatus]) -> str:
    """As in: ranks 0, 2 wait in all_reduce at Cell In[7], line 12; rank 1 is at line 9."""
    alike: dict[tuple[str, messages.Place | None, str], list[int]] = {}
    for rank, view in enumerate(views):
        alike.setdefault(_situation(view, views), []).append(rank)
    sentences, last_file = [], None
    for (verb, place, rest), ranks in alike.items():
        verb = verb.replace("{is}", "are" if len(ranks) > 1 else "is").replace("{s}", "s" * (len(ranks) == 1))
        if place is not None:
            cell = "" if place.file == last_file else f"{places.file_name(place.file)}, "
            verb, last_file = f"{verb} at {cell}line {place.line}", place.file
        sentences.append(f"{places.name_ranks(ranks)} {verb}{rest}")
    return "; ".join(sentences)


def _situation(view: RankStatus, views: Sequence[RankStatus]) -> tuple[str, messages.Place | None, str]:
    if not view.is_running:
        return view.state, None, ""
    place, collective = places.users(view.stack), view.collective(views)
    handling = view.heartbeat.handling if view.heartbeat is not None else None
    rest = f", while handling {handling}" if handling else ""
    if view.dump:
        rest += ", in C code that holds the GIL"
    elif time.monotonic() > view.heard + _SILENT_AFTER:
        return "{is} suspended or frozen" + ", last seen" * (place is not None), place, ""
    if collective is not None:
        return f"wait{{s}} in {collective}", place, rest
    return "{is}" if place is not None else "{is} outside the notebook's code", place, rest
