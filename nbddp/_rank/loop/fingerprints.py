"""Small summaries by which ranks are compared. None calls `__getitem__`, which may be slow or draw random numbers."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch.utils.data import Dataset

from nbddp._devices import accelerator
from nbddp._protocol.messages import WeightSample

_ROWS = 64
_VALUES = 2048
_WEIGHT_VALUES = 16
_DEPTH = 4
_PLAIN = (bool, int, float, str, bytes, os.PathLike)


def may_read_weights() -> bool:
    return not accelerator.is_capturing(accelerator.current())


@torch.no_grad()
def of_weights(parameters: Sequence[torch.Tensor], *, thoroughly: bool) -> list[WeightSample]:
    """Some values of each. With `thoroughly` also its sum and its norm, which see a change in a few rows."""
    parts = [_numbers_of(each, thoroughly) for each in parameters]
    numbers = {}
    for device in {part.device for part in parts}:  # one copy from each
        numbers[device] = iter(torch.cat([part for part in parts if part.device == device]).tolist())
    found = [list(itertools.islice(numbers[part.device], len(part))) for part in parts]
    return [WeightSample(each[2:], *each[:2]) if thoroughly else WeightSample(each) for each in found]


def _numbers_of(parameter: torch.Tensor, thoroughly: bool) -> torch.Tensor:
    is_dense = parameter.layout is torch.strided and not parameter.is_meta and type(parameter.data) is torch.Tensor
    if not is_dense or not parameter.numel() or not (parameter.is_complex() or parameter.is_floating_point()):
        return torch.zeros(0, device="cpu")
    data = torch.view_as_real(parameter.data) if parameter.is_complex() else parameter.data
    if data.element_size() < 2:  # few operators take these
        return torch.zeros(0, device="cpu")
    values = _strided(data, _WEIGHT_VALUES).float()
    if not thoroughly:
        return values
    wide = torch.promote_types(data.dtype, torch.float32)
    return torch.cat([torch.stack([data.sum(dtype=wide), torch.linalg.vector_norm(data, dtype=wide)]).float(), values])


def of_batch(batch: Any, most: int = _VALUES) -> int | None:
    """From at most so many values of each tensor. None for a batch that holds nothing that can be compared."""
    leaves = list(_leaves(batch, _DEPTH, most))
    return _digest(leaves) if leaves else None


def batch_length(batch: Any, depth: int = _DEPTH) -> int | None:
    """That of its first tensor."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() and not batch.is_nested else None
    parts = list(batch.values()) if isinstance(batch, Mapping) else batch if isinstance(batch, (list, tuple)) else ()
    lengths = (batch_length(part, depth - 1) for part in parts[: 8 if depth else 0])
    return next((length for length in lengths if length is not None), None)


def of_samples(dataset: Any) -> dict[str, int]:
    """The dataset's length, and a digest of each part that has an entry per sample, by its path."""
    found = {"length": len(dataset)}
    for path, part, length in _parts(dataset, "", _DEPTH):
        if (rows := _rows(part, length)) is not None:
            found[path] = _digest(rows)
    return found


def of_dataset(dataset: Any) -> int | None:
    """All that might make two ranks' datasets differ. None if it holds no data, or looks at the rank."""
    samples = of_samples(dataset)
    parts = list(_parts(dataset, "", _DEPTH))
    getters = [getattr(type(each), "__getitem__", None) for each in (dataset, *(part for _, part, _ in parts))]
    names = [name for getter in getters for name in getattr(getattr(getter, "__code__", None), "co_names", ())]
    if len(samples) == 1 or any("rank" in name.lower() for name in names):
        return None
    return _digest([samples, [(path, part) for path, part, _ in parts if isinstance(part, _PLAIN)]])


def _parts(dataset: Any, path: str, depth: int) -> Iterator[tuple[str, Any, int]]:
    """What a dataset holds, each with the length of the dataset that holds it."""
    length = len(dataset)
    held = dict(getattr(dataset, "__dict__", {"": dataset}))
    getter = getattr(type(dataset), "__getitem__", None)
    if getattr(getter, "__module__", None) == "__main__" and hasattr(getter, "__code__"):
        namespace = vars(sys.modules["__main__"])
        held.update({name: namespace[name] for name in getter.__code__.co_names if name in namespace})  # type: ignore[union-attr]
    if isinstance(dataset, torch.Tensor):
        held[""] = dataset
    for name, value in list(held.items()):
        if type(value) in (list, tuple, dict) and len(value) <= 16:  # of columns, or of datasets
            columns = value.items() if isinstance(value, dict) else enumerate(value)
            held.update({f"{name}[{key}]": each for key, each in columns if not isinstance(each, (str, bytes))})
    for name, value in held.items():
        yield f"{path}.{name}", value, length
        is_inner = isinstance(value, Dataset) or name == "dataset"
        if depth and is_inner and hasattr(value, "__len__"):
            yield from _parts(value, f"{path}.{name}", depth - 1)


def _rows(part: Any, length: int) -> list[Any] | None:
    if type(part).__module__.startswith("datasets.table"):
        is_selection = part.column_names == ["indices"]
        return list(part.column(0)[:_ROWS].to_pylist()) if is_selection else None
    if type(part).__module__.startswith("pandas"):
        part = list(part.index) if len(part) == length else None
    if not (isinstance(part, (list, tuple, range)) or bool(getattr(part, "ndim", False))) or len(part) != length:
        return None
    rows = _spread(part, _ROWS)
    if any(row is None for row in rows):  # a cache, which each rank fills with its own share
        return None
    return [leaf for row in rows for leaf in _leaves(row, 2, 16)] or None


def _leaves(item: Any, depth: int, most: int = _VALUES) -> Iterator[Any]:
    if isinstance(item, _PLAIN):
        yield item
    elif isinstance(item, torch.Tensor):
        if item.layout is torch.strided and not item.is_nested and not item.is_meta:
            yield _values(item, most)
    elif hasattr(item, "__array_interface__") and hasattr(item, "flat"):
        yield item.flat[:: max(1, item.size // most)].tolist() if item.dtype != object else None
    elif depth and isinstance(item, (Mapping, list, tuple)):
        for part in _spread(list(item.values()) if isinstance(item, Mapping) else item, 16):
            yield from _leaves(part, depth - 1, most)


def _values(tensor: torch.Tensor, most: int) -> list[Any]:
    return _strided(tensor.detach(), most).tolist()


def _strided(tensor: torch.Tensor, most: int) -> torch.Tensor:
    # An odd stride does not keep to one column of a tensor whose sides are powers of two.
    return tensor.reshape(-1)[:: (tensor.numel() // most) | 1]


def _spread(items: Any, most: int) -> list[Any]:
    return [items[index] for index in range(0, len(items), max(1, len(items) // most))]


def _digest(value: Any) -> int:
    return xxhash.xxh3_64_intdigest(repr(value).encode(errors="replace"))
