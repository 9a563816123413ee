"""Walks an object for its digest, and for the definitions that this names or that it reaches in modules."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import numbers
import operator
import os
import pathlib
import pickle
import re
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from nbddp._kernel.capture import user_modules
from nbddp._kernel.experiments.identity import bytecode
from nbddp._kernel.experiments.identity.module_definitions import ModuleDefinitions, Reference
from nbddp._transfer.state import code, glance

NOTEBOOK = "__main__"

SCALARS = frozenset([bool, int, float, complex, str, bytes, type(None)])
_BY_REPR = (
    pathlib.PurePath,
    torch.dtype,
    torch.device,
    range,
    slice,
    numbers.Number,
    datetime.date,
    datetime.timedelta,
)
_SETTINGS = (argparse.Namespace, types.SimpleNamespace)
_OF_ANY_MODULE = frozenset(vars(nn.Module())) - {"_modules", "_parameters", "_buffers"}  # hooks, and the mode
_LONGEST, _MOST_ITEMS = 1000, 100_000  # of one container and of one outline. More is data, of which the length counts.
_DEEPEST, _DEEPEST_SEARCH = 40, 4


class Detail(enum.Enum):
    """How much of an object counts."""

    EXACT = "all of it, for a trial's values"
    DATA = "containers and tensors exactly and other objects in outline, for the variables that such a value reads"
    OUTLINE = "code, settings and shapes, but no weights and no data sets, which differ in each new kernel"
    CODE = "only the user's code in it, for the inside of a library's object"


def hashed(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode(errors="backslashreplace"))


class Walk:
    """Digests one object, and collects the definitions that it reaches."""

    def __init__(self, modules: ModuleDefinitions, named: Collection[int] = ()) -> None:
        """`named` has the ids of classes that count by their names, although those have been defined anew."""
        self._named_anyway = named
        self.reached: set[Reference] = set()
        self._modules = modules
        self._seen: dict[tuple[int, Detail], tuple[Any, str]] = {}
        self._depth = self._search_depth = self._items = 0

    def definition(self, obj: Any) -> str:
        """Digest what a name stands for. A function or a class of the notebook's then counts by its content."""
        if isinstance(obj, type) and obj.__module__ == NOTEBOOK:
            return self._class(obj, Detail.OUTLINE)
        if code.is_notebooks_function(obj):
            return self._function(obj, Detail.OUTLINE)
        if isinstance(obj, types.ModuleType):  # whoever reads it says which of its names count
            return hashed(obj.__name__)
        if callable(obj) and _home_of(obj) == NOTEBOOK:  # under a library's decorator
            return self._unnamed(obj, Detail.OUTLINE)
        return self.digest(obj, Detail.DATA if _is_a_short_vector(obj) else Detail.OUTLINE)

    def digest(self, obj: Any, detail: Detail) -> str:
        if type(obj) in SCALARS:
            return "" if detail is Detail.CODE else repr(obj)
        if (key := (id(obj), detail)) in self._seen:
            return self._seen[key][1]
        is_exact, searches = detail in (Detail.EXACT, Detail.DATA), detail is Detail.CODE
        if not is_exact and (self._depth > _DEEPEST or self._search_depth > _DEEPEST_SEARCH):
            return ""
        self._seen[key] = obj, "" if searches else f"cycle to {self._depth}"
        self._depth, self._search_depth = self._depth + 1, self._search_depth + searches
        try:
            digest = self._named(obj, detail) or self._unnamed(obj, detail)
        except Exception:
            if is_exact:
                raise
            digest = "" if searches else type(obj).__qualname__
        finally:
            self._depth, self._search_depth = self._depth - 1, self._search_depth - searches
        self._seen[key] = obj, digest
        return digest

    def _named(self, obj: Any, detail: Detail) -> str | None:
        """The digest of what is known by its name."""
        if isinstance(obj, types.ModuleType):
            home, name = obj.__name__, ""
            self.reached |= self._modules.mentioned(home, None)
        elif callable(obj) and (found := _home_of(obj)) is not None:
            home, name = found, obj.__qualname__
            self._reach(home, [name.partition(".")[0]])
        elif isinstance(obj, type) and self._was_defined_again(obj):
            home, name = NOTEBOOK, obj.__qualname__
            self._reach(home, [name])
        else:
            return None
        if detail is Detail.CODE and home != NOTEBOOK and not self._modules.is_users(home):
            return None
        return hashed(home, name)

    def _was_defined_again(self, cls: type) -> bool:
        """Whether the notebook has an equal class under this one's name, as after its cell was run twice."""
        newer = code.namespace().get(cls.__qualname__)
        if cls.__module__ != NOTEBOOK or not isinstance(newer, type):
            return False
        if id(cls) in self._named_anyway:
            return True
        older = Walk(self._modules, [*self._named_anyway, id(cls)]).definition(cls)
        return older == Walk(self._modules, self._named_anyway).definition(newer)

    def _reach(self, module: str, names: Iterable[str]) -> None:
        if module == NOTEBOOK:
            self.reached.update((module, name) for name in names)
        else:
            self.reached |= self._modules.mentioned(module, set(names))

    def _unnamed(self, obj: Any, detail: Detail) -> str:
        if isinstance(obj, types.FunctionType):
            return self._function(obj, detail)
        if isinstance(obj, type):
            is_local = obj.__module__ == NOTEBOOK or self._modules.is_users(obj.__module__)
            if is_local:
                return self._class(obj, Detail.OUTLINE if detail is Detail.CODE else detail)
            return "" if detail is Detail.CODE else hashed(obj.__module__, obj.__qualname__)
        if (parts := _parts_of_a_wrapper(obj)) is not None:
            return self._all(parts, detail)
        if isinstance(obj, (list, tuple, set, frozenset, dict, collections.deque)):
            return self._container(obj, detail)
        if detail is Detail.CODE and not user_modules.is_users_own(obj):
            return self._all(_attributes(obj).values(), detail)
        if type(obj).__module__ == "numpy" and getattr(obj, "shape", None) == ():
            return self.digest(obj.item(), detail)
        if isinstance(obj, enum.Enum):
            return hashed(self.digest(type(obj), detail), obj.name, self.digest(obj.value, detail))
        if isinstance(obj, (*_BY_REPR, re.Pattern)) and not user_modules.is_users_own(obj):
            return repr(obj) if not isinstance(obj, re.Pattern) else hashed(obj.pattern, obj.flags)
        if torch.is_tensor(obj) or _is_array(obj):
            return self._array(obj, detail)
        return self._reduced(obj) if detail is Detail.EXACT else self._outline(obj)

    def _all(self, parts: Iterable[Any], detail: Detail, *, in_order: bool = True) -> str:
        digests = [digest for part in parts if (digest := self.digest(part, detail))]
        if detail is Detail.CODE:
            return hashed(sorted(set(digests))) if digests else ""
        return hashed(digests if in_order else sorted(digests))

    def _container(self, obj: Any, detail: Detail) -> str:
        kind, is_dict = self.digest(type(obj), detail), isinstance(obj, dict)
        if detail in (Detail.OUTLINE, Detail.CODE):
            self._items += min(len(obj), _LONGEST)
            if len(obj) > _LONGEST or self._items > _MOST_ITEMS:
                first = self.digest(type(obj[0]), detail) if isinstance(obj, (list, tuple)) and obj else ""
                return first if detail is Detail.CODE else hashed(kind, len(obj), first)
        if detail is Detail.CODE:
            return self._all(obj.values() if is_dict else obj, detail)
        extra = self._mapping({**_attributes(obj), "": getattr(obj, "default_factory", None)}, detail)
        if is_dict and not isinstance(obj, collections.OrderedDict):
            return hashed(kind, extra, self._mapping(obj, detail))
        if isinstance(obj, (set, frozenset)):
            return hashed(kind, extra, self._all(obj, detail, in_order=False))
        items = [part for pair in obj.items() for part in pair] if is_dict else list(obj)
        return hashed(kind, extra, items if SCALARS.issuperset(map(type, items)) else self._all(items, detail))

    def _mapping(self, mapping: Mapping[Any, Any], detail: Detail) -> str:
        pairs = sorted(
            ((self.digest(key, detail), value) for key, value in mapping.items()), key=operator.itemgetter(0)
        )
        return hashed(sorted((key, self.digest(value, detail)) for key, value in pairs))

    def _array(self, array: Any, detail: Detail) -> str:
        outline = str(array.dtype), tuple(array.shape), getattr(array, "requires_grad", None)
        if detail not in (Detail.EXACT, Detail.DATA):
            return hashed(outline)
        if torch.is_tensor(array):
            dense = array.detach().to_dense().cpu().resolve_conj().resolve_neg()
            return hashed(
                outline, xxhash.xxh3_64_hexdigest(dense.contiguous().reshape(-1).view(torch.uint8).numpy().data)
            )
        if array.dtype.hasobject:
            return hashed(outline, self.digest(array.tolist(), detail))
        return hashed(outline, xxhash.xxh3_64_hexdigest(array.tobytes()))

    def _reduced(self, obj: Any) -> str:
        """All that pickle would send of it."""
        if isinstance(obj, (bytearray, pickle.PickleBuffer)):
            return xxhash.xxh3_64_hexdigest(bytes(obj))
        if isinstance(reduced := obj.__reduce_ex__(4), str):
            return reduced
        return self._all(
            [part if at not in (3, 4) else list(part or ()) for at, part in enumerate(reduced)], Detail.EXACT
        )

    def _outline(self, obj: Any) -> str:
        """The class and the settings of an object, without the state that training or using it changes."""
        cls, attributes, hidden = type(obj), _attributes(obj), {}
        if isinstance(obj, nn.Module):
            attributes = {name: each for name, each in attributes.items() if name not in _OF_ANY_MODULE}
        elif isinstance(obj, torch.optim.Optimizer):
            attributes = {name: each for name, each in obj.defaults.items() if name != "differentiable"}
        elif isinstance(obj, Mapping) and cls is not type(os.environ) and len(obj) <= _LONGEST:
            attributes = {"": dict(obj)}
        elif hasattr(cls, "load_state_dict"):  # such as a scheduler
            attributes, hidden = {}, attributes
        elif hasattr(cls, "shape") and not user_modules.is_users_own(obj):  # such as a DataFrame
            attributes = {"shape": obj.shape}
        is_open = isinstance(obj, _SETTINGS) or dataclasses.is_dataclass(obj) or cls.__module__.startswith("torch")
        if not user_modules.is_users_own(obj) and not isinstance(obj, Mapping):
            for name, each in list(attributes.items()):
                is_public = name in ("_modules", "_parameters", "_buffers") or not name.startswith("_")
                if not is_public or not (is_open or isinstance(obj, nn.Module) or _is_a_setting(each)):
                    hidden[name] = attributes.pop(name)
        code_inside = self._all(hidden.values(), Detail.CODE)
        return hashed(self.digest(cls, Detail.OUTLINE), self._mapping(attributes, Detail.OUTLINE), code_inside)

    def _function(self, function: types.FunctionType, detail: Detail) -> str:
        library, uses = code.library_of(function), code.uses(function.__code__)
        held: list[Any] = [
            function.__defaults__,
            function.__kwdefaults__,
            *map(code.cell_content, function.__closure__ or ()),
        ]
        if library is not None and not self._modules.is_users(library.__name__):  # a decorator's wrapper, or a closure
            inner = getattr(function, "__wrapped__", None)
            if detail is Detail.CODE:
                return self._all([inner, *held], detail)
            is_exact = detail is Detail.EXACT and inner is None
            settings = [each for each in held if is_exact or _is_a_setting(each)]
            return hashed(
                function.__code__.co_qualname, self._all(settings, detail), self._all([inner, *held], Detail.CODE)
            )
        detail = Detail.OUTLINE if detail is Detail.CODE else detail
        words = uses.words | uses.strings
        for imported in uses.imports:
            self.reached |= self._modules.mentioned(imported.partition(":")[0], words)
        for at, each in enumerate(held):
            if isinstance(each, types.ModuleType):
                self.reached |= self._modules.mentioned(each.__name__, words)
                held[at] = each.__name__
        reads = self._globals_of(function, detail, words)
        return hashed(bytecode.describe(function.__code__), self._all(held, detail), reads)

    def _globals_of(self, function: types.FunctionType, detail: Detail, words: frozenset[str]) -> list[tuple[str, str]]:
        """The digests of the variables that count as part of the function. A survey finds the others."""
        if (library := code.library_of(function)) is not None:
            self._reach(library.__name__, words)
            return []
        is_notebooks, found = code.is_notebooks_function(function), []
        for name, value in sorted(code.globals_read(function).items(), key=operator.itemgetter(0)):
            if isinstance(value, types.ModuleType):
                self.reached |= self._modules.mentioned(value.__name__, words)
                found.append((name, value.__name__))
            elif not is_notebooks or detail is not Detail.OUTLINE:
                found.append((name, self.digest(value, Detail.OUTLINE if detail is Detail.OUTLINE else Detail.DATA)))
        return found

    def _class(self, cls: type, detail: Detail) -> str:
        own = {
            name: each
            for name, each in vars(cls).items()
            if not (name.startswith(("__annotat", "_abc_")) or (name.startswith("__") and not _is_code(each)))
        }
        bases = self._all([type(cls), *cls.__bases__], detail)
        # The methods are walked here, since by their names they would only lead back to the class.
        methods = {
            name: self._function(each, detail) for name, each in own.items() if isinstance(each, types.FunctionType)
        }
        return hashed(
            bases,
            sorted(methods.items()),
            self._mapping({name: own[name] for name in own.keys() - methods.keys()}, Detail.OUTLINE),
        )


def _home_of(obj: Any) -> str | None:
    """The module in which a function or a class is found under its own name. Methods belong to their class."""
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str) or module not in sys.modules:
        return None
    if module == NOTEBOOK and "." in name:
        return None
    try:
        return module if operator.attrgetter(name)(sys.modules[module]) is obj else None
    except AttributeError:
        return None


def _parts_of_a_wrapper(obj: Any) -> list[Any] | None:
    if isinstance(obj, (functools.partial, functools.partialmethod)):
        return [obj.func, obj.args, obj.keywords]
    if isinstance(obj, types.MethodType):
        return [obj.__func__, obj.__self__]
    if isinstance(obj, (staticmethod, classmethod)):
        return [obj.__func__]
    if isinstance(obj, property):
        return [obj.fget, obj.fset]
    if isinstance(obj, functools.cached_property):
        return [obj.func]
    if isinstance(obj, (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)):
        owner = getattr(obj, "__self__", None)
        return [obj.__qualname__, owner.__name__ if isinstance(owner, (type, types.ModuleType)) else owner]
    if isinstance(inner := _attributes(obj).get("__wrapped__"), types.FunctionType):  # such as `functools.cache`
        return [type(obj), inner]
    return None


def _is_code(obj: Any) -> bool:
    return isinstance(obj, (types.FunctionType, staticmethod, classmethod, property))


def _is_array(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _is_a_short_vector(obj: Any) -> bool:
    """Whether it is a setting that could as well be a list, such as the classes' weights."""
    if type(obj) is torch.Tensor:
        is_plain = obj.layout is torch.strided and not (obj.requires_grad or obj.is_meta or obj.is_nested)
        return is_plain and obj.dim() <= 1 and obj.numel() <= _LONGEST
    return _is_array(obj) and not obj.dtype.hasobject and obj.ndim <= 1 and obj.size <= _LONGEST


def _is_a_setting(value: Any) -> bool:
    return type(value) in SCALARS or (isinstance(value, tuple) and SCALARS.issuperset(map(type, value)))


def _attributes(obj: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots. It runs none of the object's code."""
    found = dict(glance.attributes(obj))
    for cls in type(obj).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType):
                    with contextlib.suppress(AttributeError):
                        found[name] = slot.__get__(obj)
    return found
