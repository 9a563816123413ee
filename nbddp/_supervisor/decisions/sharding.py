"""What becomes of a sharded model once its job has ended. No rank has a copy that could stand in for another's."""

from __future__ import annotations

from collections.abc import Sequence

from nbddp._run import places
from nbddp._run.rank_status import RankStatus


def may_have_a_collective_pending(views: Sequence[RankStatus]) -> bool:
    """If so, the next collective in that group could be paired with it."""
    if any(view.state not in ("finished", "stopped") for view in views):
        return True
    return any(view.is_ahead_of(other) for view in views for other in views)


def may_catch_up(views: Sequence[RankStatus]) -> bool:
    """Whether all that is wrong with the shards is that some ranks have made fewer steps."""
    return why_shards_disagree(views) is not None and not any(view.is_unaveraged for view in views)


def why_shards_disagree(views: Sequence[RankStatus]) -> str | None:
    """Give the reason if the ranks' shards are not those of one sound step."""
    if unsound := [rank for rank, view in enumerate(views) if view.is_unaveraged]:
        return f"{places.name_ranks(unsound)} may have made a step with gradients that were never averaged"
    if all(view.state == "finished" for view in views):
        return None
    steps = [0 if view.heartbeat is None else view.heartbeat.steps for view in views]
    if min(steps) < max(steps):
        return f"the ranks had made from {min(steps):,} to {max(steps):,} optimizer steps"
    return None
