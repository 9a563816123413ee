"""One rank's batches of a map-style dataset."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from nbddp._rank import context
from nbddp._rank.distributed import roll_call
from nbddp._rank.loop import fingerprints
from nbddp._training import positions, randomness, ranks
from nbddp._training.data import cuts, feeds, loop_body, ordering, self_split
from nbddp._training.data.cuts import Cut
from nbddp._training.data.feeds import Feed, Layout, Step
from nbddp._training.positions import Position

_COMPARED = 256  # units


class Sampled:
    """A loader's source in one process."""

    def __init__(self, order: ordering.Order, *, exact: bool, is_limited: bool) -> None:
        self.order = order
        self._exact, self._is_limited = exact, is_limited
        self._engines = feeds.Engines()

    def count(self, position: Position) -> int:
        """The number of batches in a pass."""
        return -(-self.units(position) // self.order.share(is_split=True).size)

    def units(self, position: Position) -> int:
        length, is_split = self.order.length(position)
        share = self.order.share(is_split=is_split)
        if self._exact:
            return len(feeds.even_parts(length, share.ranks)[share.rank])
        return -(-share.kept(length) // share.ranks)

    def indices(self, position: Position) -> Iterator[Any]:
        """What this rank's batches are fetched by, for a framework that builds a DataLoader of its own."""
        order, _ = self.order.draw(position)
        share = self.order.share(is_split=bool(self.order.split.is_split))
        if self._exact and isinstance(order, Sequence):
            return map(self._indices_of, cuts.in_blocks(order, share, evenly=False))
        return map(self._indices_of, cuts.interleaved(order, share))

    def begin(self, loader: DataLoader[Any], position: Position, *, evaluates: bool, skip: int) -> Feed:
        order, is_sequential = self.order.draw(position)
        if not evaluates and not self._exact:
            self.order.split.check_for_training()
        is_split = bool(self.order.split.is_split)
        share, made = self.order.share(is_split=is_split), Feed(iter(()), Layout.INTERLEAVED, skip, is_sequential)
        if is_split:
            plan, made.layout, made.may_be_uneven = cuts.interleaved(order, share), Layout.OWN, True
            made.count = share.steps(len(order)) if isinstance(order, Sequence) else None
            counts = roll_call.of_all(("nbddp.loader", "resume"), made.count) if skip and made.count else None
            if counts is not None and skip >= min(counts):
                made.skipped = 0  # from there on, batches were handed over
        elif not evaluates and not self._exact:
            plan = cuts.interleaved(order, share)
        elif not isinstance(order, Sequence):
            plan, made.may_be_uneven = cuts.interleaved(order, share, pads=False), True
        else:
            plan = self._plan_evaluation(made, loader, position, order)
        if self.order.sampling.given is not None or self.order.sampling.shuffle:
            is_comparable = isinstance(order, list) and not is_split
            made.digest = self_split.digest(ordering.plain(order[:_COMPARED]) if is_comparable else is_split)  # type: ignore[index]
        made.steps = self._load(loader, position, itertools.islice(plan, made.skipped, None), made.skipped)
        return made

    def _plan_evaluation(
        self, made: Feed, loader: DataLoader[Any], position: Position, order: Sequence[Any]
    ) -> Iterator[Cut]:
        share = self.order.share(is_split=False)
        length, steps = share.kept(len(order)), share.steps(len(order))
        if length < steps * share.ranks:  # too few units for every rank to have one at every step
            made.may_be_uneven = True
            made.count = min(steps, len(feeds.even_parts(length, share.ranks)[share.rank]))
        if 0 < length < share.ranks:
            made.stand_in = functools.partial(self._load_one, loader, position, Cut([order[0]]))
        is_shuffled = position.kind[1]
        if not self._exact and share.ranks > 1 and (self._is_limited or is_shuffled or loop_body.gathers()):
            made.layout = Layout.BY_STEP
            return cuts.by_step(order, share)
        made.layout = Layout.BLOCKS
        return cuts.in_blocks(order, share, evenly=not self._exact)

    def _indices_of(self, cut: Cut) -> Any:
        if not self.order.has_whole_batches:
            return cut.units
        return list(cut.units[0]) if self.order.sampling.has_batches else cut.units[0]

    def _engine(self, loader: DataLoader[Any], *, is_a_pass: bool = True, **options: Any) -> DataLoader[Any]:
        sampling, queue = self.order.sampling, _Queue(compares_datasets=is_a_pass and self.order.split.stated is None)
        if sampling.batch_size is None and not sampling.has_batches:
            return feeds.engine(loader, sampling.dataset, batch_size=None, sampler=queue, **options)
        return feeds.engine(loader, sampling.dataset, batch_sampler=queue, **options)

    def _load(self, loader: DataLoader[Any], position: Position, plan: Iterator[Cut], first: int) -> Iterator[Step]:
        taken = self._engines.take(loader, lambda: self._engine(loader))
        engine, (ahead, plan) = taken[0], itertools.tee(plan)
        wanted: Iterator[Any] = map(self._indices_of, ahead)
        if loader.num_workers:
            origin = positions.seed_of(position), position.epoch, ranks.rank()
            wanted = (_Seeded(indices, (*origin, at)) for at, indices in enumerate(wanted, first))
        _queue_of(engine).wanted = wanted
        has_indices, is_batched = not self.order.has_whole_batches, engine.batch_sampler is not None
        try:
            for batch, (units, repeats) in zip(feeds.start(engine, position), plan, strict=False):
                if not has_indices:
                    rows = len(units[0]) if is_batched else fingerprints.batch_length(batch) or 1
                    yield Step(batch, rows, rows * repeats)
                elif 0 < repeats < len(units):
                    trimmed = functools.partial(self._load_one, loader, position, Cut(units[:-repeats]))
                    yield Step(batch, len(units), repeats, trimmed)
                else:
                    yield Step(batch, len(units), repeats)
        finally:
            self._engines.give_back(taken)

    def _load_one(self, loader: DataLoader[Any], position: Position, cut: Cut) -> Any:
        engine = self._engine(loader, is_a_pass=False, num_workers=min(1, loader.num_workers), persistent_workers=False)
        _queue_of(engine).wanted = iter([self._indices_of(cut)])
        (batch,) = feeds.start(engine, position, ranks.rank())
        return batch


class _Queue:
    """An engine's sampler, which each pass fills."""

    def __init__(self, *, compares_datasets: bool) -> None:
        self.wanted: Iterator[Any] = iter(())
        self._nbddp_compares_datasets = compares_datasets  # read by the rank's checks

    def __iter__(self) -> Iterator[Any]:
        return self.wanted


def _queue_of(engine: Any) -> _Queue:
    queue: _Queue = engine.sampler if engine.batch_sampler is None else engine.batch_sampler
    return queue


class _Seeded:
    """A batch's indices, with a seed. Which worker loads it then makes no difference."""

    def __init__(self, indices: Any, origin: tuple[int, ...]) -> None:
        self._indices, self._origin = indices, origin

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker unpickles it just before it loads the batch. With no workers, `save` has the random state.
        return _seed_worker, (self._indices, self._origin)


def _seed_worker(indices: Any, origin: tuple[int, ...]) -> Any:
    context.seed_the_cpu(randomness.mix(*origin))
    return indices
