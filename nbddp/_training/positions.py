"""Where each loader is, so that `save` can note it and `restore` can go on from there.

A loader has no name, so it is known by its kind and by its place among the live loaders of that kind.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from nbddp._rank import context
from nbddp._training import randomness

Kind = tuple[int, bool, bool]  # the dataset's length (-1 for a stream), shuffle and exact


@dataclass(eq=False)
class Position:
    kind: Kind
    per_step: int = 1  # samples in one batch of every rank
    seed: int | None = None  # None for the run's
    epoch: int = 0  # of the pass that is open, or else of the next
    given: int | None = None  # batches, while a pass is open
    resume_at: int | None = None  # samples of the next pass that were given before the resume
    peeked_at: int | None = None  # the count of optimizer steps, while the last pass has given just one batch
    iterated: bool = False

    def begin_pass(self) -> int:
        """Gives the number of batches to skip."""
        # A look at one batch is no pass. If only rank 0 took it, the ranks' orders would differ from then on.
        if self not in _live:  # it came from the notebook
            _register(self)
            _claim(self)
        self.epoch, self.iterated = self._next_epoch(), True
        self.peeked_at = _steps() if self.resume_at is None else _COUNTS
        skip, self.resume_at = (self.resume_at or 0) // self.per_step, None
        self.given = skip
        return skip

    def _next_epoch(self) -> int:
        # With an optimizer step since, it was training, and must not get the same batch again.
        was_a_pass = self.peeked_at is not None and (context.current is None or self.peeked_at != _steps())
        return self.epoch + was_a_pass

    def count_pass(self) -> None:
        self.peeked_at = _COUNTS
        _next_pass[self.kind] = self.epoch + 1


@dataclass
class _LatestBatch:
    """A `save` at the top of the loop's body must not count the batch that is drawn but not yet trained on."""

    of: Position | None = None  # if it was drawn for training
    used: bool = True
    is_followed: bool = False  # a prepared model sets `used`
    may_be_saved: bool = False  # `restore` was called
    random_before: dict[str, Any] | None = None  # a resume draws the batch again, and repeats all since
    _random_now: dict[str, Any] | None = None

    def drawing(self) -> None:
        if self.may_be_saved and torch.is_grad_enabled():
            self._random_now = randomness.snapshot()

    def drawn(self, position: Position) -> None:
        if torch.is_grad_enabled():
            self.of, self.used, self.random_before = position, False, self._random_now

    @property
    def is_unused(self) -> bool:
        return self.of is not None and self.of.given is not None and self.is_followed and not self.used


_COUNTS = -1  # no count of steps is ever this

latest_batch = _LatestBatch()
# The pass that a new loader starts at. One that is made anew for each epoch then does not repeat its order.
_next_pass: dict[Kind, int] = {}
_live: weakref.WeakKeyDictionary[Position, None] = weakref.WeakKeyDictionary()
_unclaimed: list[dict[str, Any]] = []  # restored, for loaders that are yet to be made
_random_state: dict[str, Any] | None = None


def _steps() -> int:
    return context.current.steps if context.current is not None else 0


def _register(position: Position) -> None:
    _live.setdefault(position)


def for_new_loader(kind: Kind) -> Position:
    for older in [each for each in _live if each.kind == kind and each.iterated and each.given is None]:
        del _live[older]  # most likely the last epoch's; if not, its next pass brings it back
    position = Position(kind, epoch=_next_pass.get(kind, 0) if context.current is not None else 0)
    _register(position)
    _claim(position)
    return position


def _claim(position: Position) -> None:
    for saved in _unclaimed:
        if tuple(saved["kind"]) == position.kind:
            _unclaimed.remove(saved)
            position.seed, position.epoch, position.resume_at = saved["seed"], saved["epoch"], saved["samples"]
            position.given = position.peeked_at = None
            return


def seed_of(position: Position) -> int:
    return position.seed if position.seed is not None else context.current.seed if context.current is not None else 0


def state() -> dict[str, Any]:
    loaders = []
    for position in _live:
        epoch, samples = position._next_epoch(), position.resume_at
        if position.given is not None:
            unused = latest_batch.of is position and latest_batch.is_unused
            epoch, samples = position.epoch, (position.given - unused) * position.per_step
        loaders.append({"kind": position.kind, "seed": seed_of(position), "epoch": epoch, "samples": samples})
    random_state = randomness.state(latest_batch.random_before if latest_batch.is_unused else None)
    return {"loaders": loaders + _unclaimed, "next_pass": dict(_next_pass), "random": random_state}


def set_state(saved: dict[str, Any], random_state: dict[str, Any] | None) -> None:
    global _random_state
    _next_pass.update(saved["next_pass"])
    _unclaimed[:] = saved["loaders"]
    _random_state = random_state if any(each["samples"] is not None for each in _unclaimed) else None
    for position in list(_live):
        _claim(position)


def rejoin_random_streams() -> None:
    """As a resumed pass goes on. The epoch's first lines have run again, and may have drawn random numbers."""
    global _random_state
    if _random_state is not None:
        randomness.set_state(_random_state)
        _random_state = None
