"""Which kind an object is of. None means a value that is simply sent along, with no identity to keep."""

from __future__ import annotations

import datetime
import pathlib
import types
from collections.abc import Callable
from typing import Any

import torch

from nbddp._transfer.memory import tensors
from nbddp._transfer.pickling import reducers, sentinels, wrappers
from nbddp._transfer.pickling.default_state import PICKLE_HOOKS, UNPICKLE_HOOKS
from nbddp._transfer.pickling.pickler import Pickler
from nbddp._transfer.state import code, glance
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.kinds import ATOMS, Kind

_Rule = Callable[[Any], Kind | None]

_LOOKED_FOR = (torch.utils.data.DataLoader, torch.utils.data.Sampler)


class _Plain:
    pass


class Classifier:
    """Remembers its answers by class, so it should not outlive one pass over the objects."""

    def __init__(self) -> None:
        self._by_class: dict[type, Kind | _Rule | None] = {**kinds.BY_TYPE, **dict.fromkeys(ATOMS)}
        self._by_class[tuple] = _tuple
        self._classes: dict[type, Kind | None] = {}
        self._plain: dict[type, bool] = {}

    def kind_of(self, obj: Any) -> Kind | None:
        cls = type(obj)
        try:
            rule = self._by_class[cls]
        except KeyError:
            rule = self._by_class[cls] = self._class if issubclass(cls, type) else _rule_for(cls)
        return rule if rule is None or isinstance(rule, Kind) else rule(obj)

    def always_tracked(self, obj: Any) -> bool:
        """What keeps its identity even inside an opaque object, since pickling never makes one up."""
        cls = type(obj)
        if cls is types.FunctionType or issubclass(cls, type):
            return self.kind_of(obj) is not None
        if issubclass(cls, torch.nn.Parameter) or kinds.is_stateful(cls):
            return True
        return cls.__base__ is not None and cls.__base__.__name__ == "BitGenerator"

    def is_plain(self, cls: type) -> bool:
        """Whether its instances are mere records, which plain pickle copies and for which nothing looks in a table."""
        if cls not in self._plain:
            is_record = not issubclass(cls, (type, *_LOOKED_FOR)) and not hasattr(cls, "_nbddp_of_one_rank")
            is_record = is_record and not kinds.is_stateful(cls) and reducers.reducer_for(cls) is None
            rule = _rule_for(cls) if is_record and type(cls.__getattribute__) is types.WrapperDescriptorType else None
            self._plain[cls] = rule is kinds.INSTANCE or (rule is kinds.FROZEN and _is_made_by_namedtuple(cls))
        return self._plain[cls]

    def _class(self, cls: type) -> Kind | None:
        if cls not in self._classes:
            self._classes[cls] = kinds.CLASS if code.travels_by_value(cls) else None
        return self._classes[cls]

    def forget(self) -> None:
        self._by_class.clear()  # it holds a bound method, and the cycle would keep classes alive


def _rule_for(cls: type) -> Kind | _Rule | None:
    if cls is types.FunctionType:
        return _function
    if issubclass(cls, torch.Tensor):
        return lambda tensor: kinds.DENSE if tensors.is_dense(tensor) else kinds.OPAQUE
    if tensors.is_array_type(cls):
        return _array
    if _is_value(cls):
        return None
    kind = _kind_for(cls)
    if cls is object or sentinels.of_class(cls):
        return lambda obj: None if sentinels.home_of(obj) else kind
    if issubclass(cls, dict) and cls.__dictoffset__ and kind is opaque.REDUCED:
        return lambda obj: kinds.KEYED if glance.attributes(obj) is obj else kind
    if kind is kinds.WRAPPER:
        return lambda obj: opaque.REDUCED if wrappers.inner_of(obj) is None else kind
    return kind


def _kind_for(cls: type) -> Kind:
    if wrappers.inner_name(cls):
        return kinds.WRAPPER
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and not cls.__dictoffset__:
        return kinds.FROZEN
    if issubclass(cls, torch.jit.ScriptModule):
        return kinds.SCRIPTED
    if reducers.keeps_plain_state(cls) or _pickles_plainly(cls):
        return kinds.INSTANCE
    if issubclass(cls, (torch.nn.Module, torch.optim.Optimizer)) and reducers.is_made_plainly(cls):
        return opaque.REDUCED
    # The state dict of a source of data says where to resume, so loading it would skip what one pass has read.
    is_a_source = any(hasattr(cls, name) for name in ("__iter__", "__next__", "__getitem__"))
    return opaque.BY_STATE_DICT if kinds.is_stateful(cls) and not is_a_source else opaque.REDUCED


def _is_made_by_namedtuple(cls: Any) -> bool:
    """With no way of pickling of its own."""
    made = getattr(getattr(cls, "__getnewargs__", None), "__module__", None) == "collections"
    return made and reducers.is_made_plainly(cls) and "_fields" in vars(cls) and not hasattr(cls, "__setstate__")


def _array(array: Any) -> Kind:
    if tensors.take_array_apart(array):
        return kinds.ARRAY
    return kinds.OPAQUE if tensors.views_device_memory(array) else opaque.REDUCED


def _tuple(items: tuple[Any, ...]) -> Kind | None:
    return None if ATOMS.issuperset(map(type, items)) else kinds.FROZEN


def _function(function: types.FunctionType) -> Kind | None:
    if code.importable(function):
        return None
    return kinds.FUNCTION if wrappers.compiled_from(function) is None else kinds.WRAPPER


def _is_value(cls: type) -> bool:
    if issubclass(cls, types.ModuleType):
        return True
    if issubclass(cls, (datetime.date, pathlib.PurePath)):
        return not code.travels_by_value(cls)
    names = reducers.lineage(cls)
    return bool(names & {"numpy.generic", "numpy.dtype"}) and "numpy.void" not in names


def _pickles_plainly(cls: type) -> bool:
    if any(getattr(cls, name) is not getattr(object, name) for name in PICKLE_HOOKS):
        return False
    if any(hasattr(cls, name) for name in UNPICKLE_HOOKS) or cls in Pickler.dispatch_table:
        return False
    if reducers.reducer_for(cls) not in (None, reducers.without_lookups) and not issubclass(
        cls, torch.utils.data.DataLoader
    ):
        return False
    # Anything larger has slots, or fields in C.
    return cls.__basicsize__ <= _Plain.__basicsize__ and not cls.__itemsize__ and bool(cls.__dictoffset__)
