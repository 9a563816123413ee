"""Whether the ranks make progress, whether they ever can, and where they are if not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run.rank_status import RankStatus

_NOTICE_AFTER = 5.0  # seconds without progress on any rank
_START_TIME = 60.0  # while a rank imports torch, starts its device and its process group, or loads the job
_SILENT_AFTER = 3.0
_SUSPECT_AFTER = 0.3
_ARRIVES_WITHIN = 1.0  # what a rank sent just before it finished
_INSPECT_EVERY = 2.0
_UNCOUNTED_WAIT = 10.0  # seconds without progress, before a wait that torch keeps no record of is taken to be for ever
_OF_ONE_SIZE = ("all_reduce", "broadcast")
NEEDS_A_PEER = ("send", "recv", "send_object_list", "recv_object_list", "new_group")  # and has no count to compare
MISMATCH = "The ranks' collectives don't match"
MISMATCH_ADVICE = (
    "Every rank must make the same collectives, in the same order and with the same sizes, and backward() makes DDP's. "
    "Look for one under a condition that differs between ranks, or for a loop that one rank leaves early, as by early "
    "stopping on its own loss: decide by nbddp.mean(loss)."
)


def to_inspect(views: Sequence[RankStatus]) -> list[int]:
    """The ranks to ask what they wait for. Their answer costs them milliseconds, so only those that stand still."""
    now, due = views[0].clock(), []
    stalled = _still_for(views) > _NOTICE_AFTER - 1
    for rank, view in enumerate(views):
        if view.state == "running" and now > view.inspected + _INSPECT_EVERY:
            left_alone = any(view.is_ahead_of(other) for other in views if not other.is_running or other.awaits_all)
            if stalled or (left_alone and now > view.moved + _SUSPECT_AFTER):
                view.note_inspection(None)
                due.append(rank)
    return due


def _still_for(views: Sequence[RankStatus]) -> float:
    return views[0].clock() - max(view.moved for view in views)


def hang_notice(views: Sequence[RankStatus], *, start_slowly: bool) -> str | None:
    starting = any(view.state == "starting" and places.users(view.stack) is None for view in views)
    patience = _START_TIME if start_slowly and starting else _NOTICE_AFTER
    if (still := _still_for(views)) <= patience or not any(view.is_running for view in views):
        return None
    return f"No progress for {still:.0f} s: {whereabouts(views)}."


def stranded(views: Sequence[RankStatus]) -> tuple[int, int] | None:
    """A rank whose code has ended, and one that waits for it."""
    over = [rank for rank, view in enumerate(views) if view.state in ("finished", "stopped", "interrupted")]
    for rank, view in enumerate(views) if over else ():
        if view.state != "running" or view.heartbeat is None:
            continue
        if (
            len(over) == len(views) - 1
            and places.collective(view.stack) in NEEDS_A_PEER
            and view.has_run_since(max(each.moved for each in views) + _ARRIVES_WITHIN)
        ):
            return over[0], rank
        for other in over:
            if view.waits_for(views[other]):
                return other, rank
    return None


def alone_at_checkpoint(views: Sequence[RankStatus]) -> tuple[int, int] | None:
    """A rank that waits for all to come to `save` or `restore`, and one that never will.

    The news of the first may be old, so the other must be short of that very call, and not already past it.
    """
    for rank, view in enumerate(views):
        for other, absent in enumerate(views) if view.awaits_all else ():
            is_missing = absent.meetings < view.meetings and view.heard > absent.moved + _SUSPECT_AFTER
            if is_missing and (absent.state == "finished" or absent.waits_for(view)):
                return rank, other
    return None


def are_deadlocked(views: Sequence[RankStatus]) -> bool:
    """Whether the ranks wait in collectives that can never match."""
    if any(view.state != "running" or view.is_at_a_prompt for view in views):
        return False
    if _have_begun_different_ones(views):
        return True
    moved, names = max(view.moved for view in views), [places.collective(view.stack) for view in views]
    if not all(view.has_run_since(moved + _NOTICE_AFTER) for view in views):
        return False
    is_long = all(view.has_run_since(moved + _UNCOUNTED_WAIT) for view in views)
    has_no_record = all(view.inspection is not None and view.inspection.pending is None for view in views)
    if has_no_record and is_long and None not in names and len(set(names)) > 1 and set(names).isdisjoint(NEEDS_A_PEER):
        # One of them has waited all this time in a call that every rank has come to, by the counts.
        blocked = (view for view, name in zip(views, names, strict=True) if name != places.BACKWARD)
        if any(not any(map(view.is_ahead_of, views)) for view in blocked):
            return True
    return all(_waits_in_vain(view, views, names, is_long) for view in views)


def _have_begun_different_ones(views: Sequence[RankStatus]) -> bool:
    """Whether two ranks wait in their n-th collectives of one group, and those are not the same."""
    first: dict[tuple[str, int], tuple[str, str | None]] = {}
    for found in (view.inspection for view in views if view.inspection is not None):
        for group, number in found.numbers.items():
            name = (found.pending or {})[group]
            call = name, found.sizes.get(group) if name in _OF_ONE_SIZE else None
            if first.setdefault((group, number), call) != call:
                return True
    return False


def _waits_in_vain(view: RankStatus, views: Sequence[RankStatus], names: list[str | None], is_long: bool) -> bool:
    """For a rank that has not come to the same call, and will not while it is blocked itself."""
    name = places.collective(view.stack)
    if view.awaits_all:
        return any(other.meetings < view.meetings for other in views)
    if name == "new_group":
        return is_long and len(set(names)) > 1
    if name in NEEDS_A_PEER:
        counterpart = "recv" if str(name).startswith("send") else "send"
        return is_long and not any(str(each).startswith(counterpart) for each in names)
    return name is not None and any(view.waits_for(other) for other in views)


def first_sound(views: Sequence[RankStatus]) -> int | None:
    """The first rank all of whose steps used averaged gradients."""
    return next((rank for rank, view in enumerate(views) if not view.is_unaveraged), None)


def in_collectives(stacks: Mapping[int, Sequence[messages.Place]]) -> str:
    """As in: rank 0 was in all_reduce at Cell In[7], line 12; rank 1 was in backward() at Cell In[7], line 9."""
    alike: dict[str, list[int]] = {}
    for rank, stack in sorted(stacks.items()):
        name, place = places.collective(stack), places.users(stack)
        where = places.at(None if place is None else place[:2])
        alike.setdefault(f" in {name}{where}" if name else where or " outside the notebook's code", []).append(rank)
    return "; ".join(f"{places.name_ranks(ranks)} {'were' if ranks[1:] else 'was'}{at}" for at, ranks in alike.items())


def whereabouts(views: Sequence[RankStatus]) -> str:
    """As in: ranks 0, 2 wait in all_reduce at Cell In[7], line 12; rank 1 is at line 9."""
    alike: dict[tuple[str, messages.Place | None, str], list[int]] = {}
    for rank, view in enumerate(views):
        alike.setdefault(_situation(view, views), []).append(rank)
    sentences, last_file = [], None
    for (verb, place, rest), ranks in alike.items():
        verb = verb.replace("{is}", "are" if ranks[1:] else "is").replace("{s}", "" if ranks[1:] else "s")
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
    elif view.clock() > view.heard + _SILENT_AFTER:
        return "{is} suspended or frozen" + (", last seen" if place is not None else ""), place, ""
    if collective is not None:
        return f"wait{{s}} in {collective}", place, rest
    return "{is}" if place is not None else "{is} outside the notebook's code", place, rest
