"""Whether the ranks' copies of a model have come apart, whether that was meant, and why."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from nbddp._protocol.messages import Conduct, Replicas, Training, WeightSample
from nbddp._run import places

OPTION = "If the ranks are meant to differ, pass independent=True, or --independent to %%ddp."
# Not bit for bit: GPUs of different kinds may round an optimizer's sums differently.
_RELATIVE, _ABSOLUTE = 1e-5, 1e-7
_WRAP = (
    "To run one-GPU code as it is, pass auto=True, or --auto to %%ddp. Or wrap the model with "
    "net = nbddp.prepare(model), and shard the data with nbddp.loader."
)


class Finding(NamedTuple):
    text: str
    is_error: bool = True


def judge(everyones: Sequence[Replicas]) -> Finding | None:
    conducts, found = [each.conduct for each in everyones], []
    for key in everyones[0].trainings:
        if all(key in each.trainings for each in everyones):
            found.append(_judge([each.trainings[key] for each in everyones], conducts))
    return max((each for each in found if each is not None), key=lambda each: each.is_error, default=None)


def _judge(ranks: list[Training], conducts: list[Conduct]) -> Finding | None:
    first = ranks[0]
    if not any(each.steps for each in ranks) or any(len(each.now) != len(first.now) for each in ranks):
        return None
    apart = [
        label for label, *samples in zip(first.labels, *(each.now for each in ranks), strict=True) if _differ(samples)
    ]
    if first.is_wrapped and not first.labels and _vary([each.rates for each in ranks]):
        return Finding(f"The ranks train the shards of one model differently.\n{_cause(ranks)} {OPTION}")
    if not apart:
        return _repeats_itself(ranks, conducts)
    names = ", ".join(apart[:3]) + (" and more" if apart[3:] else "")
    if first.is_wrapped:
        if conducts[0].is_over and _was_changed_afterwards(ranks):
            return None
        return Finding(f"The ranks' replicas have come apart, in {names}.\n{_cause(ranks)} {OPTION}")
    return _judge_unwrapped(names, ranks, conducts)


def _differ(samples: Sequence[WeightSample]) -> bool:
    ours = samples[0]
    for theirs in samples[1:]:
        pairs = [(a, b, _ABSOLUTE) for a, b in zip(ours.values, theirs.values, strict=False)]
        pairs += [(ours.total, theirs.total, _ABSOLUTE + _RELATIVE * ours.norm), (ours.norm, theirs.norm, _ABSOLUTE)]
        if any(
            math.isfinite(a - b) and not math.isclose(a, b, rel_tol=_RELATIVE, abs_tol=most) for a, b, most in pairs
        ):
            return True
    return False


def _vary(values: Sequence[object]) -> bool:
    return any(each != values[0] for each in values[1:])


def _was_changed_afterwards(ranks: list[Training]) -> bool:
    """By one rank after the last step that all made, as when rank 0 loads the best weights or trains on alone."""
    if _vary([each.step_line for each in ranks]):
        return all(each.steps for each in ranks)
    is_in_step = not _vary([(each.steps, each.rates) for each in ranks])
    return is_in_step and _vary([each.writes[1] - each.writes[0] for each in ranks])


def _cause(ranks: list[Training]) -> str:
    first, step = ranks[0], places.at(next((each.step_line for each in ranks if each.step_line), None))
    plateau = next((each.plateau_line for each in ranks if each.plateau_line), None)
    if _vary([each.steps for each in ranks]):
        counts = ", ".join(str(each.steps) for each in ranks)
        return f"They made different numbers of steps ({counts}). Let all ranks make each step{step}, or all skip it."
    if _vary([each.rates for each in ranks]):
        rank = next(at for at, each in enumerate(ranks) if each.rates != first.rates)
        pairs = zip(first.rates, ranks[rank].rates, strict=False)
        ours, theirs = next(((a, b) for a, b in pairs if a != b), (math.nan, math.nan))
        rates = f"Their learning rates differ: {ours:g} on rank 0, and {theirs:g} on rank {rank}."
        if plateau is None:
            return (
                f"{rates} Change the rate alike on all ranks{places.at(first.rate_line) or f' before the step{step}'}."
            )
        return f"{rates} {_plateau_remedy(plateau)}"
    if plateau is not None:
        return f"Their learning rates may have differed for a while. {_plateau_remedy(plateau)}"
    return (
        f"The step{step} used gradients that were not averaged, or some ranks changed the weights by themselves. Use "
        "nbddp.prepare in place of DistributedDataParallel, or call the wrapper and not the bare model, and wrap it "
        "again after unfreezing layers. Load, clamp or average weights on all ranks alike."
    )


def _plateau_remedy(line: tuple[str, int]) -> str:
    return f"ReduceLROnPlateau{places.at(line)} needs the same number on all ranks: give it nbddp.mean(loss)."


def _began_equal(ranks: list[Training]) -> bool:
    return not any(_differ(samples) for samples in zip(*(each.first for each in ranks), strict=False))


def _judge_unwrapped(names: str, ranks: list[Training], conducts: list[Conduct]) -> Finding | None:
    first, conduct = ranks[0], conducts[0]
    if any(each.has_sends for each in conducts):
        return None  # the stages of a pipeline
    what = f"The ranks are training apart: {names} took other values on each rank, and the notebook gets only rank 0's."
    never = f"{what}\nThe model that is stepped{places.at(first.step_line)} was never wrapped."
    if first.is_beside:
        return Finding(
            f"{what}\nThe step{places.at(first.step_line)} uses gradients of these that nothing averages. Wrap the "
            f"model with nbddp.prepare, or make them part of it. {OPTION}"
        )
    if path := next((each for each in conduct.saved if any(each in other.saved for other in conducts[1:])), None):
        return Finding(
            f"{never} So the ranks each wrote another model to {path}{places.at(conduct.saved[path])}. {_WRAP} Save "
            "under `if nbddp.is_main():`, or give each rank a file of its own."
        )
    if not conduct.is_over and conduct.has_collectives:
        return None  # it may average the weights by itself, every few steps
    error = Finding(f"{never} {_WRAP} {OPTION}")
    if first.on_shares:
        return error
    is_varied = _vary([each.first_rates for each in ranks]) or _vary([each.manual_seed for each in conducts])
    keeps_each = conduct.has_collectives or any(each.returns or each.saved for each in conducts[1:])
    if not _began_equal(ranks):
        # A launch brings back each rank's value, and leaves the notebook's variables alone.
        is_meant = is_varied or conduct.names_rank or keeps_each or not conduct.is_cell
        return error if conduct.is_over and not is_meant else None
    has_one_dataset = first.dataset is not None and not _vary([each.dataset for each in ranks])
    if not is_varied and (has_one_dataset or not conduct.names_rank):
        return error
    if not first.is_from_notebook or not conduct.is_over:
        return None
    return Finding(f"{what} {OPTION}", is_error=False) if keeps_each else error


def _repeats_itself(ranks: list[Training], conducts: list[Conduct]) -> Finding | None:
    first, conduct = ranks[0], conducts[0]
    if first.is_wrapped or first.is_beside or conduct.has_collectives or not conduct.is_over or not first.first:
        return None
    if first.first[0].values == first.now[0].values:
        return None
    return Finding(
        f"All {len(ranks)} ranks repeated the very same training{places.at(first.step_line)}, so they gain nothing "
        f"over one. {_WRAP}",
        is_error=False,
    )
