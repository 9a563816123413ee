"""`loader`: this rank's share of a dataset."""

from __future__ import annotations

import enum
import math
import numbers
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nbddp._devices import accelerator
from nbddp._rank import context
from nbddp._training import collectives, positions, ranks
from nbddp._training.data import subclassed
from nbddp._training.data.ordering import Sampling
from nbddp._training.data.share_loader import Loader, Recipe, ShareBatchSampler, ShareSampler


class _Omitted(enum.Enum):
    OMITTED = enum.auto()

    def __repr__(self) -> str:
        return "..."


def loader(
    dataset: Any,
    batch_size: int | _Omitted | None = _Omitted.OMITTED,
    *,
    shuffle: bool = False,
    exact: bool = False,
    limit: int | None = None,
    already_split: bool | None = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """A DataLoader over this rank's share of a dataset, with its batches on this rank's device.

    Over all ranks, a pass is a pass of the same DataLoader in one process. For training, all ranks get the same number
    of batches; a few samples are repeated to make it so, or with `drop_last=True` left out. Under `torch.no_grad()`
    each sample comes once, and `gather(..., cat=True)` gives the results in order.

    dataset: or a DataLoader, which keeps its class's behaviour, its sampler and its options.
    batch_size: per rank. None for a dataset that makes its own batches.
    shuffle: a new order for each pass and each loader, from the run's seed or from `torch.manual_seed`.
    exact: each sample once with gradients on too, and never a repeat. Ranks may get different numbers of batches,
        so the loop must have no collective.
    limit: the most batches per pass, for a quick trial.
    already_split: True if the dataset, sampler or stream is this rank's share already, and False if it is the whole.
        By default nbddp finds out, and raises if it cannot.
    loader_options: passed on to DataLoader. `num_workers` is per machine and split over its ranks.
    """
    options, given = dict(loader_options), dataset if isinstance(dataset, DataLoader) else None
    if batch_size is not _Omitted.OMITTED and (batch_size is not None or given is None):
        options["batch_size"] = batch_size
    subclass = given if type(given) is not DataLoader else None
    changed = [*options, *(["shuffle"] if shuffle else [])]
    if given is not None:
        dataset, options = given.dataset, _merged(given, options, shuffle)
    sampler, batches = options.pop("sampler", None), options.pop("batch_sampler", None)
    _check_samplers(dataset, options, shuffle, sampler, batches)
    _check(dataset, options, shuffle, exact, limit, already_split)
    runs_whole = subclass is not None and subclassed.has_own_pass(subclass)
    runs_whole = runs_whole and subclass is not None and not subclassed.can_run_over_a_share(subclass)
    if runs_whole and changed:
        raise TypeError(
            f"This {type(given).__name__} makes its batches itself. Give it {changed[0]}, not nbddp.loader."
        )

    ranks.join_group()
    follows_changes = _fit_to_this_rank(options) and not runs_whole
    stream = subclass if runs_whole else dataset if isinstance(dataset, IterableDataset) else None
    sampling = Sampling(dataset, sampler, batches, shuffle, options) if stream is None else None
    kind = (positions.STREAM, False) if sampling is None else sampling.kind()
    training, evaluation = (positions.for_new_loader((*kind, bool(exact), each)) for each in (False, True))
    if training.seed is None and context.current is None:
        training.seed = evaluation.seed = _seed_outside_a_launch(sampling, options["num_workers"])
    recipe = Recipe(
        sampling,
        stream,
        subclass,
        batch_size=None if runs_whole else options["batch_size"],
        drop_last=bool(options.get("drop_last")) and not runs_whole,
        already_split=already_split,
        exact=bool(exact),
        limit=None if limit is None else int(limit),
        follows_changes=follows_changes,
        lanes=([training], [evaluation]),
    )
    made = Loader(dataset, recipe=recipe, **options)
    if sampling is not None:
        share = vars(made)["sampler"] = ShareSampler(recipe)
        if made.batch_size is not None or batches is not None:
            vars(made)["batch_sampler"] = ShareBatchSampler(share, made.batch_size or 1, made.drop_last)
    return made


def _merged(given: DataLoader[Any], asked: dict[str, Any], shuffle: bool) -> dict[str, Any]:
    """A DataLoader's options, under those that were asked for beside it."""
    if isinstance(given, Loader):
        raise TypeError("This is an nbddp.loader already, and each rank gets its share from it. Use it as it is.")
    names = ("batch_size", "num_workers", "collate_fn", "drop_last", "timeout", "worker_init_fn", "prefetch_factor")
    options = {name: getattr(given, name) for name in (*names, "multiprocessing_context", "generator")}
    options.update({name: True for name in ("pin_memory", "persistent_workers") if getattr(given, name)})
    if given.batch_size is None and given.batch_sampler is not None:
        options["batch_sampler"] = given.batch_sampler
        asked = {name: value for name, value in asked.items() if name != "batch_size"}
    elif not isinstance(given.dataset, IterableDataset) and not (shuffle and _is_a_default(given)):
        options["sampler"] = given.sampler
    return {**options, **asked}


def _is_a_default(given: DataLoader[Any]) -> bool:
    """Whether its sampler is one that DataLoader makes by itself."""
    sampling = Sampling(given.dataset, given.sampler, None, False, {})
    return sampling.given is None or sampling.is_a_permutation


def _fit_to_this_rank(options: dict[str, Any]) -> bool:
    """Says whether the workers persist without having been asked to."""
    was_asked = "persistent_workers" in options
    workers = options["num_workers"] = math.ceil(options.get("num_workers", 0) / ranks.local_world_size())
    options.setdefault("persistent_workers", workers > 0)
    # With no workers the dataset may be on the GPU already, and pinning such a batch is an error.
    options.setdefault(
        "pin_memory", workers > 0 and ranks.device() != accelerator.CPU and accelerator.traits().pins_memory
    )
    if not workers:
        options.pop("prefetch_factor", None)
    return workers > 0 and not was_asked


def _seed_outside_a_launch(sampling: Sampling | None, workers: int) -> int | None:
    is_shuffled = sampling is not None and (sampling.shuffle or sampling.given is not None)
    if not is_shuffled and not workers:
        return None
    drawn = int(torch.randint(2**31 - 1, (), device="cpu"))
    if is_shuffled:
        return collectives.broadcast(drawn)
    return 0 if sampling is None else drawn


def _check_samplers(dataset: Any, options: dict[str, Any], shuffle: bool, sampler: Any, batches: Any) -> None:
    if sampler is None and batches is None:
        return
    is_shuffled_too = shuffle and type(sampler) is not DistributedSampler
    if is_shuffled_too or isinstance(dataset, IterableDataset) or (sampler is not None and batches is not None):
        raise ValueError(
            "A sampler or a batch_sampler sets the order of a map-style dataset. Give one, and no shuffle."
        )
    if batches is not None:
        if options.setdefault("batch_size", None) is not None:
            raise ValueError("A batch_sampler makes the batches, so leave batch_size out.")
        if options.get("collate_fn") is None:
            options["collate_fn"] = torch.utils.data.default_collate


def _check(dataset: Any, options: dict[str, Any], shuffle: bool, exact: bool, limit: Any, already_split: Any) -> None:
    if "batch_size" not in options:
        raise ValueError("Give a batch_size of at least 1, per rank, or None if the dataset makes its own batches.")
    for name, count, least in (("batch_size", options["batch_size"], 1), ("limit", limit, 0)):
        is_whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
        if count is not None and (not is_whole or count < least):
            raise ValueError(f"{name} must be a whole number, at least {least}, not {count!r}.")
    if options["batch_size"] is not None:
        options["batch_size"] = int(options["batch_size"])
    if already_split is not None and not isinstance(already_split, bool):
        raise ValueError(f"already_split must be True, False or None, not {already_split!r}.")
    if isinstance(dataset, IterableDataset):
        if shuffle:
            raise ValueError("An iterable dataset has no order to shuffle. Shuffle inside it.")
    elif not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise TypeError(
            f"loader takes an IterableDataset, or a dataset with a length and items, not a {type(dataset).__name__}."
        )
    if exact and options.get("drop_last"):
        raise ValueError("exact=True gives every sample once, and drop_last=True leaves some out. Use one of them.")
