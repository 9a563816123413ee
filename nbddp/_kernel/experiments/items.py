"""The items of a map."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import data


def indexable(items: Any) -> Any:
    """Give the items in a form that has a length and an index. An iterator is read to its end."""
    if isinstance(items, (str, bytes, Mapping)):
        raise TypeError(f"items is a {type(items).__name__}. Give a list of what the function is to get.")
    has_index = hasattr(type(items), "__len__") and hasattr(type(items), "__getitem__")
    if has_index and not isinstance(items, (data.IterableDataset, deque)):
        return items
    if not isinstance(items, Iterable):
        raise TypeError(
            f"items must be a sequence, tensor, array, DataFrame, data set or iterator, not {type(items).__name__}."
        )
    return list(items)
