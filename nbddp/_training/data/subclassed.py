"""Runs the `__iter__` of a DataLoader's subclass over one rank's batches."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbddp._compat import internals
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop import fingerprints
from nbddp._training import randomness
from nbddp._training.data import self_split
from nbddp._training.data.feeds import Step
from nbddp._transfer.state import glance

HAS_NO_LENGTH = (TypeError, NotImplementedError, ValueError)  # the last is PyTorch Geometric's way to say so
_HOOK = "_get_iterator"  # by which DataLoader.__iter__ gets its batches


def has_own_pass(given: DataLoader[Any]) -> bool:
    names = ("__iter__", "__len__", _HOOK)
    return any(internals.find(type(given), name) is not internals.find(DataLoader, name) for name in names)


def can_run_over_a_share(given: DataLoader[Any]) -> bool:
    """Whether its `__iter__` works on DataLoader's own batches, as far as its length tells one for one."""
    hook = internals.find(DataLoader, _HOOK)
    if hook is None or internals.find(type(given), _HOOK) is not hook:
        return False
    if any(isinstance(each, Iterator) for name, each in vars(given).items() if name != "_iterator"):
        return False  # it keeps a pass open between its own
    with randomness.OwnGenerators(0):
        if type(given).__len__ is not DataLoader.__len__ and _length(given, len) != _length(given, DataLoader.__len__):
            return False

    def reach() -> Iterator[Any]:
        reached.append(True)
        if len(reached) > 1:
            raise RuntimeError  # it starts again whenever the batches end, and would for ever
        return iter(())

    reached: list[bool] = []
    trial = copy.copy(given)
    with randomness.OwnGenerators(0), _fed_by(trial, reach), contextlib.suppress(Exception):
        next(iter(trial), None)
    return len(reached) == 1


def shuffle_alike(given: DataLoader[Any]) -> None:
    """For one that every rank runs whole. Its sampler may hold a generator that each rank has seeded in its own way."""
    held = (glance.attributes(each).get("generator") for each in (given, given.sampler, given.batch_sampler))
    generators = list({id(each): each for each in held if isinstance(each, torch.Generator)}.values())
    if not generators:
        return
    own = [self_split.digest(each.get_state().tolist()) for each in generators]
    everyones = roll_call.of_all(("nbddp.loader", "generators", len(own)), own)
    if everyones is not None and any(each != own for each in everyones):
        for generator, seed in zip(generators, everyones[0], strict=True):
            generator.manual_seed(seed)


def _length(given: DataLoader[Any], measure: Callable[[Any], int]) -> int | None:
    try:
        return measure(given)
    except HAS_NO_LENGTH:
        return None


@contextlib.contextmanager
def _fed_by(given: DataLoader[Any], batches: Callable[[], Iterator[Any]]) -> Iterator[None]:
    held = vars(given)
    persists, held["persistent_workers"], held[_HOOK] = held["persistent_workers"], False, batches
    try:
        yield
    finally:
        held["persistent_workers"] = persists
        del held[_HOOK]


def through(given: DataLoader[Any], steps: Iterator[Step]) -> Iterator[Step]:
    """The subclass may read ahead, or leave batches out, so what is known of each is passed on in a queue."""
    passed: deque[Step] = deque()

    def batches() -> Iterator[Any]:
        for step in steps:
            passed.append(step._replace(batch=None))
            yield step.batch

    own: Iterator[Any] | None = None
    while True:
        with _fed_by(given, batches):
            own = iter(given) if own is None else own
            try:
                batch = next(own)
            except StopIteration:
                return
        known = passed.popleft() if passed else Step(None, fingerprints.batch_length(batch) or 1)
        yield Step(batch, known.rows, known.repeats)
