"""`parallel_map`, on its ranks: take a chunk of the items, send its results, and ask for the next."""

from __future__ import annotations

import atexit
import contextlib
import reprlib
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import data

from nbddp._protocol.chunks import ChunkResult
from nbddp._rank import context
from nbddp._training.batches import map_tensors
from nbddp._transfer import values

_PLAIN = frozenset([int, float, str, bool, bytes, type(None)])
_ALWAYS_LOADS = _PLAIN | {torch.Tensor}
_MOST_UNSENDABLE = 5  # results that end the map if they are a rank's first, since the function is then at fault
_LONGEST = 0.25  # seconds on one chunk, after which the rest of it is handed back for any rank to take


def run(fn: Callable[[Any], Any], items: Any, batch_size: int | None) -> None:
    assert context.current is not None
    context.current.is_alone = True
    _Worker(context.current, fn, _reader(items, batch_size), batch_size).work()


def _reader(items: Any, size: int | None) -> Callable[[int], Any]:
    """Gives an item or a batch by its index."""
    rows = getattr(items, "iloc", items)
    if size is None:
        return lambda at: rows[at]
    is_data_set = isinstance(items, data.Dataset) or not hasattr(type(items), "__iter__")
    if not is_data_set:
        return lambda at: rows[at * size : (at + 1) * size]
    fetch = getattr(items, "__getitems__", None) or (lambda indices: [items[each] for each in indices])
    return lambda at: data.default_collate(fetch(list(range(at * size, min((at + 1) * size, len(items))))))


class _Worker:
    def __init__(
        self, rank: context.Context, fn: Callable[[Any], Any], read: Callable[[int], Any], size: int | None
    ) -> None:
        self._rank, self._fn, self._read, self._batch_size = rank, fn, read, size
        self._start = 0
        self._results: list[Any] = []
        self._sendable, self._unsendable = 0, list[Exception]()

    def work(self) -> None:
        atexit.register(self._send_the_rest)  # when another rank has failed
        try:
            report: ChunkResult | None = None
            while (chunk := self._rank.ask(("next", report))) is not None:
                if chunk[0] == chunk[1]:
                    report = None
                    time.sleep(0.005)
                    continue
                self._start, self._results = chunk[0], []
                began = time.monotonic()
                self._apply(chunk[0], chunk[1], began + _LONGEST)
                report = ChunkResult(
                    self._start, len(self._results), self._pack(self._results), time.monotonic() - began
                )
                if len(self._unsendable) >= _MOST_UNSENDABLE and not self._sendable:
                    raise self._unsendable[0]
        except BaseException:
            self._send_the_rest()
            raise
        self._results = []

    def _apply(self, start: int, end: int, deadline: float) -> None:
        fn, read, keep, now = self._fn, self._read, self._results.append, time.monotonic
        is_on_device = self._rank.device.type != "cpu"
        for at in range(start, end):
            try:
                result = fn(read(at))
                if type(result) not in _PLAIN:
                    result = map_tensors(result, _off_the_device if is_on_device else _own)
                keep(result)
            except Exception as error:
                error.add_note(f"It was raised for {self._name(at)}.")
                raise
            if now() > deadline:
                return

    def _name(self, at: int) -> str:
        if self._batch_size is not None:
            return f"batch {at}, which starts at item {at * self._batch_size}"
        try:
            return f"item {at}: {reprlib.repr(self._read(at))}"
        except Exception:
            return f"item {at}"

    def _pack(self, results: list[Any]) -> bytes | list[bytes]:
        """Pack each result apart, so that one that does not load costs no other. Those that always load go as one."""
        if _ALWAYS_LOADS.issuperset(map(type, results)):
            with contextlib.suppress(Exception):  # the failure is met again below, with its item
                packed = values.dumps(results)
                self._sendable += len(results)
                return packed
        return [self._pack_one(self._start + at, result) for at, result in enumerate(results)]

    def _pack_one(self, at: int, result: Any) -> bytes:
        """A result that cannot be sent arrives as its error."""
        try:
            packed = values.dumps(result)
        except Exception as error:
            error.add_note(f"The result for {self._name(at)} cannot be sent to the notebook.")
            self._unsendable.append(error)
            return values.dumps_error(error)
        self._sendable += 1
        return packed

    def _send_the_rest(self) -> None:
        if results := list(self._results):
            self._rank.tell(("done", ChunkResult(self._start, len(results), self._pack(results), 0.0)))


def _own(tensor: torch.Tensor) -> torch.Tensor:
    """Without its graph, and safe from a function that reuses its buffer."""
    return tensor.detach().clone()


def _off_the_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
