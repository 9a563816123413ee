"""The user's own modules. Ranks read them from disk, so this finds what has been changed in them since their import.

A value in the kernel's module may differ from the file because something set it, or because the file was edited since.
Only the first kind is sent. In IPython each module is noted as its import ends. For one that was imported before nbddp,
the cells' text and the file's literals must tell what was set until then.

This file imports no torch: it takes its first look as nbddp is imported, and one after each cell.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import itertools
import os
import pathlib
import re
import struct
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbddp._compat import library_files
from nbddp._kernel.capture import global_random, history
from nbddp._protocol.messages import UserModule
from nbddp._sync import source_scan
from nbddp._transfer.state import code, slots
from nbddp._transfer.state.glance import attributes
from nbddp._transfer.state.slots import Slot

_Path = tuple[str, ...]
_SCALARS = (bool, int, float, complex, str, bytes, type(None), pathlib.PosixPath, range)
_MOST_ITEMS = 10_000  # a larger table is data, and not a setting that another module's import would read
_versions = itertools.count(1)


@dataclass
class _Seen:
    module: types.ModuleType
    spec: object  # a reload replaces it
    file: str
    source: bytes | None  # as imported; None if the file had changed before the first look
    stamp: tuple[int, int] | None
    watched: slots.Watched
    is_late: bool  # something may have been set before the first look
    drew: bool = False  # its import drew random numbers, so another import would give other values
    version: int = field(default_factory=_versions.__next__)  # it rises with each import or reload of any module


_seen: dict[str, _Seen] = {}
_others: dict[str, int] = {}  # the id of each module that is not the user's
_last_look = (0, 0)  # the number of modules, and the id of the newest


class _Finder:
    """Finds what Python's own does, and has the user's modules noted before any other code can change them."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        loader: Any = spec and spec.loader
        if type(loader) is importlib.machinery.SourceFileLoader and _is_own(name, loader.path):

            def exec_module(module: types.ModuleType) -> None:
                global _seen
                del vars(loader)["exec_module"]
                before = global_random.state()
                loader.exec_module(module)
                with contextlib.suppress(Exception):  # `look` tries again, and no import may fail by this
                    _seen = {**_seen, name: _first_look(module, is_late=False)}
                    _seen[name].drew = global_random.state() != before

            vars(loader)["exec_module"] = exec_module
        return spec


def watch_imports() -> None:
    if _Finder not in sys.meta_path and importlib.machinery.PathFinder in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _Finder)


def _is_own(name: str, file: object) -> bool:
    is_source = isinstance(file, str) and file.endswith(".py") and name != "__main__"
    return is_source and name.partition(".")[0] != "torch" and not library_files.is_library(file)


def _first_look(module: types.ModuleType, *, is_late: bool) -> _Seen:
    own = attributes(module)
    file = os.path.abspath(own["__file__"])
    source = None if is_late and _edited_since_import(file, own.get("__cached__")) else _read(file)
    return _Seen(module, own.get("__spec__"), file, source, _stamp(file), slots.Watched(module), is_late)


def look() -> None:
    """Note the modules that were imported or reloaded since the last look, and the scripts that were run."""
    global _last_look, _seen
    history.current()  # now, while a script is where the cell found it
    # Going through torch's thousands of modules takes milliseconds, after every cell and in every launch.
    now = 0, 0
    with contextlib.suppress(RuntimeError):  # another thread is importing
        now = len(sys.modules), id(next(reversed(sys.modules.values())))
        if now == _last_look and all(_is_as_seen(seen, sys.modules.get(name)) for name, seen in _seen.items()):
            return
    found = {name: seen for name, seen in _seen.items() if name in sys.modules}  # another thread may be reading `_seen`
    for name, module in list(sys.modules.items()):
        if _others.get(name) == id(module) or (name in found and _is_as_seen(found[name], module)):
            continue
        own = attributes(module) if issubclass(type(module), types.ModuleType) else {}
        if own.get("__name__") != name or not _is_own(name, own.get("__file__")):
            _others[name] = id(module)
        else:
            with contextlib.suppress(RuntimeError, OSError):  # a thread is changing it; the next look tries again
                found[name] = _first_look(module, is_late=True)
    _seen, _last_look = found, now


def _is_as_seen(seen: _Seen, module: object) -> bool:
    return seen.module is module and attributes(module).get("__spec__") is seen.spec


def is_users(name: object) -> bool:
    return name in _seen


def any_imported() -> bool:
    return bool(_seen)


def latest_version() -> int:
    return max((seen.version for seen in _seen.values()), default=0)


def file_of(name: str) -> str | None:
    return _seen[name].file if name in _seen else None


def files() -> dict[str, str]:
    """By module, in the order in which their imports ended."""
    return {name: seen.file for name, seen in sorted(_seen.items(), key=lambda each: each[1].version)}


def is_users_own(value: Any) -> bool:
    """Whether it is code of the notebook or of the user's modules, an instance of such, or a wrapper around such."""
    cls = type(value)
    if cls is types.FunctionType:
        home = value.__globals__.get("__name__")
        inner = attributes(value).get("__wrapped__")
        return (
            home == "__main__" or is_users(home) or (type(inner) is cls and inner is not value and is_users_own(inner))
        )
    if cls in (staticmethod, classmethod, types.MethodType):
        return is_users_own(value.__func__)
    if cls is property or cls is functools.partial or cls is functools.partialmethod:
        return is_users_own(value.fget if cls is property else value.func)
    if "__get__" in attributes(cls) and not issubclass(cls, type):  # a library's descriptor, as for a pandas accessor
        held = (each for each in attributes(value).values() if issubclass(type(each), (type, types.FunctionType)))
        if any(map(is_users_own, held)):
            return True
    home = attributes(value if issubclass(cls, type) else cls).get("__module__")
    return type(home) is str and (home == "__main__" or is_users(home))


def changed(*, reads_bytes: bool = True) -> dict[Slot, Any]:
    look()
    _follow_autoreload()
    found: dict[Slot, Any] = {}
    for seen in _existing().values():
        for slot in _set_before_the_first_look(seen) if seen.is_late else ():
            seen.watched.note_changed(slot)
        found.update(seen.watched.changed(reads_bytes=reads_bytes))
        if (own := [*_models(seen), *(_may_be_random(seen) if seen.drew else ())]) and not _is_edited(seen):
            found.update({slot: slot.get() for slot in own})
    # After `from config import LR` a module keeps the old value, where a rank's import would give it the new.
    names = {slot.steps for slot, value in found.items() if len(slot.steps) == 1 and is_plain(value)}
    for name, seen in _existing().items() if names else ():
        copies = [slot for steps in names if (slot := Slot(name, steps)) in seen.watched.first and slot not in found]
        if copies and not _is_edited(seen) and seen.source is not None:
            found.update({slot: slot.get() for slot in copies if slot.steps[0] in source_scan.imported(seen.source)})
    return found


def _models(seen: _Seen) -> list[Slot]:
    """With optimizers and their like. A rank's own would be trained in place of the notebook's."""
    classes = {slot: type(seen.watched.first[slot]) for slot in seen.watched.glances if len(slot.steps) == 1}
    return [slot for slot, cls in classes.items() if any("load_state_dict" in attributes(base) for base in cls.__mro__)]


def _may_be_random(seen: _Seen) -> list[Slot]:
    """Tensors, arrays and plain values; but no integer or text that may come from a rank's own variables."""
    per_rank = (int, bool, str) if re.search(rb"environ|getenv|rank|world_size", seen.source or b"") else ()
    watched = seen.watched
    return [
        slot
        for slot, value in watched.first.items()
        if len(slot.steps) == 1 and value is not None and type(value) not in per_rank
        if is_plain(value) or (slot in watched.glances and watched.glances[slot].holds_data())
    ]


def holding(is_sent: Callable[[int], bool]) -> list[Slot]:
    """Where the modules hold an object that is sent, by its id. After `from mine import cfg` there is one `cfg`."""
    found: list[Slot] = []
    for seen in _existing().values():
        found += (slot for key, holders in seen.watched.holding.items() if is_sent(key) for slot in holders)
    stale = set(edited()) if found else ()
    return [slot for slot in dict.fromkeys(found) if not (slot.module in stale and slot.steps[-1].startswith("__"))]


def _existing() -> dict[str, _Seen]:
    return {name: seen for name, seen in _seen.items() if os.path.exists(seen.file)}


def describe() -> dict[str, UserModule]:
    """With the plain values that were set, which another module may read as a rank imports it."""
    settings: dict[str, dict[_Path, Any]] = {}
    for slot, value in changed(reads_bytes=False).items():
        inner = {} if issubclass(type(value), (type, types.ModuleType)) else attributes(value)
        for path, each in (((), value), *(((name,), each) for name, each in list(inner.items()) if type(name) is str)):
            if not slot.steps[-1].startswith("__") and is_plain(each):
                settings.setdefault(slot.module, {})[(*slot.steps, *path)] = each
    return {
        name: UserModule(seen.file, settings.get(name, {}), None, seen.version, _is_autoreloaded(name, seen.file))
        for name, seen in _existing().items()
    }


def _set_before_the_first_look(seen: _Seen) -> Iterator[Slot]:
    watched, past, namespace = seen.watched, history.current(), code.namespace()
    for chain in (*past.assigned, *past.mutated):
        obj = namespace.get(chain[0])
        yield from watched.holding.get(id(obj), ())
        for at, step in enumerate(chain[1:], 1):
            if obj is seen.module or (issubclass(type(obj), type) and attributes(obj).get("__module__") == _name(seen)):
                start = () if obj is seen.module else (getattr(obj, "__name__", ""),)
                is_class = issubclass(type(attributes(obj).get(step)), (type, types.ModuleType)) and at + 1 < len(chain)
                slot = Slot(_name(seen), (*start, step))
                yield from [] if is_class or slot not in watched.first else [slot]
            obj = attributes(obj).get(step)
    is_named = any(value is seen.module for value in namespace.copy().values())
    literals, mentioned = source_scan.literals(seen.source) if is_named and seen.source is not None else ({}, None)
    for slot, value in watched.first.items():
        glance = watched.glances.get(slot)
        inside = () if glance is None else (*glance.leaves, *map(type, glance.objects()))
        homes = {each.__globals__.get("__name__") for each in inside if type(each) is types.FunctionType}
        homes.update(attributes(each).get("__module__") for each in inside if issubclass(type(each), type))
        is_set = "__main__" in homes or (len(slot.steps) > 1 and any(is_users(each) for each in homes - {slot.module}))
        if is_plain(value) and len(slot.steps) == 1:
            is_set |= seen.source is not None and slot.steps[0] in source_scan.declared_global(seen.source)
            is_set |= literals.get(slot.steps, value) != value or (
                mentioned is not None and slot.steps[0] not in mentioned
            )
        yield from [slot] if is_set else []
    seen.is_late = False


def _name(seen: _Seen) -> str:
    return str(attributes(seen.module)["__name__"])


def edited() -> list[str]:
    """The modules of which the kernel holds an older version than the disk."""
    look()
    _follow_autoreload()
    return [name for name, seen in _seen.items() if _is_edited(seen)]


def _is_edited(seen: _Seen) -> bool:
    return seen.source is None or (_stamp(seen.file) != seen.stamp and _read(seen.file) not in (None, seen.source))


def _follow_autoreload() -> None:
    """IPython 9's %autoreload patches a module's functions in place, which leaves no trace of a reload."""
    for name, seen in _seen.items():
        if _is_autoreloaded(name, seen.file) and _is_edited(seen):
            seen.source, seen.stamp, seen.version = _read(seen.file), _stamp(seen.file), next(_versions)


def _is_autoreloaded(name: str, file: str) -> bool:
    with contextlib.suppress(KeyError, AttributeError, OSError):  # it is not loaded
        reloader = vars(sys.modules["IPython"].get_ipython().magics_manager.registry["AutoreloadMagics"])["_reloader"]
        is_current = reloader.modules_mtimes[name] == os.stat(file).st_mtime
        return bool(is_current and file not in reloader.failed)
    return False


def _read(file: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return pathlib.Path(file).read_bytes()
    return None


def _stamp(file: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(file)
        return status.st_mtime_ns, status.st_size
    return None


def _edited_since_import(file: str, cached: object) -> bool:
    """Cached bytecode records the time and size of the source that was imported."""
    if sys.dont_write_bytecode or not isinstance(cached, str):
        return False
    with contextlib.suppress(OSError, struct.error), open(cached, "rb") as bytecode:
        _, flags, seconds, size = struct.unpack("<4I", bytecode.read(16))
        status = os.stat(file)
        return not flags and (seconds, size) != (int(status.st_mtime) % 2**32, status.st_size % 2**32)
    return False


def is_plain(value: Any) -> bool:
    pending, count = [value], 0
    while pending:
        item = pending.pop()
        if type(item) in (list, tuple, set, frozenset, dict):
            count += len(item)
            if count > _MOST_ITEMS:
                return False
            pending += [*item, *item.values()] if type(item) is dict else item
        elif type(item) not in _SCALARS and not _is_library_scalar(type(item)):
            return False
    return True


def _is_library_scalar(cls: type) -> bool:
    if cls.__module__ == "numpy":
        return any(base.__name__ in ("number", "bool") for base in cls.__mro__)
    return cls.__module__ == "torch" and cls.__name__ in ("dtype", "device")
