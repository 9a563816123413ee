"""For each kind of object: how to see whether it changed, and how to change it in place to match.

An object's *state* is shallow. The objects that it holds have states of their own.
"""

from __future__ import annotations

import collections
import datetime
import decimal
import enum
import itertools
import logging
import pathlib
import re
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nbddp._transfer.bulk.block import Block
from nbddp._transfer.bulk.identity import same_objects
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.buffers import CPU, Memory
from nbddp._transfer.pickling import per_process, reducers, wrappers
from nbddp._transfer.pickling.pickler import Unpickler
from nbddp._transfer.state import code

# Values with no identity worth keeping and nothing inside to change.
ATOMS: set[type] = {
    *(type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.Size),
    *(datetime.date, datetime.timedelta, decimal.Decimal, pathlib.PosixPath, re.Pattern),
    *(types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, logging.Logger, logging.RootLogger),
}

_flatten = itertools.chain.from_iterable


class Look(NamedTuple):
    """A snapshot: an object has not changed while it has the same parts and an equal mark."""

    parts: Sequence[Any]
    mark: Any = None
    size: int = 0  # of the pickle of an opaque object

    def matches(self, other: Look) -> bool:
        return self.mark == other.mark and same_objects(self.parts, other.parts)


def is_stateful(cls: type) -> bool:
    """Models, optimizers, schedulers, scalers, EMA helpers and their like."""
    return callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None))


def attribute_path(attributes: dict[Any, Any], part: Any) -> str:
    return next((f".{name}" for name, value in attributes.items() if value is part), "")


class Kind:
    """The base serves for what cannot change in place: if it looks different, it is a new object."""

    in_place = False

    def look(self, obj: Any) -> Look:
        raise NotImplementedError

    def path(self, obj: Any, part: Any) -> str:
        """How the user would get from the object to its part."""
        return ""

    def reads(self, obj: Any) -> Sequence[str]:
        """The notebook's variables that the object needs."""
        return ()

    def state(self, obj: Any) -> Any:
        raise NotImplementedError

    def backup(self, obj: Any) -> Any:
        """A state that undoes the next `apply`."""
        return self.state(obj)

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        raise NotImplementedError


class Frozen(Kind):
    def look(self, obj: Any) -> Look:
        return Look([*obj, type(obj)])

    def path(self, obj: Any, part: Any) -> str:
        return next((f"[{index}]" for index, item in enumerate(obj) if item is part), "")


class Sequential(Frozen):
    in_place = True

    def state(self, obj: Any) -> Any:
        return list(obj)

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        if not isinstance(obj, set) and any(map(wrappers.may_wrap, set(map(type, obj)))):
            state = [*map(wrappers.keep_wrapper, obj, state), *state[len(obj) :]]
        obj.clear()
        (obj.update if isinstance(obj, set) else obj.extend)(state)


class Keyed(Kind):
    in_place = True

    def look(self, obj: Any) -> Look:
        parts = tuple(_flatten(obj.items()))
        if type(obj) is dict:
            return Look(parts)
        attributes = _flatten(getattr(obj, "__dict__", {}).items())  # a state dict's _metadata
        return Look((*parts, *attributes, getattr(obj, "default_factory", None)))

    def path(self, obj: Any, part: Any) -> str:
        keys = (key for key, value in obj.items() if value is part)
        return next((f"[{key!r}]" if type(key) in ATOMS else "[...]" for key in keys), "")

    def state(self, obj: Any) -> Any:
        return (
            list(obj.items()),
            {} if (own := getattr(obj, "__dict__", {})) is obj else dict(own),
            getattr(obj, "default_factory", None),
        )

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        items, attributes, factory = state
        items = [(key, wrappers.keep_wrapper(obj.get(key), value)) for key, value in items]
        obj.clear()
        for key, value in items:
            obj[key] = value
        if type(obj).__dictoffset__ and vars(obj) is not obj:
            replace_attributes(obj, attributes)
        if isinstance(obj, collections.defaultdict):
            obj.default_factory = factory


def replace_attributes(obj: Any, attributes: dict[str, Any], keep: Sequence[str] = ()) -> None:
    own = vars(obj)
    kept = {name: own[name] for name in keep if name in own}
    attributes = {name: wrappers.keep_wrapper(own.get(name), value) for name, value in attributes.items()}
    own.clear()
    own.update(attributes)
    own.update(kept)


class Instance(Kind):
    """An object that is its class and its `__dict__`."""

    in_place = True

    # What each process has for itself: `Module.compile`'s result and a DataLoader's workers and place.
    _OWN = ("_compiled_call_impl", "_iterator", "_this_pass")

    def _own(self, obj: Any) -> tuple[str, ...]:
        return self._OWN if isinstance(obj, (torch.nn.Module, torch.utils.data.DataLoader)) else ()

    def look(self, obj: Any) -> Look:
        cls, attributes = self.state(obj)
        return Look((*_flatten(attributes.items()), cls))

    def path(self, obj: Any, part: Any) -> str:
        return attribute_path(vars(obj), part)

    def state(self, obj: Any) -> Any:
        cls, attributes = wrappers.bare_state(obj)
        for name in self._own(obj):
            attributes.pop(name, None)
        return cls, attributes

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        cls, attributes = state
        local, attributes = vars(obj).get(wrappers.LOCAL), per_process.with_own(obj, attributes)
        if cls is not wrappers.bare_state(obj)[0]:
            object.__setattr__(obj, "__class__", cls)
        replace_attributes(obj, attributes, (*self._own(obj), wrappers.LOCAL, *(local.added if local else ())))


class Dense(Kind):
    in_place = True

    def look(self, obj: Any) -> Look:
        buffer, view, requires_grad, grad = tensors.take_apart(obj)
        hooks = tensors.hooks_of(obj).values()
        return Look((buffer, grad, type(obj), *_flatten(vars(obj).items()), *hooks), (view, requires_grad))

    def path(self, obj: Any, part: Any) -> str:
        return attribute_path(vars(obj), part)

    def state(self, obj: Any) -> Any:
        buffer, view, requires_grad, grad = tensors.take_apart(obj)
        return type(obj), buffer, tuple(view), requires_grad, grad, dict(vars(obj)), tensors.hooks_of(obj)

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        cls, buffer, view, requires_grad, grad, attributes, hooks = state
        view = tensors.View(*view)
        with tensors.plain_torch(), torch.inference_mode(obj.is_inference()):
            if buffer in loader.new_memory and buffer.device == CPU and not obj.is_meta:
                buffer.move_to(obj.device)  # a tensor stays on its device
            if obj.is_leaf:
                obj.grad = None
                obj.requires_grad_(False)
            if tensors.take_apart(obj)[:2] != (buffer, view):
                obj.data = tensors.view_onto(buffer, view, obj.device)
            obj.__class__ = cls
            vars(obj).clear()
            if obj.is_leaf:
                obj.requires_grad_(requires_grad)
                for name, old in tensors.hooks_of(obj).items():
                    if hooks.get(name) is not old:
                        old.clear()
                if loader.held_back is not None and id(grad) in loader.arrivals and grad.device != obj.device:
                    loader.held_back.append((obj, grad))
                    grad = None
                loader.move(grad, obj.device)
                tensors.finish_tensor(obj, (grad, attributes, hooks))


class Bytes(Kind):
    """A `Memory`. The table hashes and writes it itself."""

    in_place = True

    def look(self, obj: Any) -> Look:
        return Look(())


class Bulk(Kind):
    """A `Block`. It never changes: if its nodes do, the table gives each an entry of its own."""

    def look(self, obj: Any) -> Look:
        return Look(obj.outside)


class Array(Kind):
    def look(self, obj: Any) -> Look:
        parts = tensors.take_array_apart(obj)
        assert parts is not None
        return Look(parts[:1], parts[1])


def _own_name(obj: Any) -> tuple[str, ...]:
    """Plain pickle, as in `torch.save(model)`, looks a function or a class up by its name."""
    name = obj.__name__
    return (name,) if code.namespace().get(name) is obj else ()


class Function(Kind):
    in_place = True

    def look(self, obj: Any) -> Look:
        foreign = obj.__globals__ is not code.namespace() and code.library_of(obj) is None
        named = {**vars(obj), **(obj.__kwdefaults__ or {}), **(code.globals_read(obj) if foreign else {})}
        held = (*(obj.__closure__ or ()), *(obj.__defaults__ or ()), *obj.__annotations__.values())
        return Look((obj.__code__, *held, *_flatten(named.items())))

    def path(self, obj: Any, part: Any) -> str:
        cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
        in_sight = {**cells, **code.globals_read(obj)}
        found = next((f" -> {name}" for name, value in in_sight.items() if value is part), None)
        return found or attribute_path(vars(obj), part)

    def reads(self, obj: Any) -> Sequence[str]:
        if obj.__globals__ is not code.namespace():
            return _own_name(obj)
        return (*code.uses(obj.__code__).reads, *_own_name(obj))

    def state(self, obj: Any) -> Any:
        return obj.__code__, obj.__defaults__, obj.__kwdefaults__, dict(vars(obj))

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        obj.__code__, obj.__defaults__, obj.__kwdefaults__, attributes = state
        replace_attributes(obj, attributes)


class Cell(Kind):
    in_place = True

    def look(self, obj: Any) -> Look:
        return Look(self.state(obj))

    def state(self, obj: Any) -> Any:
        return (code.cell_content(obj),)

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        code.fill_cell(obj, state)


class Class(Kind):
    in_place = True

    # What Python makes for itself, or caches on first use.
    _DERIVED = frozenset(["__dict__", "__weakref__", "__slotnames__", "__annotations__", "_abc_impl"])

    def look(self, obj: Any) -> Look:
        attributes = self.state(obj)
        if getattr(attributes.get("step"), "hooked", False):  # torch wraps it for the first optimizer
            attributes["step"] = attributes["step"].__wrapped__
            if attributes["step"] is getattr(super(obj, obj), "step", None):
                del attributes["step"]
        annotations = vars(obj).get("__annotations__", {}).values()
        return Look((*_flatten(attributes.items()), *obj.__bases__, type(obj), *annotations))

    def path(self, obj: Any, part: Any) -> str:
        return attribute_path(dict(vars(obj)), part)

    def reads(self, obj: Any) -> Sequence[str]:
        return _own_name(obj)

    def state(self, obj: Any) -> Any:
        attributes = {name: value for name, value in vars(obj).items() if name not in self._DERIVED}
        if issubclass(obj, enum.Enum):
            members = ((name, vars(member)) for name, member in obj.__members__.items())
            own = {
                sys.intern(f"{name}.{key}"): each[key]
                for name, each in members
                for key in each
                if not key.endswith("_")
            }
            return {name: value for name, value in attributes.items() if type(value) is types.FunctionType} | own
        return attributes

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        def place(name: str) -> tuple[Any, str]:
            member, _, key = name.rpartition(".")
            return (obj[member], key) if member and issubclass(obj, enum.Enum) else (obj, name)

        old = self.state(obj)
        for name in old.keys() - state.keys():
            delattr(*place(name))
        for name, value in state.items():
            if name not in old or old[name] is not value:
                setattr(*place(name), value)


class Wrapper(Kind):
    """DDP, a compiled model or a compiled function."""

    def look(self, obj: Any) -> Look:
        backend = (wrappers.compile_options(obj) or [None])[0]
        return Look((wrappers.inner_of(obj), getattr(backend, "compiler_fn", None)))


class Scripted(Kind):
    in_place = True

    def look(self, obj: Any) -> Look:
        named, modes = reducers.script_state(obj)
        return Look(tuple(named.values()), (list(named), modes))

    def state(self, obj: Any) -> Any:
        return reducers.script_state(obj)

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        reducers.set_script_state(obj, state)


class Opaque(Kind):
    """An object that pickles in a way of its own. `opaque.py` looks at it, by pickling it."""

    def path(self, obj: Any, part: Any) -> str:
        return attribute_path(getattr(obj, "__dict__", {}), part)

    def reads(self, obj: Any) -> Sequence[str]:
        return code.uses(obj.gi_code).reads if isinstance(obj, types.GeneratorType) else ()


FROZEN, SEQUENTIAL, KEYED, INSTANCE = Frozen(), Sequential(), Keyed(), Instance()
DENSE, BYTES, ARRAY, FUNCTION, CELL, CLASS = Dense(), Bytes(), Array(), Function(), Cell(), Class()
WRAPPER, SCRIPTED, OPAQUE, BULK = Wrapper(), Scripted(), Opaque(), Bulk()

BY_TYPE: dict[type, Kind] = {
    **dict.fromkeys([tuple, frozenset], FROZEN),
    **dict.fromkeys([list, set, collections.deque], SEQUENTIAL),
    **dict.fromkeys([dict, collections.OrderedDict, collections.defaultdict, collections.Counter], KEYED),
    types.SimpleNamespace: INSTANCE,
    types.CellType: CELL,
    Memory: BYTES,
    Block: BULK,
}
