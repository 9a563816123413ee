"""A job's provenance, taken as it is sent. It holds none of the notebook's objects, and no credential."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import platform
import types
from collections.abc import Iterator, Mapping
from typing import Any

import xxhash

from nbddp._compat.debug_log import log
from nbddp._kernel.capture import user_modules
from nbddp._kernel.scripts import job_modules, literals
from nbddp._kernel.scripts.composing import Script, Subject
from nbddp._kernel.scripts.contents import Contents
from nbddp._kernel.scripts.script_items import Form
from nbddp._security import credentials
from nbddp._storage.provenance import Provenance, SweepProvenance
from nbddp._transfer.state import slots
from nbddp._transfer.state.glance import attributes

_MOST_VALUES, _DEEPEST, _LONGEST = 200, 3, 200  # of one configuration; the last is in characters
_MOST_TEXT = 1 << 20  # of the user's modules. Beyond it, a digest stands for each.


def of_job(subject: Subject, arguments: Mapping[str, Any]) -> Provenance:
    found = of_sweep(subject)
    if found.call is None:
        return found.common
    source = found.common.source + credentials.without(found.call.text())
    return dataclasses.replace(found.common, source=source, arguments=_arguments(arguments))


def of_sweep(subject: Subject) -> SweepProvenance:
    try:
        with contextlib.ExitStack() as cleanup:
            script = Script(subject, job_modules.files_in_use, cleanup)
            arguments = [_arguments(each) for each in subject.trials]
            return SweepProvenance(_describe(subject, script), script.call, script.trials, arguments)
    except Exception as error:  # which must not cost the job
        log.debug("no source could be written", exc_info=True)
        return SweepProvenance(Provenance(why_none=f"it could not be written down ({type(error).__name__}: {error})"))


def _describe(subject: Subject, script: Script) -> Provenance:
    contents = script.contents
    variables = {
        name: item.value for name, item in contents.variables.items() if item.form in (Form.CONSTANT, Form.STORED)
    }
    for name, value in subject.carried.items():
        slot = slots.Slot.named(name)
        if slot is not None and slot.module in script.modules.files:
            variables[slots.shown(name)] = value
    definitions = {"imports": "", "settings": ""}
    names = {item.text: item.name for item in contents.items if item.form is Form.DEFINITION}
    for block in script.blocks:
        name = names.get(block.text) or {"apart": "imports", "definition": script.title}.get(block.kind, "settings")
        if block.text in names or block.kind not in ("constant", "load"):
            definitions[name] = f"{definitions.get(name, '')}{credentials.without(block.text)}\n"
    definitions.update(_modules(script.modules))
    head = credentials.without(script.head)
    if contents.problems:
        head = "".join(f"# This would not export: {each}\n" for each in dict.fromkeys(contents.problems)) + head
    versions = {name: job_modules.version_of(name) for name in sorted(script.modules.installed)}
    return Provenance(
        source=head,
        variables={path: each for name, value in variables.items() for path, each in _scalars(name, value)},
        definitions={name: text for name, text in definitions.items() if text},
        python=platform.python_version(),
        packages={name: version for name, version in versions.items() if version is not None},
    )


def _modules(modules: job_modules.Modules) -> Iterator[tuple[str, str]]:
    texts = {name: job_modules.text_of(file) for name, file in modules.files.items()}
    has_room = sum(map(len, texts.values())) <= _MOST_TEXT
    for name, text in texts.items():
        shown = (
            credentials.without(text.decode(errors="replace")) if has_room else f"# {xxhash.xxh3_64_hexdigest(text)}\n"
        )
        yield f"{name.replace('.', '/')}.py", shown


def _arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """One that is no scalar and no configuration is known by its name, or by its class's."""
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        own = value.__name__ if issubclass(type(value), (type, types.FunctionType)) else f"<{type(value).__name__}>"
        found.update(dict(_scalars(name, value)) or {name: own})
    return found


def _scalars(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """A short plain value, or those in a configuration, each by a path such as `cfg.lr` and fit for JSON."""
    cls = type(value)
    if cls.__module__ == "numpy" and getattr(value, "shape", None) == ():
        value, cls = value.item(), type(value.item())
    if cls is not dict and (parts := literals.parts_of(value)) is not None:
        texts = [str(each) for each in parts if not isinstance(each, (int, float, list, tuple, set, dict))]
        secrets = credentials.in_environment()
        keys = [key for each in parts if type(each) is dict for key in each if type(key) is str]
        if any(
            credentials.is_credential(known, text) or any(each in text for each in secrets)
            for text in texts
            for known in (name, *keys)
        ):
            yield name, credentials.LEFT_OUT
        elif cls in (bool, int, type(None)) or (cls is float and math.isfinite(value)):
            yield name, value
        elif len(text := str(sorted(value, key=repr) if cls is set else value)) <= _LONGEST:
            yield name, text
        else:
            yield name, f"{text[: _LONGEST - 20]}… {xxhash.xxh32_hexdigest(text.encode(errors='replace'))}"
    elif depth < _DEEPEST and len(members := _members(value)) <= _MOST_VALUES:
        for key, each in list(members.items()):
            if type(key) is str and not key.startswith("_"):
                yield from _scalars(f"{name}.{key}", each, depth + 1)


def secrets_in(contents: Contents) -> dict[str, str]:
    """The credentials in stored configurations, each with the environment variable that is to stand for it."""
    found, pending = {}, [(each.name, each.value, 0) for each in contents.items if each.form is Form.STORED]
    for name, value, depth in pending:
        if type(value) is str and credentials.is_credential(name, value):
            found[value] = credentials.as_variable(name)
        elif depth < _DEEPEST:
            members = _members(value) or attributes(value)
            pending += ((key, each, depth + 1) for key, each in members.items() if type(key) is str)
    return found


def _members(value: Any) -> Mapping[Any, Any]:
    """Of a dict, or of an object that is there to hold settings."""
    cls = type(value)
    if issubclass(cls, dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _MOST_VALUES else {}
    if issubclass(cls, tuple) and "_fields" in attributes(cls):
        return dict(zip(attributes(cls)["_fields"], tuple.__iter__(value), strict=True))
    if "__dataclass_fields__" in attributes(cls) and not attributes(value):  # it has slots
        with contextlib.suppress(AttributeError):
            return {name: object.__getattribute__(value, name) for name in attributes(cls)["__dataclass_fields__"]}
    is_own = user_modules.is_users_own(value) and not callable(value) and not hasattr(cls, "__getitem__")
    is_for_settings = issubclass(cls, (argparse.Namespace, types.SimpleNamespace)) or dataclasses.is_dataclass(cls)
    return attributes(value) if is_own or is_for_settings else {}
