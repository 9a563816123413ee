"""What goes to the ranks beside the notebook's variables: the state of modules, imports, and `rank_setup` functions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbddp._cluster import libraries
from nbddp._compat import internals
from nbddp._kernel.capture import history, library_patches, user_modules
from nbddp._sync.placeholder import Placeholder
from nbddp._transfer.state import code, slots
from nbddp._transfer.state.slots import Slot
from nbddp._transfer.table import kinds, paths
from nbddp._transfer.table.entries import Entry, Survey
from nbddp._transfer.table.object_table import ObjectTable

_said: set[str] = set()
_torchs_ops: set[str] = set()


def values() -> dict[str, Any]:
    """By the name of a hidden variable."""
    namespace, found = code.namespace(), {}
    for slot, value in (*user_modules.changed().items(), *library_patches.find().items()):
        found[slot.name] = value
    found.update(_custom_ops())
    for name in _hidden_names():
        if name.startswith(slots.SETUP) and (function := namespace.get(name)) is not None:
            is_a_variable = code.is_notebooks_function(function) and function.__qualname__.isidentifier()
            if is_a_variable and namespace.get(function.__qualname__) is not function:
                del namespace[name]  # it was deleted, or defined anew without the decorator
            else:
                found[name] = function
    return found


def _custom_ops() -> dict[str, Any]:
    """The notebook's, which code may reach as torch.ops.a.b. Torch has a hundred of its own."""
    known = internals.find(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    if _torchs_ops.issuperset(getattr(known, "data", known)):  # going through a weak dict is ten times slower
        return {}
    for name in set(known).difference(_torchs_ops):
        made_in = getattr(internals.find(known.get(name), "_init_fn"), "__globals__", {}).get("__name__", "")
        if made_in.partition(".")[0] == "torch":
            _torchs_ops.add(name)
    others = {name: known.get(name) for name in sorted(set(known).difference(_torchs_ops))}
    return {
        slots.KEPT + name: each
        for name, each in others.items()
        if code.is_notebooks_function(internals.find(each, "_init_fn"))
    }


def _hidden_names() -> list[str]:
    """IPython adds a variable with each cell, so this looks at them one by one only if there is any to find."""
    names = list(code.namespace())
    return [name for name in names if name.startswith(slots.PREFIX)] if slots.PREFIX in "".join(names) else []


def _reached_by(table: ObjectTable, entries: list[Entry]) -> dict[str, Any]:
    """The slots that hold any of these objects, and the patches to their classes."""
    sent = {id(entry.obj) for entry in entries}
    classes = {entry.obj if issubclass(type(entry.obj), type) else type(entry.obj) for entry in entries}
    classes.update(cls for entry in entries if entry.kind is kinds.BULK for cls in entry.obj.classes)

    def is_sent(address: int) -> bool:
        return address in sent or ((block := table.block_at(address)) is not None and id(block.obj) in sent)

    found = {slot: slot.get() for slot in user_modules.holding(is_sent)}
    return {slot.name: value for slot, value in {**found, **library_patches.in_classes(classes)}.items()}


def sendable(table: ObjectTable, wanted: Mapping[str, Any], notes: list[str] | None) -> tuple[dict[str, Any], Survey]:
    """Those that can be sent, and what they reach. `notes` gets a line for each of the others, once in a kernel."""
    found, survey = {}, Survey()
    for name, value in wanted.items():
        own = table.survey([value])
        broken = next((entry for entry in own.entries if entry.error is not None), None)
        if broken is None or type(broken.obj) is Placeholder or name.startswith(slots.SETUP):
            found[name] = value
            survey.merge(own)
        elif notes is not None and name not in _said:
            _said.add(name)
            notes.append(
                f"The ranks do not have the notebook's {slots.shown(name)}, since this cannot be sent: "
                f"{paths.explain(table, {slots.shown(name): value}, broken)}. If they need it, set it in a function "
                "under @nbddp.rank_setup."
            )
    return found, survey


def with_all_they_share(table: ObjectTable, survey: Survey, notes: list[str]) -> dict[str, Any]:
    """Adds to the survey. What is carried may lead to more that modules hold."""
    found, more = sendable(table, values(), notes)
    tried = set(found)
    while True:
        survey.merge(more)
        table.follow_splits(survey)
        new = {name: each for name, each in _reached_by(table, survey.entries).items() if name not in tried}
        if not new:
            return found
        tried.update(new)
        new, more = sendable(table, new, None)
        found.update(new)


def imports() -> list[str]:
    """Those that the notebook can have made only for what they do: it never uses their names, or took all of them."""
    past = history.current()
    unused = (module for module, name in past.bare_imports.items() if name not in past.names)
    return list(filter(_may_have_effects, (*unused, *past.stars)))


def submodules() -> list[str]:
    """A library's submodule may add to the rest of it, as fastai's add methods to `Learner`."""
    return [
        each for each in history.current().submodules if _may_have_effects(each) and not user_modules.is_users(each)
    ]


def _may_have_effects(module: str) -> bool:
    package = module.partition(".")[0]
    is_plain = package in sys.stdlib_module_names or package in ("nbddp", "__main__") or libraries.is_known(module)
    return not is_plain and module in sys.modules


class HiddenVariables:
    """Keeps the modules and the hidden variables of a set of cell ranks in step."""

    def __init__(self) -> None:
        self._given: dict[str, Any] = {}  # what each slot held when that last went into its variable, or came from it
        self._linked: set[str] = set()

    def refresh(self, table: ObjectTable, survey: Survey, notes: list[str]) -> list[str]:
        """Gives the names that the cell needs."""
        namespace = code.namespace()
        linked = {name: slot.get() for name in self._linked if (slot := Slot.named(name)) and slot.holder() is not None}
        survey.merge(sendable(table, linked, None)[1])
        wanted = with_all_they_share(table, survey, notes)
        self._linked = {name for name in wanted if (slot := Slot.named(name)) and user_modules.is_users(slot.module)}
        for name in self._given.keys() - wanted.keys():
            del self._given[name]
            namespace.pop(name, None)
        for name, value in wanted.items():
            if name not in namespace or name not in self._given or not _is_same(name, self._given[name], value):
                namespace[name] = self._given[name] = value
        return _hidden_names()

    def take(self, names: Iterable[str], differing: Iterable[str]) -> None:
        """Put what a cell assigned into the notebook's modules. A private value that each rank has its own of stays."""
        for name in names:
            slot, value = Slot.named(name), code.namespace().get(name)
            if slot is None or name not in code.namespace() or slot.holder() is None or type(value) is Placeholder:
                continue
            if user_modules.is_users(slot.module) and not (name in differing and slot.steps[-1].startswith("_")):
                slot.set(value)
                self._given[name] = value
                self._linked.add(name)


def _is_same(name: str, old: Any, new: Any) -> bool:
    is_pair = name.rpartition(":")[2].startswith(slots.ITEM)
    return old is new or (is_pair and all(map(operator.is_, old, new)))


def forget_hidden_variables() -> None:
    for name in [
        name for name in code.namespace() if name.startswith(slots.PREFIX) and not name.startswith(slots.SETUP)
    ]:
        del code.namespace()[name]
