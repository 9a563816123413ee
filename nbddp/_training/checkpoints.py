"""`save` and `restore`."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from nbddp._compat import dtensors
from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._rank.sharded import shard_files
from nbddp._storage import checkpoint_files, disk, stored_tensors
from nbddp._storage.checkpoint_files import OWN_KEY
from nbddp._storage.shard_folders import LEAST_FROZEN, Place
from nbddp._training import buckets, positions, randomness, ranks, standalone, store_barrier
from nbddp._transfer import state_dicts
from nbddp._transfer.pickling import wrappers

_T = TypeVar("_T")


def _checkpoint_store() -> context.CheckpointStore:
    return standalone.checkpoint_store() if context.current is None else context.current.checkpoint_store


def _journal() -> context.Journal:
    return standalone.journal() if context.current is None else context.current.journal


def _check_state(state: Any, call: str) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f'{call} takes a dict by name, as in {call}({{"model": net, "opt": opt, "epoch": 0}}).')
    if OWN_KEY in state:
        raise ValueError(f"The name {OWN_KEY!r} is nbddp's own. Choose another.")


def on_rank_zero(action: Callable[[], _T]) -> _T:
    """All ranks get its result, or its exception."""
    outcome: Any = None
    try:
        outcome = action() if ranks.is_main() else None
    except Exception as error:
        store_barrier.exchange(error)
        raise
    outcome = store_barrier.exchange(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome  # type: ignore[no-any-return]


def new_place(kind: str, folder: str = "") -> Place:
    """All ranks get the one that rank 0 has made. It goes as a tuple, since under torchrun only plain data may."""
    fields: Any = on_rank_zero(lambda: tuple(_checkpoint_store().place(kind, folder) or ()))
    return Place(*fields)


@context.waiting("nbddp.save")
def save(state: Mapping[str, Any], *, score: Any = None, mode: Literal["min", "max"] | None = None) -> bool:
    """Write the checkpoint `last`, and `best` too if the score improved. Returns whether it did. Call it on all ranks.

        nbddp.save({"model": net, "opt": opt, "epoch": epoch}, score=val_loss, mode="min")

    The files go to the launch's `run_dir`, or else to a new folder under nbddp-runs/. They also hold each rank's
    random state, each loader's position and `log`'s counts, and load with `torch.load(weights_only=True)`. Of a large
    sharded model each rank writes its own shard, and a large frozen base is written once. `run.checkpoints.load()`
    reads those.

    state: objects with a `state_dict`, and plain values. Rank 0's are saved.
    score: a number, which is averaged over the ranks. NaN is never the best.
    mode: "min" or "max", for whether a lower or a higher score is better.
    """
    _check_state(state, "save")
    if score is not None and mode not in ("min", "max"):
        raise ValueError(f'A score needs mode="min" or mode="max", to say which way is better, not {mode!r}.')
    try:
        score = None if score is None else float(score.detach() if isinstance(score, torch.Tensor) else score)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"score must be one number, not this {type(score).__name__}.") from None

    journal = _journal()
    journal.land(wait=True)
    _checkpoint_store().flush_metrics()
    own = {"log": dict(journal.next_step), "time": time.time(), **positions.state()}
    everyones = store_barrier.begin(f"save of {', '.join(state)}", (own, score))
    scores = [each[1] for each in everyones if each[1] is not None]
    frozen = {name: wrappers.frozen_keys(obj) for name, obj in state.items() if isinstance(obj, nn.Module)}
    raw = {name: state_dicts.raw(obj, is_main=ranks.is_main()) for name, obj in state.items()}
    raw.update(_without_shards(raw, frozen))
    models = {name: buckets.orders(obj) for name, obj in state.items() if isinstance(obj, nn.Module)}

    def write() -> bool:
        standing, mean = _checkpoint_store().standing(), sum(scores) / len(scores) if scores else None
        if mean is not None and (mode is None or standing.mode not in (None, mode)):
            raise ValueError(f"This run's best checkpoint was chosen with mode={standing.mode!r}, not {mode!r}.")
        best = standing.best_score
        is_best = (
            mean is not None
            and not math.isnan(mean)
            and (best is None or (mean < best if mode == "min" else mean > best))
        )
        pooled = shard_files.with_frozen_pooled(raw, frozen, lambda: _checkpoint_store().place("checkpoints"))
        content = {name: state_dicts.of(name, each) for name, each in pooled.items()}
        content[OWN_KEY] = {
            **{"save": standing.saves + 1, "score": mean, "mode": mode, "is_best": is_best},
            **{"models": models, "ranks": [each[0] for each in everyones]},
            "objects": [name for name, obj in state.items() if state_dicts.is_stateful(obj)],
        }
        if context.current is not None and (is_trained := context.current.is_trained) is not None:
            content[OWN_KEY]["trained"] = [name for name in models if is_trained(state[name])]
        _checkpoint_store().store(lambda file: checkpoint_files.save(content, file), is_best=is_best)
        return is_best

    return on_rank_zero(write)


def _without_shards(states: dict[str, Any], frozen: Mapping[str, list[str]]) -> dict[str, Any]:
    """Those that are sharded: whole on rank 0 if they are small, and else on disk, where each rank has put its part."""
    tensors = stored_tensors.leaves(states, torch.Tensor)
    sharded = {path: each for path, each in tensors.items() if dtensors.is_sharded(each)}
    states = {name: state for name, state in states.items() if any(path[0] == name for path in sharded)}
    keys = {(name, key) for name, own in frozen.items() for key in own}
    is_large = dtensors.nbytes(sharded.values()) >= stored_tensors.LARGE
    base = dtensors.nbytes(each for path, each in sharded.items() if path in keys)
    place = new_place("checkpoints") if is_large or base >= LEAST_FROZEN else None
    if place is None or not (is_large or base >= place.least_frozen):
        return {name: state_dicts.of(name, state, is_main=ranks.is_main()) for name, state in states.items()}
    tensors = {path: each for path, each in tensors.items() if path[0] in states and each.layout is torch.strided}
    outcome: Any
    try:
        outcome = shard_files.write(tensors, keys, place, ranks.rank())
    except OSError as error:
        outcome = error
    everyones = store_barrier.exchange(outcome)
    if failures := [each for each in everyones if isinstance(each, OSError)]:
        with contextlib.suppress(OSError):
            on_rank_zero(lambda: disk.current.remove(place.path))
        raise failures[0]
    stored = shard_files.merge(everyones, place)
    on_rank_zero(lambda: shard_files.write_metadata(stored, place))
    return stored_tensors.mapped(states, lambda item, path: stored.get(path, item))  # type: ignore[no-any-return]


@context.waiting("nbddp.restore")
def restore(state: Mapping[str, Any], *, which: Literal["last", "best"] = "last") -> dict[str, Any]:
    """Load a checkpoint into the objects, and return the plain values. Call it on all ranks.

        start = nbddp.restore({"model": net, "opt": opt, "epoch": 0})["epoch"]

    On a fresh run nothing is loaded, and the plain values are the given ones. From `last`, the random streams, the
    loaders and `log` go on where they were, so a loader first yields the rest of its epoch.

    which: "best" loads the checkpoint with the best score, and leaves the loaders and the counts where they are.
    """
    _check_state(state, "restore")
    if which not in ("last", "best"):
        raise ValueError(f'which must be "last" or "best", not {which!r}.')
    positions.latest_batch.may_be_saved = True
    store_barrier.begin(f"restore of {which}")
    if context.current is None:  # only rank 0 knows a folder that it made itself
        standalone.checkpoint_store().folder = on_rank_zero(lambda: standalone.checkpoint_store().folder)
    content = _checkpoint_store().fetch(which)
    store_barrier.exchange(None)
    objects = {name: obj for name, obj in state.items() if state_dicts.is_stateful(obj)}
    plain = {name: value for name, value in state.items() if name not in objects}
    if content is None:
        if which == "best":
            elsewhere = " For a launch's, use torch.load(run.checkpoints.best), or set NBDDP_RUN_DIR to its folder."
            raise FileNotFoundError(
                'This run has no best checkpoint. Give save a score, as in score=loss, mode="min".'
                + (elsewhere if context.current is None else "")
            )
        _checkpoint_store().rewind({})
        return plain

    facts = content[OWN_KEY]
    for name, obj in objects.items():
        if name not in content:
            saved = ", ".join(key for key in content if key != OWN_KEY)
            raise KeyError(f"The checkpoint has no {name!r}, only {saved}. Nothing was loaded.")
        state_dicts.check_fit(name, obj, content[name])
    for name, obj in objects.items():
        if isinstance(obj, nn.Module) and which == "last":
            buckets.restore(obj, facts["models"].get(name, {}))
    for name, obj in objects.items():
        state_dicts.load_into(obj, content[name])
    _count_as_trained(objects, facts)
    if which == "last":
        _go_on_from(facts)
    if (missing := [name for name in plain if name not in content]) and ranks.is_main():
        _checkpoint_store().note(
            f"The checkpoint has no {', '.join(missing)}, so restore gives back what it was given for that."
        )
    values = {name: each for name, each in content.items() if name not in (OWN_KEY, *facts["objects"], *objects)}
    return {**plain, **state_dicts.own_copy(values)}


def _count_as_trained(objects: Mapping[str, Any], facts: dict[str, Any]) -> None:
    """Make the checkpoint's trained models the run's, even if it takes no further step."""
    names = facts.get("trained", facts["models"] if len(facts["models"]) == 1 else ())
    models = [objects[name] for name in names if isinstance(objects.get(name), nn.Module)]
    if models and context.current is not None:
        context.current.note_restored(models)


def _go_on_from(facts: dict[str, Any]) -> None:
    saved, size = facts["ranks"], ranks.world_size()
    own = state_dicts.own_copy(saved[ranks.team()[0] if len(saved) == size else 0])
    _journal().land(wait=True)
    _checkpoint_store().rewind({rank: each["time"] for rank, each in enumerate(saved)})
    _journal().next_step = own["log"]
    positions.set_state(own, own["random"] if len(saved) == size else None)
    if len(saved) == size:
        return randomness.set_state(own["random"])
    seed = randomness.mix(int(torch.randint(2**31 - 1, (), device="cpu")), facts["save"], ranks.team()[0])
    context.seed_the_cpu(seed)
    accelerator.seed(ranks.device(), seed)
    if ranks.is_main():
        _checkpoint_store().note(
            f"The checkpoint was saved by {len(saved)} rank{'s' if len(saved) > 1 else ''}, and this run has {size}. "
            "The loaders go on at the same sample, but the random streams differ from those of an unbroken run."
        )
