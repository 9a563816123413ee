"""The DataLoader that `loader` returns."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from nbddp._rank.distributed import roll_call
from nbddp._training import positions, ranks
from nbddp._training.data import loop_body, subclassed
from nbddp._training.data.ordering import Order, Sampling
from nbddp._training.data.passes import Pass
from nbddp._training.data.sampling import Sampled
from nbddp._training.data.streaming import Streamed
from nbddp._training.positions import Position


@dataclass(eq=False)
class Recipe:
    """What a loader was asked for. It has no rank in it, since it may be made in the notebook and sent to all."""

    sampling: Sampling | None  # None for a stream
    stream: Any  # or a DataLoader that makes its batches in a way of its own: each rank runs it, and keeps every n-th
    subclass: DataLoader[Any] | None  # the user's own DataLoader, unless its class is torch's
    batch_size: int | None
    drop_last: bool
    already_split: bool | None
    exact: bool
    limit: int | None
    follows_changes: bool  # its workers persist without the user having asked
    # For training, and under no_grad. There are more while several passes are open at once.
    lanes: tuple[list[Position], list[Position]]

    @property
    def running(self) -> _Running:
        if self not in _running:
            source: Sampled | Streamed
            if self.sampling is None:
                options = {"drop_last": self.drop_last, "exact": self.exact}
                source = Streamed(self.stream, self.batch_size, self.already_split, **options)
            else:
                order = Order(self.sampling, self.already_split)
                source = Sampled(order, exact=self.exact, is_limited=self.limit is not None)
            _running[self] = _Running(source)
        return _running[self]


@dataclass
class _Running:
    """What a loader has in one process."""

    source: Any
    open: dict[Position, weakref.ref[Pass]] = field(default_factory=dict)
    evaluated: int | None = None  # the batches of the last evaluation


_running: weakref.WeakKeyDictionary[Recipe, _Running] = weakref.WeakKeyDictionary()


class _View:
    """Shows a loader's share as a sampler, with the attributes of the user's own."""

    _nbddp_of_one_rank = True
    _recipe: Recipe

    def __getattr__(self, name: str) -> Any:
        sampling = None if name.startswith("_") else self._recipe.sampling
        if sampling is None or sampling.given is None:
            raise AttributeError(f"This loader's sampler has no attribute {name!r}.")
        return getattr(sampling.given, name)

    def set_epoch(self, epoch: int) -> None:
        """Not needed, as each pass has a new order. It makes the next pass that of `epoch`."""
        for lane in self._recipe.lanes:
            lane[0].set_epoch(epoch)
        self._recipe.running.source.order.set_epoch(epoch)

    def _batches(self) -> Iterator[Any]:
        batches: Iterator[Any] = self._recipe.running.source.indices(self._recipe.lanes[0][0])
        return batches


class ShareSampler(_View, DistributedSampler[Any]):
    """Of its base it has only the name, by which Lightning knows not to shard it again."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __len__(self) -> int:
        return int(self._recipe.running.source.units(self._recipe.lanes[0][0]))

    def __iter__(self) -> Iterator[Any]:
        return self._batches() if self._recipe.batch_size is None else itertools.chain.from_iterable(self._batches())


class ShareBatchSampler(_View, BatchSampler):
    def __init__(self, sampler: ShareSampler, batch_size: int, drop_last: bool) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self._recipe = sampler._recipe

    def __len__(self) -> int:
        return int(self._recipe.running.source.count(self._recipe.lanes[0][0]))

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches()


class Loader(DataLoader[Any]):
    """A DataLoader over one rank's share, whose batches are on that rank's device.

    It holds the options. Each pass is loaded by a plain DataLoader that is built from them.
    """

    _is_accelerate_prepared = True  # or accelerate would shard the share
    _nbddp_of_one_rank = True

    def __init__(self, dataset: Any, *args: Any, recipe: Recipe, **options: Any) -> None:
        """Lightning copies a loader by giving this its attributes."""
        super().__init__(dataset, *args, **options)
        self.recipe = recipe

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "recipe" not in vars(self) or self.recipe.subclass is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.recipe.subclass, name)

    def __setattr__(self, name: str, value: Any) -> None:
        subclass = self.recipe.subclass if "recipe" in vars(self) else None
        if subclass is not None and name not in vars(self) and hasattr(subclass, name):
            setattr(subclass, name, value)
        else:
            super().__setattr__(name, value)

    def __iter__(self) -> Any:
        # To predict, Lightning copies a loader with a batch sampler of its own around this one's, to note the indices.
        is_a_copy = self.recipe.sampling is not None and not isinstance(self.batch_sampler, _View | None)
        return super().__iter__() if is_a_copy and self.recipe.subclass is None else self._next_pass()

    def _next_pass(self) -> Generator[Any, None, None]:
        recipe, running, evaluates = self.recipe, self.recipe.running, loop_body.only_evaluates()
        sampling, subclass = recipe.sampling, recipe.subclass
        position = self._free_position(recipe.lanes[evaluates])
        position.per_step = (recipe.batch_size or 1) * ranks.team()[1]
        is_random = sampling is None or sampling.shuffle or sampling.given is not None or self.num_workers > 0
        skip = position.begin_pass(is_random=is_random)
        if subclass is recipe.stream or (subclass is not None and not subclassed.has_own_pass(subclass)):
            subclass = None
        try:
            feed = running.source.begin(self, position, evaluates=evaluates, skip=skip if subclass is None else 0)
        except BaseException:
            position.given = None
            raise
        if subclass is not None:
            feed.steps = subclassed.through(subclass, feed.steps)
            feed.may_be_uneven, feed.count, feed.read_ahead, feed.stand_in = True, None, 1, None
        this = Pass(position, feed, recipe.batch_size, recipe.limit)
        running.open[position] = weakref.ref(this)
        try:
            yield from this.batches()
        finally:
            if this.is_current:
                del running.open[position]
            if evaluates:
                running.evaluated = this.length

    def _free_position(self, lane: list[Position]) -> Position:
        """In `zip(batches, batches)` each pass has a position, and so an order, of its own."""
        opened = self.recipe.running.open
        if (free := next((each for each in lane if each not in opened), None)) is not None:
            return free
        earlier = opened[lane[-1]]()
        assert earlier is not None
        may_go_on = earlier.is_at_first_batch and not positions.keeps_first_rules()
        if may_go_on and roll_call.of_all(("nbddp.loader", "beside", lane[-1].kind)) is not None:
            lane.append(positions.beside(lane[-1]))
        else:
            earlier.is_current = False
        return lane[-1]

    def __len__(self) -> int:
        recipe, running = self.recipe, self.recipe.running
        if running.evaluated is not None and not torch.is_grad_enabled() and not running.open:
            return running.evaluated  # which may be one short of the other ranks'
        count = int(running.source.count(recipe.lanes[0][0]))
        return count if recipe.limit is None else min(count, recipe.limit)
