"""What a launch and a cell send, beside the notebook's variables."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from nbddp._devices.random_states import Streams
from nbddp._transfer.state.modes import Modes


@dataclass
class Preamble:
    """What a rank does before the user's code."""

    imports: list[str] = field(default_factory=list)  # that the notebook made for their effects
    # Where earlier ranks had a DDP wrapper and the notebook has the bare model: an object, or None for the notebook's
    # variables, with the attribute's name and DDP's options.
    to_wrap: list[tuple[Any, Any, dict[str, Any]]] = field(default_factory=list)
    clears_caches: bool = False
    submodules: list[str] = field(default_factory=list)  # that the notebook imported, for ranks that use their package
    modes: Modes = field(default_factory=Modes)  # of the `with` blocks around a launch


@dataclass
class Payload:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    roots: dict[str, Any]  # the function and its arguments, by the names that messages use
    stateful: list[Any]  # what is updated in place, with all that it holds
    models: dict[str, nn.Module]  # the outermost modules, by name
    companions: dict[str, Any]  # the rest of `stateful`, such as optimizers, by name
    carried: dict[str, Any]  # by the name of a hidden variable; see `slots.py`
    preamble: Preamble
    brought: dict[str, Any]  # the variables and arguments of `bring_back`, with None for one that the job makes


@dataclass
class CellCode:
    body: types.CodeType
    last: types.CodeType | None  # the final expression, if its value is to be shown
    source: list[str]
    imports: list[str]  # submodules that the code reaches through a package's name
    preamble: Preamble = field(default_factory=Preamble)
    independent: bool = False  # the ranks' models are meant to differ
    auto: bool = False
    streams: Streams | None = None  # the notebook's, for such a cell to go on with
