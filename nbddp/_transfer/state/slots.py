"""Places in imported modules, such as `config.LR`, `Net.forward` or an entry of a registry. This imports no torch.

What was put into one travels as a variable with a name that no code can spell. So it follows the rules of variables:
it keeps its identity, changes deep inside it are seen, and it comes back from a cell.
"""

from __future__ import annotations

import contextlib
import sys
import types
import weakref
from typing import Any, NamedTuple

from nbddp._transfer.state.glance import SCALARS, Glance, attributes

PREFIX = "_nbddp:"
SETUP = f"{PREFIX}!setup:"  # and the name of a function under `rank_setup`
KEPT = f"{PREFIX}!kept:"  # for what only has to be loaded
ITEM, MEMBER = "[", "+"  # start the last step of a dict's entry, whose value is a pair, and of a list's or a set's
CELL = "("  # starts the step to a variable of a function's closure
_DEFAULTS = ("__defaults__", "__kwdefaults__")


class Absent:
    """The value of a slot that was deleted."""


class Slot(NamedTuple):
    module: str
    steps: tuple[str, ...]

    @property
    def name(self) -> str:
        return PREFIX + ":".join([self.module, *self.steps])

    @classmethod
    def named(cls, name: str) -> Slot | None:
        if not name.startswith(PREFIX) or name.startswith((SETUP, KEPT)):
            return None
        module, *steps = name.removeprefix(PREFIX).split(":")
        return cls(module, tuple(steps))

    def holder(self) -> Any:
        """None if the module is not imported, or lacks it."""
        found = sys.modules.get(self.module)
        for step in self.steps[:-1]:
            found = attributes(found).get(step)
        return found

    def get(self) -> Any:
        """Of an attribute."""
        holder, name = self.holder(), self.steps[-1]
        if name in _DEFAULTS and type(holder) is types.FunctionType:
            return getattr(holder, name)
        if name.startswith(CELL):
            return _closure(holder).get(name, Absent)
        return attributes(holder).get(name, Absent)

    def set(self, value: Any) -> Any:
        """Gives what `undo` needs."""
        holder, step = self.holder(), self.steps[-1]
        if holder is None:
            return None
        if step.startswith(ITEM):
            old = dict.get(holder, value[0], Absent)
            holder[value[0]] = value[1]
            return value[0], old
        if step.startswith(MEMBER):
            if any(each is value or (type(each) is type(value) is str and each == value) for each in holder):
                return Absent
            (holder.add if isinstance(holder, set) else holder.append)(value)
            return value
        old = self.get()
        if step.startswith(CELL):
            if old is not Absent:
                holder.__closure__[holder.__code__.co_freevars.index(step[1:])].cell_contents = value
        elif value is not Absent and value is not old:
            setattr(holder, step, value)
        elif value is not old:
            delattr(holder, step)
        return old

    def undo(self, old: Any) -> None:
        holder, step = self.holder(), self.steps[-1]
        with contextlib.suppress(LookupError, ValueError, TypeError, AttributeError):  # the job has been there since
            if step.startswith(ITEM) and old[1] is Absent:
                del holder[old[0]]
            elif step.startswith(MEMBER):
                holder.remove(old)
            else:
                self.set(old)


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    if type(function) is types.FunctionType:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                found[CELL + name] = cell.cell_contents
    return found


def _inside(function: Any, module: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """The state of a function in a module: its defaults, its attributes and its closure."""
    own = attributes(function)
    if "registry" in own and function.__globals__.get("__name__") == "functools":  # singledispatch
        return {("register", f"{CELL}registry"): _closure(own.get("register")).get(f"{CELL}registry")}
    if function.__globals__ is not module:
        return {}
    parts = {**own, **_closure(function), **{field: each for field in _DEFAULTS if (each := getattr(function, field))}}
    return {(name,): each for name, each in parts.items() if name not in ("__wrapped__", f"{CELL}__class__")}


def shown(name: str) -> str:
    """A variable's name, as the user would write it."""
    slot = Slot.named(name)
    if slot is None:
        return name.removeprefix(SETUP).removeprefix(KEPT)
    return ".".join([slot.module, *(step for step in slot.steps if not step.startswith((ITEM, MEMBER, CELL)))])


def of_module(module: types.ModuleType) -> dict[Slot, Any]:
    """Its globals, the attributes of its classes, and the state of its functions."""
    title, found = attributes(module)["__name__"], {}

    def add(steps: tuple[str, ...], holder: Any) -> None:
        for name, value in list(attributes(holder).items()):
            cls = type(value)
            if type(name) is not str or ":" in name or name == "_abc_impl":
                continue
            if cls is types.FunctionType:
                for inner, each in _inside(value, attributes(module)).items():
                    found[Slot(title, (*steps, name, *inner))] = each
            is_submodule = issubclass(cls, types.ModuleType) and attributes(value).get("__name__") == f"{title}.{name}"
            is_torchs = cls is types.FunctionType and "hooked" in attributes(value)  # around an optimizer's step
            if not is_submodule and not is_torchs and (not name.startswith("__") or cls is types.FunctionType):
                found[Slot(title, (*steps, name))] = value
            is_own_class = issubclass(cls, type) and attributes(value).get("__module__") == title
            if is_own_class and (not steps or value.__qualname__ == ".".join([*steps, name])):
                add((*steps, name), value)

    add((), module)
    return found


_watched: weakref.WeakValueDictionary[str, Watched] = weakref.WeakValueDictionary()


def came_with_import(module: str, name: str, value: Any) -> bool:
    """As far as is known. Another process then has its counterpart under the same name."""
    watched = _watched.get(module)
    return watched is None or watched.first.get(Slot(module, (name,))) is value


class Watched:
    """A module, and what it held when this was made."""

    def __init__(self, module: types.ModuleType) -> None:
        self.module = module
        self.first = of_module(module)
        self.glances = {slot: Glance([value]) for slot, value in self.first.items() if type(value) not in SCALARS}
        self.holding: dict[int, list[Slot]] = {}  # by the id of an object in them
        for slot, glance in self.glances.items():
            for obj in glance.objects():
                self.holding.setdefault(id(obj), []).append(slot)
        self._changed: dict[Slot, None] = {}
        _watched[attributes(module)["__name__"]] = self

    def note_changed(self, slot: Slot) -> None:
        self._changed[slot] = None

    def changed(self, *, reads_bytes: bool = True) -> dict[Slot, Any]:
        """Each slot that has ever differed, with its value now. One with too many objects to compare counts too."""
        now = of_module(self.module)
        for slot in {**self.first, **now}:
            if slot not in self._changed and self._differs(slot, now.get(slot, Absent), reads_bytes):
                self._changed[slot] = None
        return {slot: now[slot] if slot in now else slot.get() for slot in self._changed}

    def _differs(self, slot: Slot, value: Any, reads_bytes: bool) -> bool:
        if value is Absent and (slot.steps[-1] in _DEFAULTS or slot.get() is not Absent):
            return False  # it is no longer one that is watched
        holders = (Slot(slot.module, slot.steps[:length]) for length in range(1, len(slot.steps)))
        if any(each in self.first and each.get() is not self.first[each] for each in holders):
            return False  # it goes with what has replaced its holder
        if value is not self.first.get(slot, Absent):
            return True
        glance = self.glances.get(slot)
        return glance is not None and (not glance.is_whole or glance.has_changed(reads_bytes=reads_bytes))
