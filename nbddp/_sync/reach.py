"""Finds which values on the ranks some of the notebook's variables lead to, by any route that Python code can take.

It follows references as the garbage collector does, so it runs none of the user's code and reads no tensor's bytes.
From a function it goes on to the variables that the function names. It does not enter installed modules.
"""

from __future__ import annotations

import bisect
import contextlib
import gc
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from nbddp._compat import library_files
from nbddp._sync.placeholder import Placeholder
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.buffers import CPU
from nbddp._transfer.state import code
from nbddp._transfer.state.glance import attributes
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.kinds import ATOMS

# Objects of these lead to everything, and code that is given one does not look there.
_NOT_ENTERED = ("IPython.", "ipykernel.", "zmq.", "logging", "threading", "nbddp._sync.", "nbddp._kernel.cells.")
_FEW = 4  # classes on a level, for which a pass each in C is quicker than one in Python
_WORTH_REMEMBERING = 10_000  # objects


class _Found(NamedTuple):
    root: int  # the id of the variable's value
    remote: set[str]
    names: set[str]  # the variables that the code in it uses


class Reach:
    """It holds for as long as the same values are on the ranks."""

    def __init__(self, remote: Mapping[str, Iterable[Entry]], *, counts_placeholders: bool = True) -> None:
        """`remote` has the variables that can be pulled, each with its stale objects. Earlier ones are preferred."""
        self._remote = set(remote) if counts_placeholders else set()
        self._owners: dict[int, str] = {}
        buffers: dict[tuple[str, int], tuple[int, str]] = {}
        for name, entries in remote.items():
            for entry in entries:
                if entry.kind is kinds.BYTES:
                    buffers.setdefault((str(entry.obj.device), entry.obj.pointer), (entry.obj.nbytes, name))
                else:
                    self._owners.setdefault(id(entry.obj), name)
        self._starts = sorted(buffers)
        self._buffers = [buffers[start] for start in self._starts]
        # Large variables that lead to nothing stale. No statement can change that without reaching what is stale.
        self._known: dict[str, _Found] = {}

    def after_a_pull(self, remote: Mapping[str, Iterable[Entry]]) -> Reach:
        """Give one for what is left on the ranks, which need not walk a data set again."""
        later = Reach(remote)
        later._known = self._known
        return later

    def of(self, names: Iterable[str]) -> set[str]:
        """The variables to pull before code uses these."""
        namespace, found, pending = code.namespace(), set[str](), list(dict.fromkeys(names))
        seen = set(pending)
        for name in pending:
            if name in namespace:
                known = self._known.get(name)
                if known is None or known.root != id(namespace[name]):
                    known = self._walk(name, namespace[name])
                found |= known.remote
                pending += known.names - seen
                seen |= known.names
        return found

    def _walk(self, name: str, root: Any) -> _Found:
        found, level, count = _Found(id(root), set(), set()), [root], 0
        seen: dict[int, Any] = {id(code.namespace()): None}
        while classes := set(map(type, level)) - ATOMS:
            count += len(level)
            by_class: dict[type, list[Any]] = {cls: [] for cls in classes}
            if len(classes) <= _FEW:
                by_class = {cls: _of_class(level, cls) for cls in classes}
            else:
                for obj in level:
                    by_class.get(type(obj), []).append(obj)
            level = []
            for cls, objects in by_class.items():
                if cls is tuple and not any(map(gc.is_tracked, objects)):  # these are in no cycle, and never stale
                    level += gc.get_referents(*objects)
                    continue
                fresh = dict(zip(map(id, objects), objects, strict=True))
                for key in fresh.keys() & seen.keys():
                    del fresh[key]
                seen.update(fresh)
                found.remote.update(self._owners[key] for key in fresh.keys() & self._owners.keys())
                level += self._held_by(cls, list(fresh.values()), found)
        if count >= _WORTH_REMEMBERING and not found.remote:
            self._known[name] = found
        return found

    def _held_by(self, cls: type, objects: list[Any], found: _Found) -> list[Any]:
        if cls is Placeholder:
            found.remote.update(each._nbddp_name for each in objects if each._nbddp_name in self._remote)
            return []
        if cls is types.FunctionType:
            return [part for each in objects for part in _in_function(each, found.names)]
        if issubclass(cls, types.ModuleType):
            return [attributes(each) for each in objects if _is_users(each)]
        if issubclass(cls, type):
            own = (each for each in objects if _is_users_class(each))
            return [part for each in own for part in (*attributes(each).values(), *each.__bases__)]
        if str(attributes(cls).get("__module__")).startswith(_NOT_ENTERED):
            return []
        held = gc.get_referents(*objects)
        if cls is types.GeneratorType:
            found.names.update(name for each in objects for name in code.uses(each.gi_code).reads)
        elif cls is weakref.ref:
            held += (each() for each in objects)
        elif issubclass(cls, torch.Tensor):
            with tensors.plain_torch():
                for tensor in objects:
                    with contextlib.suppress(RuntimeError, ValueError):  # sparse or lazy
                        self._note_memory(tensor.device, tensor.untyped_storage().data_ptr(), found)
                held += (each.grad for each in objects if each.is_leaf)
        elif issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
            for array in objects:
                self._note_memory(CPU, array.ctypes.data, found)
                if array.dtype == object:
                    held += array.flat
        return held

    def _note_memory(self, device: torch.device, address: int, found: _Found) -> None:
        at = bisect.bisect_right(self._starts, (str(device), address)) - 1
        if at >= 0 and self._starts[at][0] == str(device) and address < self._starts[at][1] + self._buffers[at][0]:
            found.remote.add(self._buffers[at][1])


def _of_class(objects: list[Any], cls: type) -> list[Any]:
    return list(itertools.compress(objects, map(operator.is_, map(type, objects), itertools.repeat(cls))))


def _in_function(function: types.FunctionType, names: set[str]) -> list[Any]:
    parts = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if code.is_notebooks_function(function):
        names.update(code.uses(function.__code__).variables)
    elif not library_files.is_library(function.__code__.co_filename):
        parts += code.globals_read(function).values()
    return parts


def _is_users(module: Any) -> bool:
    file = attributes(module).get("__file__")
    return isinstance(file, str) and not library_files.is_library(file)


def _is_users_class(cls: type) -> bool:
    home = attributes(cls).get("__module__")
    return home == "__main__" or _is_users(sys.modules.get(str(home)))
