"""Batches from a loader worker to its parent, without /dev/shm, and with no descriptor held per tensor."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._transfer.memory.segment import Segment, view_of

_IN_THE_PIPE = 1 << 18  # bytes; up to here, passing a descriptor costs more than the copy


class StartWorker:
    """A `worker_init_fn`, around the user's own."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then = then

    def __call__(self, worker: int) -> None:
        avoid_dev_shm()
        if self._then is not None:
            self._then(worker)


def avoid_dev_shm() -> None:
    """For a worker's own process."""
    storage: Any = torch.UntypedStorage
    if internals.find(storage, "_new_shared") is not None:  # where batches are stacked
        setattr(storage, "_new_shared", classmethod(lambda cls, size, device="cpu": cls(size, device=device)))  # noqa: B010
    reduction.ForkingPickler.register(storage, _reduce)


def _reduce(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    content = view_of(storage.data_ptr(), storage.nbytes()) if storage.nbytes() else memoryview(b"")
    if len(content) <= _IN_THE_PIPE:
        return _from_bytes, (bytes(content),)
    with Segment() as segment:
        segment.write(len(content), [content])
        return _from_segment, (reduction.DupFd(segment.fd), len(content))


def _from_bytes(content: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(content), device="cpu")
    if content:
        view_of(storage.data_ptr(), len(content))[:] = content
    return storage


def _from_segment(handle: Any, length: int) -> torch.UntypedStorage:
    with Segment(handle.detach()) as segment:
        return torch.frombuffer(segment.map()[:length], dtype=torch.uint8).untyped_storage()
