"""How a rank imports: the user's own modules as they are on disk, with what the notebook set on them."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from nbddp._protocol.messages import UserModule
from nbddp._transfer.state import slots

_Hook = Callable[[types.ModuleType], None]

_user_modules: dict[str, UserModule] = {}
_hooks: dict[str, list[_Hook]] = {}
_imported: dict[str, object] = {}  # the user's modules that this rank ran, each with its file's version then
_loads: dict[str, int] = {}  # and with the kernel's count of loads that it has caught up with
_old_objects: dict[Any, Any] = {}  # for IPython's superreload


watched: dict[str, slots.Watched] = {}
watches = False  # for cells, whose changes to the user's modules go back


def is_users(name: str) -> bool:
    return name in _user_modules


def install() -> None:
    sys.meta_path.insert(0, _Finder)


def use(modules: dict[str, UserModule]) -> None:
    for name, module in modules.items():
        _user_modules[name] = module
        loaded = sys.modules.get(name)
        if loaded is not None and getattr(loaded, "__file__", None) != module.file:
            del sys.modules[name]  # the user's module has the name of one that the fork server imported
        if name in sys.modules and name not in _imported:  # a cell imported it before the kernel did
            _imported[name], _loads[name] = _version(module), module.load
            watched.setdefault(name, slots.Watched(sys.modules[name]))


def outdated() -> list[str]:
    """The user's modules that the kernel has reloaded since this rank ran them, in the kernel's order."""
    names = (name for name, load in _loads.items() if name in sys.modules and load != _user_modules[name].load)
    return sorted(names, key=lambda name: _user_modules[name].load)


def reload(name: str) -> None:
    """As the kernel did: %autoreload also gives the new code to the old functions, classes and instances."""
    module, load = sys.modules[name], _loads[name]
    try:
        if _user_modules[name].is_autoreloaded:
            importlib.import_module("IPython.extensions.autoreload").superreload(module, importlib.reload, _old_objects)
        else:
            importlib.reload(module)
    except BaseException:
        _loads[name] = load  # the next cell tries again
        raise


def edited() -> list[str]:
    """The user's modules that changed on disk after this rank imported them."""
    return [name for name, version in _imported.items() if _version(_user_modules[name]) not in (None, version)]


def _version(module: UserModule) -> object:
    return os.stat(module.file).st_mtime_ns if module.source is None and os.path.exists(module.file) else module.source


def names_of(objects: list[Any]) -> list[str]:
    """Those that are globals of the user's modules, as `module.name`."""
    return [
        f"{module}.{name}"
        for module in _imported
        for name, value in vars(sys.modules.get(module, object)).items()
        if any(value is obj for obj in objects)
    ]


def since(count: int) -> list[str]:
    """The modules imported after the first `count`. Touching the fork server's own would copy their pages."""
    return list(itertools.islice(reversed(sys.modules), max(0, len(sys.modules) - count)))[::-1]


def after_import(name: str, hook: _Hook) -> None:
    """Call `hook` with a module once it is imported, without importing it."""
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        _hooks.setdefault(name, []).append(hook)


def _apply_settings(module: types.ModuleType) -> None:
    for (*owners, name), value in _user_modules[module.__name__].settings.items():
        owner = functools.reduce(lambda obj, step: getattr(obj, step, None), owners, module)  # type: ignore[arg-type,return-value]
        if owner is not None:  # the file may have lost it since
            with contextlib.suppress(AttributeError, TypeError):  # it is frozen, and is replaced as a whole
                setattr(owner, name, value)


class _Loader(importlib.machinery.SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        module = _user_modules.get(self.name)
        return super().get_data(path) if module is None or module.source is None or path != self.path else module.source

    def get_code(self, fullname: str) -> types.CodeType | None:
        if fullname not in _user_modules:
            return super().get_code(fullname)
        _imported[fullname], _loads[fullname] = _version(_user_modules[fullname]), _user_modules[fullname].load
        # Cached bytecode goes by whole seconds and by size, and would miss a quick edit of one digit.
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        if self.name in _user_modules:
            _apply_settings(module)
            if watches:
                watched[self.name] = slots.Watched(module)
        for hook in _hooks.pop(self.name, ()):
            hook(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in _user_modules:
            file: str | None = _user_modules[name].file  # the notebook may have loaded it by its path
        elif name in _hooks and (found := importlib.machinery.PathFinder.find_spec(name, path)):
            file = found.origin
        else:
            return None
        if file is None or not file.endswith(".py"):
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))
