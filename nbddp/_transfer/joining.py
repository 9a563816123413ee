"""`cat=True`, for `gather` and `parallel_map`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# Gets each part's length, and whether its entries are whole batches. Gives the joined rows to keep, or None for all.
Places = Callable[[list[int], bool], list[int] | None]


def joined(parts: Sequence[Any], places: Places | None = None, path: str = "") -> Any:
    """The parts one after another, along their first dimension. Dicts and tuples are joined item by item."""
    # A rank with no samples has no tensor to give, only an empty list.
    filled = [part for part in parts if not (isinstance(part, (list, tuple, Mapping)) and len(part) == 0)]
    if not filled:
        return next((type(part)() for part in parts if type(part) in (dict, tuple)), [])
    kinds = set(map(_kind, filled))
    if kinds == {"dict"}:
        keys = dict.fromkeys(key for part in filled for key in part)
        columns: dict[Any, list[Any]] = {
            key: [part[key] if len(part) and key in part else [] for part in parts] for key in keys
        }
        return {key: joined(column, places, f"{path}[{key!r}]") for key, column in columns.items()}
    if kinds == {"tuple"}:
        if len(widths := {len(part) for part in filled}) > 1:
            raise ValueError(f"cat=True joins tuples item by item, but these{_at(path)} have {_either(widths)} items.")
        by_item: list[list[Any]] = [[part[at] if len(part) else [] for part in parts] for at in range(len(filled[0]))]
        return tuple(joined(column, places, f"{path}[{at}]") for at, column in enumerate(by_item))
    rows = [[part] if _kind(part) == "text" else part for part in parts]  # a string is one item
    whole = _concatenated([part for part in rows if _kind(part) != "list" or len(part)], kinds, path)
    holds_batches = isinstance(whole, list) and all(
        hasattr(each, "__len__") and _kind(each) != "text" for each in whole
    )
    kept = (
        None
        if places is None
        else places([len(part) if getattr(part, "ndim", 1) else 1 for part in rows], holds_batches)
    )
    if kept is None:
        return whole
    return [whole[at] for at in kept] if isinstance(whole, list) else getattr(whole, "iloc", whole)[kept]


def _concatenated(parts: list[Any], kinds: set[str], path: str) -> Any:
    filled = [part for part in parts if not (isinstance(part, (tuple, Mapping)) and len(part) == 0)]
    if kinds == {"tensor"}:
        return torch.cat([torch.atleast_1d(part) for part in filled])
    if "array" in kinds and kinds <= {"array", "tensor", "list"} and _kind(filled[0]) == "array":
        return sys.modules["numpy"].concatenate([sys.modules["numpy"].atleast_1d(part) for part in filled])
    if kinds == {"table"}:
        return sys.modules["pandas"].concat(filled)
    if kinds <= {"list", "text"} or (isinstance(filled[0], list) and kinds <= {"list", "tuple", "array", "tensor"}):
        return list(itertools.chain.from_iterable(filled))
    names = {type(part).__name__ for part in filled}
    if len(names) > 1:
        raise TypeError(
            f"cat=True joins parts of one type, but these{_at(path)} are of {_either(names)}. Leave cat out."
        )
    raise TypeError(f"cat=True joins tensors, arrays and lists, not a {names.pop()}{_at(path)}. Leave cat out.")


def _kind(part: Any) -> str:
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if isinstance(part, torch.Tensor):
        return "tensor"
    if numpy is not None and isinstance(part, numpy.ndarray):
        return "array"
    if pandas is not None and isinstance(part, (pandas.DataFrame, pandas.Series)):
        return "table"
    if isinstance(part, (str, bytes)):
        return "text"
    if isinstance(part, tuple):  # a DataLoader collates strings into a tuple
        return "list" if all(isinstance(each, (str, bytes)) for each in part) else "tuple"
    return "list" if isinstance(part, (list, range)) else "dict" if isinstance(part, Mapping) else "other"


def _at(path: str) -> str:
    return f" at {path}" if path else ""


def _either(values: set[Any]) -> str:
    return " and ".join(map(str, sorted(values)))
