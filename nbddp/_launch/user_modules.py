"""The user's own modules. Ranks read them from disk, so this finds what the notebook has set on them.

A value in the kernel's module may differ from the file because the notebook set it, or because the file
was edited since. Only the first kind is sent. An attribute counts as set if it changed after this module
first saw it, if a cell assigns to it by name, or if it differs from the literal that it was imported with.

This file imports no torch: in IPython it takes its first look as nbddp is imported, and after each cell.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import pathlib
import pickle
import re
import struct
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbddp._protocol.messages import UserModule
from nbddp._transfer import code

_Path = tuple[str, ...]

_SCALARS = (bool, int, float, complex, str, bytes, type(None), pathlib.PosixPath, range)
_MOST_ITEMS = 10_000  # a larger table is data that the module loads, not a setting
_ASSIGNMENT = re.compile(r"\b(\w+(?:\.\w+)+)(?:\[[^\n]*?\])*\s*(?:[-+*/|]|//|\*\*)?=(?!=)")


@dataclass
class _Seen:
    module: types.ModuleType
    spec: object  # a reload replaces it
    file: str
    source: bytes | None  # as imported; None if the file had changed before the first look
    stamp: tuple[int, int] | None
    values: dict[_Path, object]


_seen: dict[str, _Seen] = {}
_others: dict[str, int] = {}  # the id of each module that is not the user's
_last_look = (0, 0)  # the number of modules, and the id of the newest


def look() -> None:
    """Note the modules that were imported or reloaded since the last look."""
    global _last_look, _seen
    # Going through torch's thousands of modules takes milliseconds, after every cell and in every launch.
    now = 0, 0
    with contextlib.suppress(RuntimeError):  # another thread is importing
        now = len(sys.modules), id(next(reversed(sys.modules.values())))
        if now == _last_look and all(_is_as_seen(seen, sys.modules.get(name)) for name, seen in _seen.items()):
            return
    found = {name: seen for name, seen in _seen.items() if name in sys.modules}  # another thread may be reading `_seen`
    for name, module in list(sys.modules.items()):
        if _others.get(name) == id(module):
            continue
        # A lazy module would import itself at any ordinary attribute access.
        attributes = object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}
        file, spec = attributes.get("__file__"), attributes.get("__spec__")
        if name in found and _is_as_seen(found[name], module):
            continue
        is_own = isinstance(file, str) and file.endswith(".py") and attributes.get("__name__") == name
        if not is_own or name == "__main__" or name.partition(".")[0] == "torch" or code.is_library_file(file):
            _others[name] = id(module)
            continue
        file = os.path.abspath(str(file))
        source = None if _edited_since_import(file, attributes.get("__cached__")) else _read(file)
        values = {path: _fingerprint(value) for path, value in _attributes(module)}
        found[name] = _Seen(module, spec, file, source, _stamp(file), values)
    _seen, _last_look = found, now


def _is_as_seen(seen: _Seen, module: object) -> bool:
    return seen.module is module and object.__getattribute__(module, "__dict__").get("__spec__") is seen.spec


def describe() -> dict[str, UserModule]:
    look()
    assigned = _assigned_in_cells()
    return {
        name: UserModule(seen.file, {path: value for path, value in _set(seen, assigned) if _is_plain(value)})
        for name, seen in _seen.items()
        if os.path.exists(seen.file)
    }


def patches() -> list[tuple[Any, str, Any]]:
    """Objects that a cell put into a module, as in `utils.augment = my_augment`."""
    look()
    return [
        (_seen[name].module, path[0], value)
        for name, paths in _assigned_in_cells().items()
        for path, value in _attributes(_seen[name].module)
        if path in paths and len(path) == 1 and not _is_plain(value) and _is_notebooks(value)
    ]


def sharing(is_sent: Callable[[Any], bool]) -> list[tuple[Any, str, Any]]:
    """After `from mine import model, step`, the ranks' `step` must use the model that was sent."""
    return [
        (seen.module, name, value)
        for seen in _seen.values()
        for name, value in list(vars(seen.module).items())
        if is_sent(value) and not name.startswith("__")
    ]


def library_settings() -> dict[tuple[str, str], Any]:
    """Plain values that a cell assigned to an installed module, as in `ImageFile.LOAD_TRUNCATED_IMAGES = True`."""
    found = {}
    for first, *path, name in _targets_in_cells():
        owner = code.namespace().get(first)
        for step in path:
            owner = vars(owner).get(step) if type(owner) is types.ModuleType else None
        is_library = type(owner) is types.ModuleType and owner.__name__ not in (*_seen, "__main__", "sys")
        if is_library and name in vars(owner) and _is_plain(vars(owner)[name]):
            found[vars(owner)["__name__"], name] = vars(owner)[name]
    return found


def edited() -> list[str]:
    """The modules of which the kernel holds an older version than the disk."""
    look()
    return [name for name, seen in _seen.items() if _is_edited(seen) and not _is_autoreloaded(name, seen.file)]


def _is_edited(seen: _Seen) -> bool:
    return seen.source is None or (_stamp(seen.file) != seen.stamp and _read(seen.file) not in (None, seen.source))


def _is_autoreloaded(name: str, file: str) -> bool:
    """IPython 9's %autoreload patches a module's functions in place, which leaves no trace of a reload."""
    with contextlib.suppress(KeyError, AttributeError, OSError):  # it is not loaded
        reloader = vars(sys.modules["IPython"].get_ipython().magics_manager.registry["AutoreloadMagics"])["_reloader"]
        is_current = reloader.modules_mtimes[name] == os.stat(file).st_mtime
        return bool(reloader.enabled and is_current and file not in reloader.failed)
    return False


def _is_notebooks(value: Any) -> bool:
    held = any(value is variable for variable in code.namespace().copy().values())
    return held or "__main__" in (getattr(value, "__module__", None), type(value).__module__)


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


def _attributes(module: types.ModuleType) -> Iterator[tuple[_Path, Any]]:
    """The module's attributes, and those of its configuration classes and objects."""
    for name, value in list(vars(module).items()):
        if name.startswith("__"):
            continue
        yield (name,), value
        owner = value if issubclass(type(value), type) else type(value)
        if owner.__module__ == module.__name__ or owner.__name__ in ("Namespace", "SimpleNamespace"):
            for inner, setting in list(getattr(value, "__dict__", {}).items()):
                if not inner.startswith("_"):
                    yield (name, inner), setting


def _is_plain(value: Any) -> bool:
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


def _fingerprint(value: Any) -> object:
    if not _is_plain(value):
        return None
    return (type(value), value) if type(value) in _SCALARS else pickle.dumps(value)


def _set(seen: _Seen, assigned: dict[str, set[_Path]]) -> Iterator[tuple[_Path, Any]]:
    named = assigned.get(seen.module.__name__)
    literals, mentioned = _literals(seen.source) if named is not None and seen.source is not None else ({}, None)
    for path, value in _attributes(seen.module):
        is_set = named is not None and path in named
        if not is_set and not path[0].startswith("_") and (now := _fingerprint(value)) is not None:
            is_set = now != seen.values.get(path) or (path in literals and literals[path] != value)
            is_set |= mentioned is not None and len(path) == 1 and path[0] not in mentioned
        if is_set:
            yield path, value


@functools.lru_cache(maxsize=64)
def _literals(source: bytes) -> tuple[dict[_Path, Any], set[str] | None]:
    """The names that the source binds once, to a literal; and all that it names, if that can be told."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}, None
    nodes = list(ast.walk(tree))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if {"globals", "vars", "exec", "*"} & {*names, *imported}:
        return {}, None
    stores = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    literals: dict[_Path, Any] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    literal = ast.literal_eval(value)
                    # A list or a dict that the module mentions again may be one that it fills itself.
                    if (stores if type(literal) in _SCALARS else names).count(name) == 1 and name not in imported:
                        literals[name,] = literal
    return literals, {*names, *imported}


def _assigned_in_cells() -> dict[str, set[_Path]]:
    """For each module that the notebook has a name for, the attributes that its code assigns to."""
    if not _seen:
        return {}
    namespace = code.namespace().copy()
    modules = {id(seen.module): name for name, seen in _seen.items()}
    assigned: dict[str, set[_Path]] = {modules[id(each)]: set() for each in namespace.values() if id(each) in modules}
    if not assigned:
        return assigned
    for first, *path in _targets_in_cells():
        owner = namespace.get(first)
        while len(path) > 1 and id(owner) in modules and id(vars(owner).get(path[0])) in modules:
            owner = vars(owner)[path.pop(0)]  # package.config.LR
        if id(owner) in modules:
            assigned.setdefault(modules[id(owner)], set()).add(tuple(path))
    return assigned


@dataclass
class _History:
    """What the cells so far assign to. A day's notebook has thousands, so each is read once."""

    cells: list[str]
    targets: set[_Path]


_history = _History([], set())


def _targets_in_cells() -> set[_Path]:
    global _history
    namespace = code.namespace()
    cells = namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))]
    if cells[: len(_history.cells)] != _history.cells:  # after %reset
        _history = _History([], set())
    history = _history
    for cell in cells[len(history.cells) :]:
        history.targets = history.targets.union(_targets(cell))  # a new set, as another thread may be reading it
    history.cells = list(cells)
    return history.targets


def _targets(cell: str) -> tuple[_Path, ...]:
    lines = "\n".join(line for line in cell.splitlines() if not line.lstrip().startswith("#"))
    return tuple(tuple(target.split(".")) for target in _ASSIGNMENT.findall(lines))
