"""`cat=True`, for `gather` and `parallel_map`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import torch


def joined(parts: list[Any]) -> Any:
    # A rank with no samples has no tensor to give, only an empty list.
    parts = [part for part in parts if not (isinstance(part, list) and not part)] or [[]]
    first, numpy = parts[0], sys.modules.get("numpy")
    if isinstance(first, torch.Tensor):
        return torch.cat([torch.atleast_1d(part) for part in parts])
    if numpy is not None and isinstance(first, numpy.ndarray):
        return numpy.concatenate([numpy.atleast_1d(part) for part in parts])
    if (pandas := sys.modules.get("pandas")) is not None and isinstance(first, (pandas.DataFrame, pandas.Series)):
        return pandas.concat(parts)
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(first, Mapping):
        return {key: joined([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return tuple(joined(list(column)) for column in zip(*parts, strict=True))
    raise TypeError(f"cat=True joins tensors, arrays and lists, not a {type(first).__name__}. Leave cat out.")
