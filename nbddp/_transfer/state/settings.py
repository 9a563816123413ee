"""Torch's global settings, read in one process and set in another. Neither touches a GPU."""

from __future__ import annotations

import contextvars
import functools
import importlib
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.deterministic
from torch.utils.hooks import RemovableHandle

from nbddp._compat import internals
from nbddp._devices import accelerator, flags

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

_CONFIG_MODULES = ("torch._dynamo.config", "torch._inductor.config")
_PLAIN = frozenset([bool, int, float, str, type(None)])


def _attribute(path: str) -> _Setting:
    owner, _, name = path.rpartition(".")
    get = functools.partial(operator.attrgetter(path), torch)
    return get, lambda value: setattr(operator.attrgetter(owner)(torch), name, value)


def _calls(getter: str, setter: str) -> _Setting:
    get = operator.attrgetter(getter)
    return lambda: get(torch)(), lambda value: operator.attrgetter(setter)(torch)(value)


def _default_device() -> str | None:
    # torch.get_default_device() would start the device to find out the index.
    context = internals.find(torch, "_GLOBAL_DEVICE_CONTEXT.device_context")
    return None if context is None else str(context.device.type)


def _set_default_device(kind: str | None) -> None:
    on_a_device = kind is not None and accelerator.is_device(torch.device(kind))
    torch.set_default_device(accelerator.current().type if on_a_device else kind)


def _raise_hook_counter(count: int) -> None:
    # Hooks are stored by this number, so a new hook could otherwise take the place of one that was sent.
    RemovableHandle.next_id = max(RemovableHandle.next_id, count)


_ATTRIBUTES = [
    *flags.ATTRIBUTES,
    *(f"backends.mkldnn.{name}" for name in ("enabled", "deterministic")),
    "backends.quantized.engine",
    "utils.deterministic.fill_uninitialized_memory",
    # The finer precision flags come after the older ones, which also set them.
    *(f"backends.{owner}fp32_precision" for owner in ("", "mkldnn.", "mkldnn.matmul.")),
    *flags.PRECISIONS,
]

_SETTINGS: dict[str, _Setting] = {
    "default_dtype": _calls("get_default_dtype", "set_default_dtype"),
    "default_device": (_default_device, _set_default_device),
    "matmul_precision": _calls("get_float32_matmul_precision", "set_float32_matmul_precision"),
    "deterministic": (
        lambda: torch.get_deterministic_debug_mode(),
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    "grad": _calls("is_grad_enabled", "set_grad_enabled"),
    "anomaly": _calls("is_anomaly_enabled", "set_anomaly_enabled"),
    "sharing": _calls("multiprocessing.get_sharing_strategy", "multiprocessing.set_sharing_strategy"),
    "hub": (lambda: internals.find(torch.hub, "_hub_dir") or NotImplemented, torch.hub.set_dir),
    "printing": (
        lambda: dict(internals.find(torch, "_tensor_str.PRINT_OPTS.__dict__", {})),
        lambda options: torch.set_printoptions(**options),
    ),
    "hook_counter": (lambda: RemovableHandle.next_id, _raise_hook_counter),
    **{name: _calls(*pair) for name, pair in flags.GETTERS_AND_SETTERS.items()},
    **{path: _attribute(path) for path in _ATTRIBUTES},
}


def _get(name: str) -> Any:
    try:
        return _SETTINGS[name][0]()
    except (AttributeError, RuntimeError):
        # This torch lacks the flag, or refuses to read an older precision flag after a newer was set.
        return NotImplemented


@functools.cache
def _config_entries(module: str) -> tuple[list[str], list[Callable[[], Any]]]:
    """The options' names, and for each a call that gives what the user has set. There are a thousand."""
    entries = internals.find(sys.modules[module], "_config", {})
    getters: list[Callable[[], Any]] = [
        functools.partial(override.get, NotImplemented)
        if isinstance(override := getattr(entry, "user_override", None), contextvars.ContextVar)
        else functools.partial(getattr, entry, "user_override", NotImplemented)
        for entry in entries.values()
    ]
    return [f"{module}:{name}" for name in entries], getters


def read() -> dict[str, Any]:
    settings = {name: value for name in _SETTINGS if (value := _get(name)) is not NotImplemented}
    for names, getters in map(_config_entries, filter(sys.modules.__contains__, _CONFIG_MODULES)):
        values = list(map(operator.call, getters))
        settings.update(
            itertools.compress(zip(names, values, strict=True), map(_PLAIN.__contains__, map(type, values)))
        )
    return settings


def read_hook_counter() -> dict[str, Any]:
    """The one setting that goes back with a rank's changes, since those may include hooks."""
    return {"hook_counter": _get("hook_counter")}


def write(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        module, _, option = name.rpartition(":")
        if module:
            setattr(importlib.import_module(module), option, value)
        elif _get(name) != value:
            _SETTINGS[name][1](value)
