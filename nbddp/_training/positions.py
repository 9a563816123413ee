"""Where each loader is, and which seed its pass has, so that `save` can note it and `restore` can go on from there.

A loader has no name, so it is known by its kind and by its place among the live loaders of that kind. A pass's order
follows from a seed and an epoch. All ranks reckon these alike, and hold a roll call only to leave the run's own seed.
"""

from __future__ import annotations

import copy
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp._rank import context
from nbddp._rank.distributed import roll_call, seeding
from nbddp._training import randomness

# The dataset's length (or STREAM), shuffle, exact, and whether it counts the passes under no_grad. Those are
# counted apart, so that rank 0 may evaluate alone on the training data.
Kind = tuple[int, bool, bool, bool]
STREAM = -1


@dataclass(eq=False)
class Position:
    kind: Kind
    per_step: int = 1  # samples in one batch of every rank
    seed: int | None = None  # None for the one that all loaders begin with
    epoch: int = 0  # of the last pass, or of the next if `peeked_at` is None
    given: int | None = None  # batches, while a pass is open
    left_at: int | None = None  # batches, if the loop was left before the last pass's end
    resume_at: int | None = None  # samples of the next pass that were given before the resume
    peeked_at: int | None = None  # the count of optimizer steps, while the last pass has given just one batch
    is_set: bool = False  # `set_epoch` has given the next pass its epoch
    has_passed: bool = False
    seedings: int = 0  # how many `_seeds` had followed when this got its seed
    generator: list[int] | None = None  # the state of its sampler's own, from which that same pass is drawn
    generator_after: list[int] | None = None

    def set_epoch(self, epoch: int) -> None:
        if self._was_a_pass():
            self.generator = None
        self.epoch, self.peeked_at, self.is_set = epoch, None, True

    def begin_pass(self, *, is_random: bool) -> int:
        """Gives the number of batches to skip."""
        if self not in _live:  # it came from the notebook, or was taken for an earlier epoch's
            _live[self], self.seedings = None, _seeds.count
            self.seed = self.seed if context.current is None else None  # or each launch would have the same order
            _claim(self)
        if self._was_a_pass():
            self.count_pass()
            self.epoch, self.generator = self.epoch + 1, None
        if is_random:
            _seeds.give(self)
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
        if self.peeked_at == _COUNTS:
            return
        if self.resume_at is not None:
            self.resume_at = _random_state = None
        self.peeked_at, self.is_set, self.has_passed = _COUNTS, False, True
        _next_pass[self.kind] = self.epoch + 1
        _seeds.note_pass(self)

    def state(self) -> dict[str, Any]:
        # An exception has left the loop, and its handler saves.
        given = self.left_at if self.given is None and sys.exception() is not None else self.given
        over = given is None and self._was_a_pass()
        if given is not None:
            samples: int | None = (given - (latest_batch.of is self and latest_batch.is_unused)) * self.per_step
        else:
            samples = None if over else self.resume_at
        return {
            "kind": self.kind,
            "seed": seed_of(self),
            "epoch": self.epoch + over,
            "samples": samples,
            "is_stale": self.seedings != _seeds.count,
            "generator": self.generator_after if over else self.generator,
        }


@dataclass
class _Seeds:
    """Gives each pass a seed that no other has had since the last `torch.manual_seed`."""

    base: int | None = None  # None for the run's
    manual: int | None = None  # what rank 0 gave `torch.manual_seed`
    is_repeated: bool = False  # it gave the same twice in a row
    count: int = 0
    taken: dict[tuple[Kind, int], int] = field(default_factory=dict)  # by kind and seed, the first unused epoch
    followed: seeding.Seeding = field(default_factory=lambda: seeding.latest)
    is_restored: bool = False  # and no pass has been trained on since
    keeps_first_rules: bool = False  # see `keeps_first_rules`

    def give(self, position: Position) -> None:
        if seeding.latest is not self.followed:
            self._follow(seeding.latest, position)
        if position.seedings != self.count and position.resume_at is None:
            position.seed, position.has_passed, position.generator = None, False, None
            position.epoch = position.epoch if position.is_set else 0
        position.seed, position.seedings = seed_of(position), self.count
        if position.resume_at is not None or self.keeps_first_rules:
            return
        seed = position.seed
        while self._is_taken(position, seed):
            seed = randomness.mix(seed, position.epoch, 1)
        if seed != position.seed and (seeds := roll_call.of_all(("nbddp.loader", "order", position.kind), seed)):
            position.seed = seeds[0]

    def _follow(self, latest: seeding.Seeding, position: Position) -> None:
        manual = latest.manual
        if manual is not None:
            if self.keeps_first_rules or not (seeds := roll_call.of_all(("nbddp.loader", "seed"), manual)):
                return
            manual = seeds[0]  # each rank may have given another
        self.followed = latest
        is_same = manual is not None and manual == self.manual
        if is_same and self.is_restored and (position.resume_at is not None or not self.is_repeated):
            return  # a resumed run has come by the same line again
        self.base = None if manual is None else randomness.mix(manual)
        self.manual, self.is_repeated, self.keeps_first_rules = manual, is_same, False
        self.count += 1
        self.taken.clear()
        _next_pass.clear()

    def _is_taken(self, position: Position, seed: int) -> bool:
        wanted = position.kind, seed, position.epoch
        if any(each.given is not None and (each.kind, each.seed, each.epoch) == wanted for each in _others(position)):
            return True
        if position.is_set and position.has_passed:
            return False
        if context.current is None and position.kind[0] != STREAM:
            return False  # outside a launch the seed was drawn from the global generator
        return position.epoch < self.taken.get((position.kind, seed), 0)

    def note_pass(self, position: Position) -> None:
        key = position.kind, seed_of(position)
        self.taken[key] = max(self.taken.get(key, 0), position.epoch + 1)
        if not position.kind[3]:
            self.is_restored = False

    def state(self) -> dict[str, Any] | None:
        if keeps_first_rules():
            return None
        return {
            **{name: copy.copy(getattr(self, name)) for name in ("base", "manual", "is_repeated", "taken")},
            "pending": None if seeding.latest is self.followed else seeding.latest.manual,
            "sampler_epochs": dict(seeding.sampler_epochs or {}),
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
_seeds = _Seeds()
# The pass that a new loader starts at. One that is made anew for each epoch then does not repeat its order.
_next_pass: dict[Kind, int] = {}
_live: weakref.WeakKeyDictionary[Position, None] = weakref.WeakKeyDictionary()
_unclaimed: list[dict[str, Any]] = []  # restored, for loaders that are yet to be made
_random_state: dict[str, Any] | None = None


def _steps() -> int:
    return context.current.steps if context.current is not None else 0


def _others(position: Position) -> list[Position]:
    return [each for each in _live if each is not position]


def keeps_first_rules() -> bool:
    """Whether the run goes on from a checkpoint with no "seeds", and so must give the orders that its writer would.

    There, loaders of one kind share their seed, `torch.manual_seed` changes no order, a DistributedSampler has
    nbddp's own order, every sampler is given its epochs, and a stream draws from the rank's generators.
    """
    is_run_seeded_anew = seeding.latest is not _seeds.followed and seeding.latest.manual is None
    return _seeds.keeps_first_rules and not is_run_seeded_anew


def for_new_loader(kind: Kind) -> Position:
    for older in [each for each in _live if each.kind == kind and each.peeked_at is not None and each.given is None]:
        del _live[older]  # most likely the last epoch's; if not, its next pass brings it back
    return beside(Position(kind, epoch=_next_pass.get(kind, 0) if context.current is not None else 0))


def beside(model: Position) -> Position:
    """A new position that begins where `model` is."""
    position = Position(model.kind, seed=model.seed, epoch=model.epoch, seedings=_seeds.count)
    _live[position] = None
    _claim(position)
    return position


def _claim(position: Position) -> None:
    for saved in _unclaimed:
        if tuple(saved["kind"]) == position.kind:
            _unclaimed.remove(saved)
            position.seed, position.epoch, position.resume_at = saved["seed"], saved["epoch"], saved["samples"]
            position.given = position.left_at = position.peeked_at = None
            position.seedings, position.has_passed = _seeds.count - saved.get("is_stale", False), True
            position.generator, position.generator_after = saved.get("generator"), None
            return


def seed_of(position: Position) -> int:
    for seed in (position.seed, _seeds.base):
        if seed is not None:
            return seed
    return 0 if context.current is None else context.current.seed


def state() -> dict[str, Any]:
    loaders = [position.state() for position in _live]
    in_a_pass = any(each["samples"] is not None for each in loaders)
    repeats = in_a_pass and (latest_batch.is_drawing or latest_batch.is_unused)
    random_state = randomness.state(latest_batch.random_before if repeats else None)
    loaders += _unclaimed
    return {"loaders": loaders, "next_pass": dict(_next_pass), "seeds": _seeds.state(), "random": random_state}


def set_state(saved: dict[str, Any], random_state: dict[str, Any] | None) -> None:
    global _random_state, _seeds
    seeds = dict(saved.get("seeds") or {})
    pending, epochs = seeds.pop("pending", None), seeds.pop("sampler_epochs", None)
    _seeds = _Seeds(**seeds, count=_seeds.count, is_restored=pending is None, keeps_first_rules=not seeds)
    if pending is not None:
        seeding.note(pending)
    seeding.sampler_epochs = None if epochs is None else Counter(epochs)
    _next_pass.update(saved["next_pass"])
    _unclaimed[:] = saved["loaders"]
    _random_state = random_state if any(each["samples"] is not None for each in _unclaimed) else None
    for position in list(_live):
        _claim(position)


def forget() -> None:
    """After a job, in a process that will be a rank of another."""
    global _random_state, _seeds
    _random_state, _seeds = None, _Seeds()
    vars(latest_batch).update(vars(_LatestBatch()))
    for each in (_next_pass, _live, _unclaimed):
        each.clear()


def rejoin_random_streams() -> None:
    """As a resumed pass goes on. The epoch's first lines have run again, and may have drawn random numbers."""
    if _random_state is not None:
        randomness.set_state(_random_state)
