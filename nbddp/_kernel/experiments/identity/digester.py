"""Digests that are equal in any process for equal values and equal code.

A function, class or variable that has a name in the notebook or in one of the user's modules counts by that name. Its
content is a *definition*, which is digested apart, so that a resume can say which one has changed.
"""

from __future__ import annotations

import collections
import functools
import types
import uuid
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbddp._kernel.capture import sending, user_modules
from nbddp._kernel.experiments.identity.content import NOTEBOOK, SCALARS, Detail, Walk, hashed
from nbddp._kernel.experiments.identity.module_definitions import ON_IMPORT, ModuleDefinitions, Reference
from nbddp._transfer.state import code


class Content(NamedTuple):
    digest: str
    reaches: frozenset[Reference]


class Digester:
    """It remembers what it has seen, so it is for one moment of the notebook."""

    def __init__(self) -> None:
        self._modules = ModuleDefinitions()
        self._values: dict[int, tuple[Any, Content]] = {}  # with the object, which keeps its id taken
        self._definitions: dict[Reference, Content] = {}

    def of_value(self, value: Any) -> Content:
        """Digest one of a trial's values. One that cannot be told from its content matches nothing."""
        if type(value) in SCALARS:
            return Content(hashed(repr(value)), frozenset())
        if id(value) not in self._values:
            walk = Walk(self._modules)
            try:
                digest = hashed(walk.digest(value, Detail.EXACT))
            except Exception:
                digest = uuid.uuid4().hex
            self._values[id(value)] = value, Content(digest, self._reached(value, walk))
        return self._values[id(value)][1]

    def of_function(self, fn: Any) -> Content:
        walk = Walk(self._modules)
        return Content(walk.definition(fn), self._reached(fn, walk))

    def _reached(self, obj: Any, walk: Walk) -> frozenset[Reference]:
        """The notebook's variables are those that a launch would send. Who reads a module says what counts of it."""
        namespace, names = code.namespace(), sending.variables_reached(obj)
        variables = (name for name in names if not issubclass(type(namespace[name]), types.ModuleType))
        return frozenset([*walk.reached, *((NOTEBOOK, name) for name in variables)])

    def definitions(self, reaches: Iterable[Reference]) -> dict[str, str]:
        """Give the digest of each of these, and of all that they reach in turn, by the name that the user knows."""
        found: dict[Reference, str] = {}
        pending = list(reaches)
        while pending:
            if (reference := pending.pop()) not in found:
                if reference not in self._definitions:
                    self._definitions[reference] = self._define(*reference)
                found[reference] = self._definitions[reference].digest
                pending += self._definitions[reference].reaches
        return {_label(*reference): digest for reference, digest in sorted(found.items())}

    def _define(self, module: str, name: str) -> Content:
        walk = Walk(self._modules)
        if module == NOTEBOOK:
            return Content(walk.definition(code.namespace().get(name)), frozenset(walk.reached))
        text, reaches = self._modules.define(module, name)
        settings = [(steps, walk.digest(value, Detail.OUTLINE)) for steps, value in self._settings[module, name]]
        return Content(hashed(text, sorted(settings)), frozenset(reaches | walk.reached))

    @functools.cached_property
    def _settings(self) -> dict[Reference, list[tuple[str, Any]]]:
        """What the notebook has set in the user's modules, as by `config.LR = 0.1`."""
        found = collections.defaultdict(list)
        for slot, value in user_modules.changed().items():
            found[slot.module, slot.steps[0]].append((repr(slot.steps), value))
        return found


def _label(module: str, name: str) -> str:
    if module == NOTEBOOK:
        return name
    return f"the top level of {module}" if name == ON_IMPORT else f"{module}.{name}"
