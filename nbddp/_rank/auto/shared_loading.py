"""Each batch of a map-style DataLoader is loaded by one rank, exactly as one process would, and sent to the others.

With workers, every rank starts them all, so that each has its usual seed, and only each n-th of them loads. Without,
the ranks load their next batches side by side, unless loading draws random numbers: then they must take turns.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import dataloader

from nbddp._compat import internals
from nbddp._devices import accelerator, copies, object_collectives, random_streams
from nbddp._devices.random_states import Streams
from nbddp._rank.auto import generators, mirroring, nests
from nbddp._rank.auto.stand_ins import StandIns
from nbddp._security import signing

_DRAW_AT_ONCE = (data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_SCALARS = (bool, int, float, str, type(None))
_TURNS = "_nbddp_turns"
_Fetcher = internals.find(dataloader, "_utils.fetch._MapDatasetFetcher")
_fetch = internals.find(_Fetcher, "fetch")


class _FromWorker(NamedTuple):
    owner: int
    batch: Any  # None on the other ranks


class _Apart(NamedTuple):
    """Stands for a tensor that is sent by itself, without a copy."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_device: bool


def install(stand_ins: StandIns, mirror: mirroring.Mirror) -> None:
    _receive_from_workers()
    loaders: weakref.WeakSet[Any] = weakref.WeakSet()

    def start(original: Any, loader: Any) -> Any:
        if mirroring.of_the_program() is None:
            return original(loader)
        loaders.add(loader)
        is_shared = not isinstance(loader.dataset, data.IterableDataset) and not _is_in_memory(loader.dataset)
        own_start = loader.worker_init_fn
        if is_shared and _fetch is not None:
            loader.worker_init_fn = functools.partial(_start_worker, mirror.rank, mirror.size, own_start)
        try:
            with mirror.privately():
                batches = original(loader)
        finally:
            loader.worker_init_fn = own_start
        if loader.num_workers:
            vars(batches)["_in_order"] = True
        elif is_shared:
            vars(batches)[_TURNS] = _Turns(loader, mirror.size)
        return batches

    def next_batch(original: Any, batches: Any) -> Any:
        turns = vars(batches).get(_TURNS)
        if turns is None or mirroring.of_the_program() is None:
            return original(batches)
        return turns.next_batch(mirror, batches, original)

    def end_workers() -> None:
        """Those that persist would go on leaving batches to other ranks."""
        for loader in list(loaders):
            vars(loader)["_iterator"] = None

    stand_ins.method(data.DataLoader, "_get_iterator", start)
    stand_ins.method(internals.find(dataloader, "_SingleProcessDataLoaderIter"), "_next_data", next_batch)
    stand_ins.callback(end_workers)


def _start_worker(rank: int, ranks: int, own_start: Any, worker: int) -> None:
    """In a worker, which may be a new interpreter."""
    owner, info = worker % ranks, data.get_worker_info()

    def fetch(fetcher: Any, indices: Any) -> Any:
        if info is None or fetcher.dataset is not info.dataset:  # of a loader within the dataset
            return _fetch(fetcher, indices)
        return _FromWorker(owner, _fetch(fetcher, indices) if owner == rank else None)

    _Fetcher.fetch = fetch
    if own_start is not None:
        own_start(worker)


@functools.cache
def _receive_from_workers() -> None:
    """For good, since a pass may stay open from one cell to the next."""
    cls = internals.find(dataloader, "_MultiProcessingDataLoaderIter")
    original = internals.find(cls, "_next_data")

    def next_batch(batches: Any) -> Any:
        if type(loaded := original(batches)) is not _FromWorker:
            return loaded
        if (mirror := mirroring.of_the_program()) is None:
            raise RuntimeError("This pass began under auto=True, and its ranks load together. Draw from it there.")
        return _sent(mirror, loaded.owner, loaded.batch)[0]

    if original is not None:
        type.__setattr__(cls, "_next_data", next_batch)


def _is_in_memory(dataset: Any) -> bool:
    """Then to read a batch costs less than to send it."""
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) in (data.TensorDataset, torch.Tensor, list, tuple, range)


class _Turns:
    """One pass with no workers."""

    def __init__(self, loader: Any, ranks: int) -> None:
        batched = type(loader.batch_sampler) is data.BatchSampler
        sampler = loader.batch_sampler.sampler if batched else loader.sampler if loader.batch_sampler is None else None
        self._dataset, self._ranks = loader.dataset, ranks
        self._generators = generators.Own([loader.dataset, loader.collate_fn])
        self._may_read_ahead = type(sampler) in _DRAW_AT_ONCE and not getattr(sampler, "replacement", False)
        self._ahead: deque[Any] = deque()  # indices
        self._own: tuple[int, Any] | None = None  # a batch that was loaded ahead, under its number
        self._count, self._settings = 0, self._read_settings()

    def _read_settings(self) -> list[Any]:
        return [each for each in getattr(self._dataset, "__dict__", {}).values() if type(each) in _SCALARS]

    def _random_state(self) -> tuple[Streams, list[Any]]:
        return random_streams.read(with_device=False), self._generators.read()

    def _set_random_state(self, state: tuple[Streams, list[Any]]) -> None:
        random_streams.write(state[0])
        self._generators.write(state[1])

    def next_batch(self, mirror: mirroring.Mirror, batches: Any, load_next: Any) -> Any:
        def load(indices: Any) -> Any:
            rest, vars(batches)["_sampler_iter"] = vars(batches)["_sampler_iter"], iter([indices])
            try:
                with mirror.privately():
                    return load_next(batches)
            finally:
                vars(batches)["_sampler_iter"] = rest

        if self._settings != self._read_settings():  # the loop has changed the dataset
            self._own = None
        if not self._ahead:
            wanted = self._ranks if self._may_read_ahead and self._count else 1
            self._ahead.extend(itertools.islice(vars(batches)["_sampler_iter"], wanted))
            if len(self._ahead) > 1:
                self._load_ahead(mirror.rank, load)
        if not self._ahead:
            raise StopIteration
        indices, owner, batch, drawn_to = self._ahead.popleft(), self._count % self._ranks, None, None
        if owner == mirror.rank and self._own is not None and self._own[0] == self._count:
            batch, self._own = self._own[1], None
        elif owner == mirror.rank:
            before, batch = self._random_state(), load(indices)
            drawn_to = after if (after := self._random_state()) != before else None
        batch, drawn_to = _sent(mirror, owner, batch, drawn_to)
        if drawn_to is not None:
            self._set_random_state(drawn_to)
            self._may_read_ahead = False
            mirror.note(
                "turns",
                f"Loading from {type(self._dataset).__name__} draws random numbers, so the ranks load one after "
                f"another, to get those of one process. With num_workers={self._ranks} or more they load side by side.",
            )
        self._count, self._settings = self._count + 1, self._read_settings()
        return batch

    def _load_ahead(self, rank: int, load: Any) -> None:
        """A batch that fails, or that draws random numbers, is loaded again when its turn has come."""
        place = (rank - self._count) % self._ranks
        if place >= len(self._ahead):
            return
        before = self._random_state()
        try:
            self._own = self._count + place, load(self._ahead[place])
        except Exception:
            self._own = None
        if self._random_state() != before:
            self._own = None
            self._set_random_state(before)


def _sent(mirror: mirroring.Mirror, owner: int, batch: Any, extra: Any = None) -> tuple[Any, Any]:
    """A collective that gives the owner's batch, and something small beside it."""
    tensors, content = {}, bytearray()
    if owner == mirror.rank:
        tensors = {path: leaf for path, leaf in nests.leaves(batch).items() if _goes_apart(leaf)}
        apart = {path: _Apart(tuple(each.shape), each.dtype, not each.is_cpu) for path, each in tensors.items()}
        content = signing.dumps((nests.replaced(batch, dict.fromkeys(apart)), apart, extra), object_collectives.Pickler)
    length = mirror.meet("the loading of a batch", number=len(content))[owner]
    content = content or bytearray(length)
    dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), owner, mirror.channel)
    if owner == mirror.rank:
        for tensor in tensors.values():
            dist.broadcast(copies.flat_bytes(tensor.cpu().contiguous()), owner, mirror.channel)
        return batch, extra
    batch, apart, extra = signing.loads(content, f"rank {owner}")
    for path, (shape, dtype, is_on_device) in apart.items():
        tensors[path] = torch.empty(shape, dtype=dtype, device="cpu")
        dist.broadcast(copies.flat_bytes(tensors[path]), owner, mirror.channel)
        if is_on_device:
            tensors[path] = tensors[path].to(accelerator.current())
    return nests.replaced(batch, tensors), extra


def _goes_apart(leaf: Any) -> bool:
    is_plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided and not (leaf.is_nested or leaf.is_quantized)
    return is_plain and leaf.numel() > 0 and not leaf.requires_grad
