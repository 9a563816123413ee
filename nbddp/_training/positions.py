"""Where each loader is, so that `save` can note it and `restore` can go on from there.

A loader has no name, so it is known by its kind and by its place among the live loaders of that kind.
"""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from nbddp._rank import context
from nbddp._training import randomness

# The dataset's length (-1 for a stream), shuffle, exact, and whether it counts the passes under no_grad. Those are
# counted apart, so that rank 0 may evaluate alone on the training data.
Kind = tuple[int, bool, bool, bool]


@dataclass(eq=False)
class Position:
    kind: Kind
    per_step: int = 1  # samples in one batch of every rank
    seed: int | None = None  # None for the run's
    epoch: int = 0  # of the last pass, or of the next if `peeked_at` is None
    given: int | None = None  # batches, while a pass is open
    left_at: int | None = None  # batches, if the loop was left before the last pass's end
    resume_at: int | None = None  # samples of the next pass that were given before the resume
    peeked_at: int | None = None  # the count of optimizer steps, while the last pass has given just one batch

    def begin_pass(self) -> int:
        """Gives the number of batches to skip."""
        if self not in _live:  # it came from the notebook, or was taken for an earlier epoch's
            _live[self] = None
            self.seed = self.seed if context.current is None else None  # or each launch would have the same order
            _claim(self)
        if self._was_a_pass():
            self.count_pass()
            self.epoch += 1
        self.peeked_at, self.left_at, self.given = _steps(), None, (self.resume_at or 0) // self.per_step
        return self.given

    def _was_a_pass(self) -> bool:
        """A look at one batch is none. If only rank 0 took it, the ranks' orders would differ from then on."""
        if self.peeked_at in (None, _COUNTS):
            return self.peeked_at == _COUNTS
        if context.current is None:
            return not (latest_batch.of is self and latest_batch.is_unused)
        return self.peeked_at != _steps()  # it was trained on, and must not come again

    def count_pass(self) -> None:
        global _random_state
        if self.resume_at is not None:
            self.resume_at = _random_state = None
        self.peeked_at = _COUNTS
        _next_pass[self.kind] = self.epoch + 1

    def state(self) -> dict[str, Any]:
        # An exception has left the loop, and its handler saves.
        given = self.left_at if self.given is None and sys.exception() is not None else self.given
        if given is not None:
            epoch, samples = self.epoch, (given - (latest_batch.of is self and latest_batch.is_unused)) * self.per_step
            return {"kind": self.kind, "seed": seed_of(self), "epoch": epoch, "samples": samples}
        over = self._was_a_pass()
        return {
            "kind": self.kind,
            "seed": seed_of(self),
            "epoch": self.epoch + over,
            "samples": None if over else self.resume_at,
        }


@dataclass
class _LatestBatch:
    """A `save` at the top of the loop's body must not count the batch that is drawn but not yet trained on."""

    of: Position | None = None  # if it was drawn for training
    used: bool = True
    is_followed: bool = False  # a prepared model sets `used`
    may_be_saved: bool = False  # `restore` was called
    random_before: dict[str, Any] | None = None  # a resume draws the batch again, and repeats all since
    is_drawing: bool = False

    def drawing(self) -> None:
        if torch.is_grad_enabled():
            self.random_before = randomness.snapshot() if self.may_be_saved else None
            self.is_drawing = self.used = True

    def drawn(self, position: Position | None) -> None:
        """None at the end of a pass."""
        if torch.is_grad_enabled():
            self.of, self.used, self.is_drawing = position, position is None, False

    @property
    def is_unused(self) -> bool:
        return self.is_followed and not self.used


_COUNTS = -1  # no count of steps is ever this

latest_batch = _LatestBatch()
# The pass that a new loader starts at. One that is made anew for each epoch then does not repeat its order.
_next_pass: dict[Kind, int] = {}
_live: weakref.WeakKeyDictionary[Position, None] = weakref.WeakKeyDictionary()
_unclaimed: list[dict[str, Any]] = []  # restored, for loaders that are yet to be made
_random_state: dict[str, Any] | None = None


def _steps() -> int:
    return context.current.steps if context.current is not None else 0


def for_new_loader(kind: Kind) -> Position:
    for older in [each for each in _live if each.kind == kind and each.peeked_at is not None and each.given is None]:
        del _live[older]  # most likely the last epoch's; if not, its next pass brings it back
    position = Position(kind, epoch=_next_pass.get(kind, 0) if context.current is not None else 0)
    _live[position] = None
    _claim(position)
    return position


def _claim(position: Position) -> None:
    for saved in _unclaimed:
        if tuple(saved["kind"]) == position.kind:
            _unclaimed.remove(saved)
            position.seed, position.epoch, position.resume_at = saved["seed"], saved["epoch"], saved["samples"]
            position.given = position.left_at = position.peeked_at = None
            return


def seed_of(position: Position) -> int:
    return position.seed if position.seed is not None else context.current.seed if context.current is not None else 0


def state() -> dict[str, Any]:
    loaders = [position.state() for position in _live]
    in_a_pass = any(each["samples"] is not None for each in loaders)
    repeats = in_a_pass and (latest_batch.is_drawing or latest_batch.is_unused)
    random_state = randomness.state(latest_batch.random_before if repeats else None)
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
    if _random_state is not None:
        randomness.set_state(_random_state)
