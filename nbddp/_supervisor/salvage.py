"""Gets the weights of a job that will not finish from a rank that still has good ones."""

from __future__ import annotations

from nbddp._protocol import messages
from nbddp._supervisor.rank_group import Reply
from nbddp._supervisor.supervisor import Supervisor

_ANSWER_WAIT = 1.0  # seconds for a rank that may be stuck
_MOST_TRIES = 3


def weights(supervisor: Supervisor) -> Reply[messages.Salvaged] | None:
    """It may have a reason in place of the weights. An interrupt gives up."""
    group, interrupts = supervisor.group, supervisor.interrupts
    ranks, views, count = group.ranks, supervisor.status.ranks, interrupts.count
    # A rank that has ended is idle. The others may be in the middle of a step, or hold the GIL.
    order = sorted(ranks.pids, key=lambda rank: (views[rank].is_running, bool(views[rank].dump), rank))
    unfit = supervisor.failures.with_broken_devices()
    sources = [rank for rank in order if rank in ranks.alive and rank not in unfit and not views[rank].is_unaveraged]
    reply: Reply[messages.Salvaged] | None = None
    for source in sources[:_MOST_TRIES]:
        group.send(messages.Salvage(), [source])
        for ticks in (supervisor.ticks(_ANSWER_WAIT), supervisor.ticks_while_working()):
            for _ in ticks:
                if source in group.replies(messages.Salvaged) or source not in ranks.alive or interrupts.count > count:
                    break
            if source not in group.replies(messages.Salvaging):
                break
        reply = group.replies(messages.Salvaged).get(source, reply)
        if interrupts.count > count or (reply is not None and not isinstance(reply.message.weights, str)):
            break
    return reply
