"""The statements that give a script the settings and the patches that a launch would carry."""

from __future__ import annotations

import logging
import pickle
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbddp._devices import flags
from nbddp._kernel.scripts.contents import Contents
from nbddp._kernel.scripts.script_items import Line
from nbddp._transfer.state import slots
from nbddp._transfer.state.modes import Modes
from nbddp._transfer.state.slots import Absent, Slot

# Those of `settings.py` that are set by a call, each with its default.
_CALLS: dict[str, tuple[Any, str]] = {
    "default_dtype": (torch.float32, "set_default_dtype"),
    "default_device": (None, "set_default_device"),
    "matmul_precision": ("highest", "set_float32_matmul_precision"),
    "deterministic": (0, "set_deterministic_debug_mode"),
    "grad": (True, "set_grad_enabled"),
    "anomaly": (False, "set_anomaly_enabled"),
    "sharing": (
        "file_descriptor" if sys.platform == "linux" else "file_system",
        "multiprocessing.set_sharing_strategy",
    ),
    "hub": (None, "hub.set_dir"),
    **{name: (True, setter) for name, (_, setter) in flags.GETTERS_AND_SETTERS.items()},
}
# Of `library_settings.py`: the word by which the notebook would have set each, and the statement that sets it.
_OF_LIBRARIES = {
    "recursion": ("setrecursionlimit", "sys", ".setrecursionlimit({value})"),
    "digits": ("set_int_max_str_digits", "sys", ".set_int_max_str_digits({value})"),
    "umask": ("umask", "os", ".umask({value})"),
    "locale": ("setlocale", "locale", ".setlocale({module}.LC_ALL, {value})"),
    "decimal": ("getcontext", "decimal", ".getcontext().{key} = {value}"),
    "csv": ("field_size_limit", "csv", ".field_size_limit({value})"),
    "logging": ("disable", "logging", ".disable({value})"),
    "errors": ("seterr", "numpy", ".seterr({key}={value})"),
    "printing": ("set_printoptions", "numpy", ".set_printoptions({key}={value})"),
    "sklearn": ("set_config", "sklearn", ".set_config({key}={value})"),
    "pandas": ("", "pandas", '.set_option("{key}", {value})'),
    "matplotlib": ("", "matplotlib", '.rcParams["{key}"] = {value}'),
}
_SETTERS = ("filterwarnings", "simplefilter", "setLevel", "basicConfig", "set_printoptions")
_WORDS = frozenset([*_SETTERS, *(word for word, _, _ in _OF_LIBRARIES.values())])


def of_torch(contents: Contents, settings: Mapping[str, Any]) -> Iterator[Line]:
    """Those that differ from torch's defaults. One that follows from others counts only if it was assigned."""
    past = contents.past

    def line(start: str, value: Any, end: str = "") -> Line:
        return Line([f"{contents.imported('torch')}.{start}", *contents.expression(value, "setting"), end])

    for name, value in settings.items():
        if name in _CALLS:
            if value != _CALLS[name][0]:
                yield line(f"{_CALLS[name][1]}(", value, ")")
        elif name in flags.DEFAULTS:
            if value != flags.DEFAULTS[name]:
                yield line(f"{name} = ", value)
        elif ":" in name:
            module, _, option = name.partition(":")
            if any(chain[-1] == option.rpartition(".")[2] for chain in past.assigned):
                yield Line(
                    [*contents.expression(sys.modules[module], ""), f".{option} = {contents.literals.write(value, '')}"]
                )
        elif name.startswith("backends.") and past.assigned:
            if any(chain[-2:] == tuple(name.split(".")[-2:]) for chain in past.assigned):
                yield line(f"{name} = ", value)
        elif name == "printing" and ("torch", "set_printoptions") in past.called:
            for key in sorted(value.keys() & past.words):
                yield line(f"set_printoptions({key}=", value[key], ")")


def of_libraries(contents: Contents, settings: Mapping[tuple[str, str], bytes], packages: set[str]) -> Iterator[Line]:
    """Those that the notebook's code has set, and not those of IPython. `packages` are what the job imports."""
    past = contents.past
    called = _WORDS.intersection(chain[-1] for chain in past.called)
    for (group, key), packed in settings.items():
        word, module, template = _OF_LIBRARIES.get(group, ("-", "", ""))
        if (word in called) if word else (module in packages):
            value = pickle.loads(packed)
            for name, each in value.items() if group == "printing" else [(key, value)]:
                is_asked_for = "{key}" not in template or group in ("decimal", "errors", "pandas") or name in past.words
                if is_asked_for and len(source := contents.expression(each, name)) == 1 and isinstance(source[0], str):
                    own = contents.imported(module)
                    yield Line([own + template.format(module=own, key=name, value=source[0])])
    if called & {"filterwarnings", "simplefilter"}:
        yield from _filters(contents)
    if "basicConfig" in called and logging.root.level != logging.WARNING:
        yield Line([f"{contents.imported('logging')}.basicConfig(level={_level(contents, logging.root)})"])
    for name in (
        sorted(past.words & logging.root.manager.loggerDict.keys())
        if "setLevel" in {*called, *past.names} or "getLogger" in {chain[-1] for chain in past.called}
        else ()
    ):
        if (logger := logging.getLogger(name)).level:
            yield Line([f'{contents.imported("logging")}.getLogger("{name}").setLevel({_level(contents, logger)})'])


def _level(contents: Contents, logger: logging.Logger) -> str:
    name = logging.getLevelName(logger.level)
    return f"{contents.imported('logging')}.{name}" if hasattr(logging, name) else str(logger.level)


def _filters(contents: Contents) -> Iterator[Line]:
    past = contents.past
    for action, message, category, module, _ in reversed(warnings.filters):
        patterns = {"message": getattr(message, "pattern", message), "module": getattr(module, "pattern", module)}
        patterns = {name: each for name, each in patterns.items() if each}
        if not isinstance(category, type):
            continue
        is_named = category is Warning or category.__name__ in past.names
        if action in past.words and is_named and past.words.issuperset(patterns.values()):
            parts: list[Any] = [f'{contents.imported("warnings")}.filterwarnings("{action}"']
            parts += (f", {name}={contents.literals.write(each, name)}" for name, each in patterns.items())
            if category is not Warning:
                is_built_in = category.__module__ == "builtins"
                parts += [
                    ", category=",
                    *([category.__name__] if is_built_in else contents.expression(category, "category")),
                ]
            yield Line([*parts, ")"])


def of_slot(contents: Contents, slot: Slot, value: Any) -> Line:
    """What the notebook has put into a module."""
    *owners, last = slot.steps
    parts = contents.expression(sys.modules[slot.module], "module")
    for step in owners:
        parts += _step(slot, owners[: owners.index(step)], step)
    hint = slots.shown(slot.name)
    if last.startswith(slots.ITEM):
        return Line(
            [
                *parts,
                "[",
                *contents.expression(value[0], hint),
                "] = ",
                *contents.expression(value[1], f"{hint}.{value[0]}" if type(value[0]) is str else hint),
            ]
        )
    if last.startswith(slots.MEMBER):
        member = contents.expression(value, hint)
        if isinstance(slot.holder(), set):
            return Line([*parts, ".add(", *member, ")"])
        return Line(["if ", *member, " not in ", *parts, ":\n    ", *parts, ".append(", *member, ")"])
    if value is Absent:
        return Line(["del ", *parts, f".{last}"])
    return Line([*parts, *_step(slot, owners, last), " = ", *contents.expression(value, hint)])


def _step(slot: Slot, before: list[str], step: str) -> list[str]:
    if not step.startswith(slots.CELL):
        return [f".{step}"]
    function = Slot(slot.module, (*before, step)).holder()
    return [f".__closure__[{function.__code__.co_freevars.index(step[1:])}].cell_contents"]


def of_modes(contents: Contents, modes: Modes) -> list[str]:
    """The context managers of the `with` blocks around the launch."""
    cache = "" if modes.caches_casts else ", cache_enabled=False"
    calls = [f'autocast("{kind}", {contents.literals.write(dtype, "")}{cache})' for kind, dtype in modes.autocast]
    calls += ["inference_mode()"] if modes.inference else []
    calls += [f'device("{modes.device}")'] if modes.device is not None else []
    return [f"{contents.imported('torch')}.{each}" for each in calls]
