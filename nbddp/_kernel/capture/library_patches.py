"""What the notebook has put into installed modules: patches, settings, and entries in registries.

Going through all modules would take longer than a launch, and could not tell the user's changes from a library's own.
So this looks in those modules, classes and containers that the code in `history` names, in the registries of the
functions that it calls, and in the classes of the objects that are sent.
"""

from __future__ import annotations

import inspect
import re
import sys
import textwrap
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from nbddp._kernel.capture import history, user_modules
from nbddp._kernel.capture.history import Chain, History
from nbddp._transfer.bulk.identity import same_objects
from nbddp._transfer.state import code
from nbddp._transfer.state.glance import SCALARS, attributes
from nbddp._transfer.state.slots import ITEM, MEMBER, Absent, Slot

# Each process has its own of what these hold.
_NOT_CARRIED = ("__main__", "sys", "os", "nbddp", "IPython", "ipykernel", "ipywidgets", "warnings", "logging", "atexit")
_REGISTERS = re.compile(r"register|^add_|install|hook|^pickle$", re.IGNORECASE)
_DEPTH = 3  # of calls below a function that registers
_ALWAYS = {  # torch's global hooks and safe globals, whoever defined them
    "torch.nn.modules.module": r"_global_\w+_hooks\w*",
    "torch.optim.optimizer": r"_global_optimizer_\w+_hooks",
    "torch._weights_only_unpickler": r"_marked_safe_globals_set",
}


class _Holder(NamedTuple):
    obj: Any
    module: str
    steps: tuple[str, ...]

    def child(self, name: str) -> _Holder | None:
        value = attributes(self.obj).get(name, Absent)
        if value is Absent and issubclass(type(self.obj), type):  # inherited
            value = next((attributes(base)[name] for base in self.obj.__mro__ if name in attributes(base)), Absent)
            return None if value is Absent else _Holder(value, "", ())
        return None if value is Absent else _at_home(value) or _Holder(value, self.module, (*self.steps, name))

    def slot(self, step: str) -> Slot:
        return Slot(self.module, (*self.steps, step))

    @property
    def is_librarys(self) -> bool:
        return (
            attributes(sys.modules.get(self.module)).get("__spec__") is not None  # or no rank could import it
            and self.module.partition(".")[0] not in _NOT_CARRIED
            and not user_modules.is_users(self.module)
        )


def _at_home(obj: Any) -> _Holder | None:
    """A module or a class, by its own name."""
    own = attributes(obj)
    if issubclass(type(obj), types.ModuleType) and sys.modules.get(own.get("__name__", "")) is obj:
        return _Holder(obj, own["__name__"], ())
    if issubclass(type(obj), type) and type(module := own.get("__module__")) is str:
        slot = Slot(module, tuple(obj.__qualname__.split(".")))
        return _Holder(obj, *slot) if slot.get() is obj else None
    return None


def _along(chain: Chain, past: History) -> Iterator[list[_Holder]]:
    """For each meaning of the chain's first name, what each start of the chain stands for, as far as that goes."""
    value = code.namespace().get(chain[0], Absent)
    starts = [_at_home(value)]
    paths = [*past.aliases.get(chain[0], ())]
    paths += (
        (*star.split("."), chain[0]) for star in past.stars if attributes(sys.modules.get(star)).get(chain[0]) is value
    )
    for path in paths:  # the import may be inside a function
        module = _at_home(sys.modules.get(".".join(path[:-1])))
        starts.append((module and module.child(path[-1])) or _at_home(sys.modules.get(".".join(path))))
    for start in {id(each.obj): each for each in starts if each is not None}.values():
        yield _follow(start, chain[1:])


def _meanings(chain: Chain, past: History) -> Iterator[_Holder]:
    """What the whole chain may stand for in an installed module."""
    if chain:
        yield from (each[-1] for each in _along(chain, past) if len(each) == len(chain) and each[-1].is_librarys)


def _follow(first: _Holder | None, steps: Iterable[str]) -> list[_Holder]:
    found = [first] if first else []
    for step in steps:
        if not found or (following := found[-1].child(step)) is None:
            break
        found.append(following)
    return found


def _with_containers(holder: _Holder) -> Iterator[_Holder]:
    """A registry is most often an object around a dict."""
    yield holder
    if not issubclass(type(holder.obj), (type, types.ModuleType, types.FunctionType)):
        for name, value in list(attributes(holder.obj).items()):
            if type(name) is str and issubclass(type(value), (dict, list, set)):
                yield _Holder(value, holder.module, (*holder.steps, name))


def _registries(function: Any, owners: list[_Holder], depth: int = _DEPTH) -> Iterator[_Holder]:
    function = function.__func__ if type(function) in (classmethod, staticmethod) else function
    home = (
        _at_home(sys.modules.get(function.__globals__.get("__name__", "")))
        if type(function) is types.FunctionType
        else None
    )
    if home is None or not depth or not home.is_librarys:
        return
    words, scopes = code.uses(function.__code__).words, [home, *owners]
    scopes += [each for word in words if (each := home.child(word)) and issubclass(type(each.obj), types.ModuleType)]
    for found in filter(None, (scope.child(word) for scope in scopes for word in words)):
        if type(found.obj) in (types.FunctionType, classmethod, staticmethod):
            yield from _registries(found.obj, [], depth - 1)
        else:
            yield from _with_containers(found)


_named: tuple[object, list[_Holder]] = (None, [])
_sources: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_scans: dict[int, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}  # by holder: its content, and what is the user's


def _read_called_code(past: History) -> None:
    """Add to the history the functions and classes of the user's modules that it calls, and those that they call."""
    done: set[Chain] = set()
    while user_modules.any_imported() and (waiting := past.called - done):
        done |= waiting
        for called in (each[-1].obj for chain in waiting for each in _along(chain, past) if len(each) > 0):
            is_code = issubclass(type(called), (type, types.FunctionType))
            if is_code and user_modules.is_users(called.__module__):
                past.read_once(_source_of(called), called.__module__)
        past.read_scripts()


def _source_of(definition: Any) -> str:
    if definition not in _sources:
        try:
            _sources[definition] = textwrap.dedent(inspect.getsource(definition))
        except (OSError, TypeError, SyntaxError):  # it was generated, or its file has changed
            _sources[definition] = ""
    return _sources[definition]


def _named_holders(past: History) -> list[_Holder]:
    global _named

    def key() -> object:
        counts = len(past.chains), len(past.called), len(past.targets), len(sys.modules)
        return id(past), *counts, user_modules.latest_version()

    if key() != _named[0]:
        _read_called_code(past)
        named = (holder for chain in list(past.chains) for holders in _along(chain, past) for holder in holders)
        found = [each for holder in named for each in _with_containers(holder)]
        for chain in (each for each in list(past.called) if _REGISTERS.search(each[-1].rpartition(":")[2])):
            for holders in _along(chain, past):
                if len(holders) == len(chain):
                    found += _registries(holders[-1].obj, holders[-2:-1])
        for first, *steps in (target.split(".") for target in past.targets):
            found += _follow(_at_home(sys.modules.get(first)), steps[:-1])
        _named = key(), list({id(each.obj): each for each in found if each.is_librarys}.values())
        _scans.clear()
    return _named[1]


def _label(key: Any) -> str:
    name = repr(key) if type(key) in (str, int) else f"{getattr(key, '__qualname__', type(key).__name__)} {id(key)}"
    return name.replace(":", ";")


def _entries(obj: Any) -> dict[str, Any]:
    if issubclass(type(obj), dict):
        return {ITEM + _label(key): (key, value) for key, value in list(dict.items(obj))}
    return {MEMBER + _label(each): each for each in list(obj)} if type(obj) in (list, set) else {}


def _users_in(holder: _Holder) -> dict[Slot, Any]:
    obj, is_own = holder.obj, user_modules.is_users_own
    items = dict.values(obj) if issubclass(type(obj), dict) else obj if type(obj) in (list, set) else ()
    content, known = (*attributes(obj).values(), *items), _scans.get(id(obj))
    if known is None or not same_objects(content, known[1]):
        found = {name: each for name, each in list(attributes(obj).items()) if type(name) is str and is_own(each)}
        for step, each in _entries(obj).items() if any(map(is_own, items)) or issubclass(type(obj), dict) else ():
            found.update({step: each} if any(map(is_own, each if step.startswith(ITEM) else [each])) else {})
        known = _scans[id(obj)] = obj, content, {name: each for name, each in found.items() if name != "_"}
    return {holder.slot(step): each for step, each in known[2].items()}


def _torchs_registries() -> Iterator[tuple[Slot, Any]]:
    for name, pattern in _ALWAYS.items():
        for variable, container in list(attributes(sys.modules.get(name)).items()):
            if variable[:2] in ("_g", "_m") and container and re.fullmatch(pattern, variable):
                for step, entry in _entries(container).items():
                    value = entry[1] if step.startswith(ITEM) else entry[0] if type(entry) is tuple else entry
                    module = str(getattr(value, "__module__", ""))
                    is_torchs_own = module.startswith("torch") and not step.startswith(ITEM)
                    if not is_torchs_own and not module.startswith("nbddp"):
                        yield Slot(name, (variable, step)), entry


def find() -> dict[Slot, Any]:
    past, found = history.current(), dict(_torchs_registries())
    if any("backward_hooks" in slot.steps[0] or "backward_pre" in slot.steps[0] for slot in found):
        flag = Slot("torch.nn.modules.module", ("_global_is_full_backward_hook",))
        found[flag] = flag.get()
    for holder in _named_holders(past):
        found.update(_users_in(holder))
        found.update(_settings_in(holder, past))
    found.update(_assigned_attributes(past))
    found.update(_assigned_items(past))
    return found


def _settings_in(holder: _Holder, past: History) -> Iterator[tuple[Slot, Any]]:
    """The attributes that code may have assigned without naming their owner. On a rank, the others change nothing."""
    own = attributes(holder.obj)
    for name in own.keys() & past.attributes:
        if not name.startswith("__") and _is_a_setting(own[name], name):
            yield holder.slot(name), own[name]
    if past.assigned_by_name:
        for name in own.keys() & past.words:
            if not name.startswith("_") and type(own[name]) in SCALARS:
                yield holder.slot(name), own[name]


def _is_a_setting(value: Any, name: str) -> bool:
    """Plain data, or a function in another's place: what a process has no reason to have its own of."""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType):
        return bool(value.__name__ != name and code.importable(value))
    return user_modules.is_plain(value)


def _assigned_attributes(past: History) -> Iterator[tuple[Slot, Any]]:
    for *owner, name in list(past.assigned):
        for holder in _meanings(tuple(owner), past):
            slot, is_in_a_module = holder.slot(name), ":" in owner[0]
            value = slot.get()
            if value is Absent or _is_its_own_home(value, slot):
                continue
            if not is_in_a_module or _is_a_setting(value, name):
                yield slot, value
    for chain in list(past.assigned_by_name):
        for holder in _meanings(chain, past):
            for name, value in list(attributes(holder.obj).items()):
                if type(name) is str and not name.startswith("_") and type(value) in SCALARS:
                    yield holder.slot(name), value


def _assigned_items(past: History) -> Iterator[tuple[Slot, Any]]:
    for chain, key in list(past.items):
        if chain[-1] == "modules" and getattr(attributes(sys.modules.get(key)).get("__spec__"), "name", key) != key:
            yield Slot("sys", ("modules", ITEM + _label(key))), (key, sys.modules[key])  # an alias, as for old pickles
        for holder in _meanings(chain, past):
            if _is_a_table(holder.obj) and dict.__contains__(holder.obj, key):
                yield holder.slot(ITEM + _label(key)), (key, dict.__getitem__(holder.obj, key))
    for chain in list(past.mutated):  # as by `update` or `append`, with a key or a member that the code spells out
        for holder in _meanings(chain, past):
            if _is_a_table(holder.obj):
                entries = ((key, dict.__getitem__(holder.obj, key)) for key in dict.keys(holder.obj) & past.words)
                yield from (
                    (holder.slot(ITEM + _label(each[0])), each) for each in entries if user_modules.is_plain(each)
                )
            elif type(holder.obj) in (list, set):
                members = (each for each in list(holder.obj) if type(each) is str and each in past.words)
                yield from ((holder.slot(MEMBER + _label(each)), each) for each in members)


def _is_a_table(obj: Any) -> bool:
    return issubclass(type(obj), dict) and "RcParams" not in type(obj).__name__  # those go as settings


def in_classes(classes: Collection[type]) -> dict[Slot, Any]:
    """As after `type(model.block).forward = mine`."""
    found: dict[Slot, Any] = {}
    past = history.current() if classes else None
    for holder in map(_at_home, {base for cls in classes for base in cls.__mro__}):
        if holder is not None and past is not None and holder.is_librarys:
            found.update(_users_in(holder))
            found.update(_settings_in(holder, past))
    return found


def _is_its_own_home(value: Any, slot: Slot) -> bool:
    """The library's original. By its name, a rank would find the patch that it is to replace."""
    if not issubclass(type(value), (type, types.FunctionType)) or user_modules.is_users_own(value):
        return False
    return (value.__module__, value.__qualname__) == (slot.module, ".".join(slot.steps))
