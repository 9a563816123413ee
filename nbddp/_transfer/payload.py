"""What a launch and a cell send, beside the notebook's variables."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass
class Payload:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    roots: dict[str, Any]  # the function and its arguments, by the names that messages use
    stateful: list[Any]  # what is updated in place, with all that it holds
    models: dict[str, nn.Module]  # the outermost modules, by name
    patches: list[tuple[Any, str, Any]]  # objects that the notebook put into the user's own modules


@dataclass
class CellCode:
    body: types.CodeType
    last: types.CodeType | None  # the final expression, if its value is to be shown
    source: list[str]
    imports: list[str]  # submodules that the code reaches through a package's name
    patches: list[tuple[Any, str, Any]]
