"""Tells whether an object, or anything in it, has changed. It runs none of the object's code, and imports no torch."""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import enum
import importlib
import logging
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import xxhash

from nbddp._compat import internals

SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
_LEAVES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, logging.Logger, enum.Enum)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_MOST = 100_000  # objects
_STATES: dict[tuple[str, str], Callable[[Any], object]] = {  # of objects whose state is in C
    ("random", "Random"): lambda each: each.getstate(),
    ("itertools", "count"): repr,
    ("numpy.random._generator", "Generator"): lambda each: pickle.dumps(each.bit_generator.state),
    ("numpy.random.mtrand", "RandomState"): lambda each: pickle.dumps(each.get_state()),
    ("torch._C", "Generator"): lambda each: each.device.type == "cpu" and each.get_state().numpy().tobytes(),
}


def attributes(obj: Any) -> dict[str, Any]:
    """`vars`, past any `__getattr__`. It is the live dict, or an empty one."""
    with contextlib.suppress(Exception):
        if issubclass(type(obj), type):
            return type.__dict__["__dict__"].__get__(obj)  # type: ignore[no-any-return]
        if type(obj).__dictoffset__ and isinstance(found := object.__getattribute__(obj, "__dict__"), dict):
            return found
    return {}


def _parts(obj: Any) -> tuple[Any, ...]:
    cls = type(obj)
    if issubclass(cls, dict):
        parts = (*dict.keys(obj), *dict.values(obj))
    else:
        parts = next((tuple(base.__iter__(obj)) for base in _COLLECTIONS if issubclass(cls, base)), ())
    if cls is dict or cls in _COLLECTIONS:
        return parts
    for base in cls.__mro__:
        for slot in attributes(base).values() if "__slots__" in attributes(base) else ():
            with contextlib.suppress(AttributeError):  # it is not set
                parts += (slot.__get__(obj),) if type(slot) is types.MemberDescriptorType else ()
    own = attributes(obj)
    return (*parts, *dict.keys(own), *dict.values(own))


def _content(obj: Any) -> object:
    """For a tensor, an array, a buffer or a random generator. It covers every byte."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    with contextlib.suppress(Exception):  # sparse, lazy, or otherwise without plain memory
        if type(obj) in (bytearray, memoryview, array.array):
            return xxhash.xxh3_64_intdigest(obj)
        if (state := _STATES.get((type(obj).__module__, type(obj).__name__))) is not None:
            return state(obj)
        if issubclass(type(obj), getattr(torch, "Tensor", ())):
            with internals.find(torch, "_C.DisableTorchFunction", contextlib.nullcontext)():
                return obj.dtype, obj.shape, obj.stride(), obj.requires_grad, _storage_hash(obj.untyped_storage())
        if numpy is not None and issubclass(type(obj), numpy.ndarray) and not issubclass(type(obj), numpy.memmap):
            plain = numpy.ndarray.view(obj, numpy.ndarray)
            dense = plain if plain.flags.forc else plain.copy()
            return plain.dtype, plain.shape, _hash_at(dense.ctypes.data, dense.nbytes)
    return None


def _storage_hash(storage: Any) -> int | None:
    if storage.device.type == "cpu":
        return _hash_at(storage.data_ptr(), storage.nbytes())
    if storage.device.type == "meta":
        return None
    # By name, since these import torch.
    copies, checksum = (importlib.import_module(f"nbddp._devices.{name}") for name in ("copies", "checksum"))
    return int(checksum.of(copies.as_bytes(storage)))


def _hash_at(address: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(
        memoryview((ctypes.c_char * size).from_address(address)) if size and address else b""
    )


class Glance:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.leaves: list[Any] = []  # the functions, classes and modules in it
        self.is_whole = True  # or else it holds too many objects, and `has_changed` looks at the first of them
        self._seen: dict[int, tuple[Any, tuple[Any, ...], object]] = {}
        pending = list(roots)
        for obj in pending:
            if type(obj) in SCALARS or id(obj) in self._seen:
                continue
            if issubclass(type(obj), _LEAVES):
                self.leaves.append(obj)
            elif len(self._seen) < _MOST:
                parts = _parts(obj)
                self._seen[id(obj)] = obj, parts, _content(obj)
                if not SCALARS.issuperset(map(type, parts)):
                    pending += parts
            else:
                self.is_whole = False
                break

    def objects(self) -> list[Any]:
        """Those that can change."""
        found = (each[0] for each in self._seen.values())
        return [obj for obj in found if type(obj) not in (tuple, frozenset) and _can_change(obj)]

    def holds_data(self) -> bool:
        return any(content is not None for _, _, content in self._seen.values())

    def has_changed(self, *, reads_bytes: bool = True) -> bool:
        for obj, parts, content in self._seen.values():
            now = _parts(obj)
            if len(now) != len(parts) or not all(map(operator.is_, now, parts)):
                return True
            if reads_bytes and content is not None and content != _content(obj):
                return True
        return False


def _can_change(obj: Any) -> bool:
    return issubclass(type(obj), (dict, *_COLLECTIONS)) or bool(_parts(obj)) or _content(obj) is not None
