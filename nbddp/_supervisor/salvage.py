"""Gets the weights of a job that will not finish from a rank that still has good ones."""

from __future__ import annotations

from nbddp._protocol import messages
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.supervisor import Supervisor

_ANSWER_WAIT = 1.0  # seconds for a rank that may be stuck, before the next is asked; the last gets the tries left
_MOST_TRIES = 3


def weights(supervisor: Supervisor, *, stores: bool = False) -> Reply[messages.Salvaged] | None:
    """It may have a reason in place of the weights. An interrupt gives up."""
    group, interrupts = supervisor.group, supervisor.interrupts
    ranks, views, count = group.ranks, supervisor.status.ranks, interrupts.count
    # A rank that has ended is idle. The others may be in the middle of a step, or hold the GIL.
    order = sorted(ranks.pids, key=lambda rank: (views[rank].is_running, bool(views[rank].dump), rank))
    unfit = supervisor.failures.with_broken_devices()
    sources = [rank for rank in order if rank in ranks.alive and rank not in unfit and not views[rank].is_unaveraged]
    sources, clock = sources[:_MOST_TRIES], supervisor.status.clock
    asked: set[int] = set()  # any of them may yet answer, since a rank that seems stuck may only be late
    for at, source in enumerate(sources):
        group.send(messages.Salvage(), [source])
        asked.add(source)
        is_last = source == sources[-1]
        deadline = clock() + _ANSWER_WAIT * (_MOST_TRIES - at if is_last else 1)
        for _ in supervisor.ticks_while_working():
            if _has_weights(reply := _best_reply(supervisor)) or interrupts.count > count:
                return reply
            if reply is not None and reply.message.needs_all:
                return _of_all_ranks(supervisor, stores) or reply
            asked = (asked & ranks.alive) - group.replies(messages.Salvaged).keys()
            is_awaited = clock() < deadline and (bool(asked) if is_last else source in asked)
            if not is_awaited and asked.isdisjoint(group.replies(messages.Salvaging)):
                break
        else:
            asked.clear()
    return _best_reply(supervisor)


def _of_all_ranks(supervisor: Supervisor, stores: bool) -> Reply[messages.Salvaged] | None:
    """For a sharded model, of which each rank writes its part to disk. None if one cannot."""
    group, count = supervisor.group, supervisor.interrupts.count
    is_sound = not any(view.is_unaveraged or view.dump for view in supervisor.status.ranks)
    if not is_sound or len(group.ranks.alive) < group.ranks.size or supervisor.failures.with_broken_devices():
        return None
    try:
        place = supervisor.recorder.place("result" if stores else "scratch")
    except OSError:
        return None
    group.take(messages.Salvaged)
    group.send(messages.Salvage(tuple(place)))
    for _ in supervisor.ticks_while_working():
        reply = group.replies(messages.Salvaged).get(0)
        if reply is not None and not reply.message.needs_all:
            return reply
        if len(group.ranks.alive) < group.ranks.size or supervisor.interrupts.count > count:
            break
    return None


def _best_reply(supervisor: Supervisor) -> Reply[messages.Salvaged] | None:
    return max(supervisor.group.replies(messages.Salvaged).values(), key=_has_weights, default=None)


def _has_weights(reply: Reply[messages.Salvaged] | None) -> bool:
    return reply is not None and not isinstance(reply.message.weights, str)
