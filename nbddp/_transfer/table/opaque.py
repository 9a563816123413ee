"""Objects that pickle in a way of their own, so that only pickling them shows what they hold."""

from __future__ import annotations

import collections
import copy
import copyreg
import gc
import marshal
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
import xxhash

from nbddp._transfer.bulk import block
from nbddp._transfer.memory.buffers import Memory
from nbddp._transfer.pickling import reducers, subclasses, wrappers
from nbddp._transfer.pickling.default_state import halves, set_attributes
from nbddp._transfer.pickling.pickler import Pickler, Unpickler
from nbddp._transfer.state import glance
from nbddp._transfer.table import kinds
from nbddp._transfer.table.kinds import ATOMS, Look

_PLAIN_CONSTRUCTORS = {getattr(copyreg, name) for name in ("__newobj__", "__newobj_ex__", "_reconstructor")}
_PLAIN_CONSTRUCTORS.add(subclasses.empty)
_PLAIN_SETTERS = (None, set_attributes, subclasses.fill)
_AT_ONCE = 4096
_BY_VALUE = 2  # the last version of marshal whose bytes do not depend on reference counts


class CannotPickle(Exception):
    """What pickle failed on, and why. It holds no traceback, whose frames would keep objects alive."""

    def __init__(self, culprit: Any, error: BaseException) -> None:
        self.culprit = culprit
        self.reason = str(error) or type(error).__name__
        super().__init__(self.reason)  # or `args` would have the error


def failure(obj: Any, error: Exception) -> CannotPickle:
    if not isinstance(error, CannotPickle):
        return CannotPickle(obj, error)
    error.__traceback__ = error.__context__ = None
    return error


class _Hash:
    def __init__(self) -> None:
        self.hasher = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> None:
        self.hasher.update(data := data.raw() if hasattr(data, "raw") else data)
        self.size += len(data)


class Probe(Pickler):
    """Pickles into a hash. An object for which `is_part` holds is noted and not entered."""

    def __init__(self, is_part: Callable[[Any], bool], *, to_ranks: bool, hash_memory: bool) -> None:
        self._hash = _Hash()
        super().__init__(self._hash, to_ranks=to_ranks)
        self.parts: list[Any] = []
        self._is_part = is_part
        self._hash_memory = hash_memory

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in ATOMS:
            return None
        if self._is_part(obj):
            self.parts.append(obj)
            return 0
        if type(obj) is list and len(obj) >= block.LONG and block.MARSHALLED.issuperset(map(type, obj)):
            for start in range(0, len(obj), _AT_ONCE):  # such as a column of text, without a call for each string
                self._hash.write(marshal.dumps(obj[start : start + _AT_ONCE], _BY_VALUE))
            return -len(obj)
        return None

    def locate(self, buffer: Memory) -> tuple[str, Any]:
        return "", buffer.hash() if self._hash_memory else None

    def digest(self, obj: Any) -> int:
        self.dump(obj)
        return self._hash.hasher.intdigest()


def members(obj: Any) -> list[Any]:
    """What the object itself holds, as opposed to what its `__getstate__` makes up."""
    found = list(getattr(obj, "__dict__", {}).values())
    if isinstance(obj, dict):
        found += dict.values(obj)
    elif isinstance(obj, (list, tuple, set, frozenset, collections.deque)):
        found += obj
    elif type(obj) in reducers.DICT_VIEWS:
        found += gc.get_referents(obj)
    elif isinstance(obj, types.MethodType):
        found += obj.__self__, obj.__func__
    elif isinstance(obj, types.GeneratorType) and obj.gi_frame is not None:
        found += obj.gi_frame.f_locals.values()
    for cls in type(obj).__mro__:
        if "__slots__" in vars(cls):
            slots = [each for each in vars(cls).values() if isinstance(each, types.MemberDescriptorType)]
            found += (getattr(obj, slot.__name__, None) for slot in slots)
    return found


def look(obj: Any, is_tracked: Callable[[Any], bool], *, to_ranks: bool, hash_memory: bool) -> Look:
    """The mark is a pair: how the object is made, and the state that it is then given."""
    # A __setstate__ may copy what it is given, and then a change to the original would not reach the copy.
    keeps_members = isinstance(obj, (torch.nn.Module, torch.optim.Optimizer))
    keeps_members |= not hasattr(type(obj), "__setstate__") and not kinds.is_stateful(type(obj))
    own = {id(member) for member in members(obj)} if keeps_members else set()

    def is_part(inner: Any) -> bool:
        return inner is obj or id(inner) in own or is_tracked(inner)

    probe = Probe(is_part, to_ranks=to_ranks, hash_memory=hash_memory)
    try:
        reduced = probe.reduce(obj)
        if isinstance(reduced, str):
            if getattr(obj, "__module__", None) == "__main__":
                raise TypeError("it pickles as a name, which only the notebook knows")
            return Look((), (reduced, None))
        state = _state_in(reduced)
        mark = probe.digest(reduced[:2]), probe.digest(state)
    except Exception as error:
        raise CannotPickle(obj if probe.latest is None else probe.latest, error) from None
    settable = reduced[0] in _PLAIN_CONSTRUCTORS or isinstance(obj, (dict, list, collections.deque))
    settable |= state[0] is not None and hasattr(type(obj), "__setstate__")
    return Look(
        [part for part in probe.parts if part is not obj],
        (*mark, settable and (*reduced, *[None] * 4)[5] in _PLAIN_SETTERS),
        probe._hash.size,
    )


def _state_in(reduced: tuple[Any, ...]) -> tuple[Any, list[Any] | None, list[Any] | None]:
    state, items, pairs = (*reduced[2:], None, None, None)[:3]
    if type(state) is dict and wrappers.LOCAL in state:
        state = {name: value for name, value in state.items() if name != wrappers.LOCAL}
    return state, _listed(items), _listed(pairs)


def _listed(items: Iterable[Any] | None) -> list[Any] | None:
    return None if items is None else list(items)


def can_follow(old: Look, new: Look) -> bool:
    """Whether a copy that matches `old` can be changed in place to match `new`."""
    return bool(old.mark and len(new.mark) == 3 and new.mark[2] and old.mark[0] == new.mark[0])


class Reduced(kinds.Opaque):
    """Changed in place by the steps that unpickling takes after it has made the object."""

    in_place = True

    def state(self, obj: Any) -> Any:
        state, items, pairs = _state_in(Probe(bool, to_ranks=False, hash_memory=False).reduce(obj))
        return dict(state) if type(state) is dict else state, items, pairs  # it may be the live __dict__

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        attributes, items, pairs = state
        if subclasses.builtin_under(type(obj)) is not None:
            return subclasses.fill(obj, attributes)
        if items is not None or pairs is not None:
            obj.clear()
        for item in items or ():
            obj.append(item)
        for key, value in pairs or ():
            obj[key] = value
        own = self.state(obj)[0]
        setter = getattr(type(obj), "__setstate__", torch.nn.Module.__setstate__)
        if attributes is not None and setter is not torch.nn.Module.__setstate__:
            if type(attributes) is not dict or not _is_a_selection(own, obj):
                obj.__setstate__(attributes)  # nothing else can read this state
                return
            attributes = {**attributes, **_derived(obj, attributes)}
        # Set only what differs: __getstate__ may have put None in place of a handle that is live here.
        for before, after in zip(halves(own), halves(attributes), strict=True):
            for name in before.keys() - after.keys():
                object.__delattr__(obj, name)
            for name, value in after.items():
                if name not in before or before[name] is not value:
                    object.__setattr__(obj, name, value)


def _is_a_selection(state: Any, obj: Any) -> bool:
    """Whether `__getstate__` only leaves attributes out, or puts None in their place."""
    own = getattr(obj, "__dict__", {})
    return type(state) is dict and all(
        name in own and (each is own[name] or each is None) for name, each in state.items()
    )


def _derived(obj: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The data that `__setstate__` computes from this state. On the live object it would wrap methods twice."""
    try:
        scratch = object.__new__(type(obj))
    except TypeError:  # it has fields in C
        return {}
    scratch.__setstate__(dict(state))
    computed = {name: each for name, each in vars(scratch).items() if each is not state.get(name, scratch)}
    return {name: each for name, each in computed.items() if not callable(each)}


class ByStateDict(kinds.Opaque):
    """A helper that pickles in a way of its own. Its `load_state_dict` keeps its tensors where they are.

    One that has no tensors and pickles all its attributes takes those instead, since a state dict may leave some out.
    """

    in_place = True

    def state(self, obj: Any) -> Any:
        pickled = REDUCED.state(obj)
        is_whole = type(pickled[0]) is dict and Look(_flat(pickled[0])).matches(Look(_flat(glance.attributes(obj))))
        return (pickled, None) if is_whole and not glance.Glance([obj]).holds_data() else (None, obj.state_dict())

    def backup(self, obj: Any) -> Any:
        pickled, state_dict = self.state(obj)
        return pickled, copy.deepcopy(state_dict)  # loading may write into the tensors that it has

    def apply(self, obj: Any, state: Any, loader: Unpickler) -> None:
        pickled, state_dict = state
        if pickled is None:
            obj.load_state_dict(state_dict)
        else:
            REDUCED.apply(obj, pickled, loader)


def _flat(attributes: dict[str, Any]) -> list[Any]:
    return [*attributes, *attributes.values()]


REDUCED, BY_STATE_DICT = Reduced(), ByStateDict()
