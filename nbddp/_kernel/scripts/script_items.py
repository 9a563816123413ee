"""The values of a script, and the names that they have there."""

from __future__ import annotations

import builtins
import enum
import importlib
import keyword
import os
import re
from dataclasses import dataclass, field
from typing import Any

from nbddp._kernel.scripts import literals
from nbddp._kernel.scripts.import_lines import Import
from nbddp._security import credentials
from nbddp._transfer.state import code


class Form(enum.Enum):
    IMPORT, CONSTANT, DEFINITION, STORED = range(4)


@dataclass(eq=False)
class Item:
    """One value of the script."""

    name: str  # that its text assigns, or that it is loaded under
    form: Form
    value: Any
    text: str = ""
    origin: Import | None = None
    needs: dict[str, Item] = field(default_factory=dict)  # the variables that its text reads as it runs
    holds: list[Item] = field(default_factory=list)  # what a stored value refers to by name
    may_run: list[Item] = field(default_factory=list)  # code that is called as it is defined or loaded
    reads: list[str] = field(default_factory=list)  # the variables of its own code


@dataclass
class Line:
    """Source in pieces, of which an item stands for whichever name it has by then."""

    parts: list[str | Item]


class Items:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.variables: dict[str, Item] = {}  # what each name must stand for once the job runs
        self.by_id: dict[int, Item] = {}
        self.secrets: dict[str, str] = {}  # the environment variable that stands for each
        self.environment: dict[str, None] = {}  # the variables that the script reads
        self.words: set[str] = set()  # all names and attributes in the source
        self.literals = literals.Writer(self.imported, self.secret)
        self._namespace = code.namespace()
        self._taken: set[str] = set()

    def clear(self) -> None:
        """Items refer to one another in circles, which would keep a model alive until the collector runs."""
        for each in (*self.items, self):
            vars(each).clear()

    def _add(self, item: Item) -> Item:
        self.items.append(item)
        self._taken.add(item.name)
        if item.form is not Form.CONSTANT or literals.is_mutable(item.value):
            self.by_id.setdefault(id(item.value), item)
        return item

    def new_name(self, wanted: str) -> str:
        """One that neither the notebook nor the script has."""
        name = re.sub(r"\W+", "_", wanted).strip("_") or "value"
        name = f"_{name}" if name[0].isdecimal() else name
        while name in self._taken or name in self._namespace or keyword.iskeyword(name) or hasattr(builtins, name):
            stem, _, number = name.rpartition("_")
            name = f"{stem}_{int(number) + 1}" if stem and number.isdecimal() else f"{name}_1"
        self._taken.add(name)
        return name

    def imported(self, what: str) -> str:
        """The script's name for `module` or `module:name`, for nbddp's own lines."""
        module, _, member = what.partition(":")
        value = getattr(importlib.import_module(module), member) if member else importlib.import_module(module)
        name = member or module
        if (known := self.variables.get(name)) is None or known.value is not value:
            if id(value) in self.by_id and self._namespace.get(name, value) is not value:
                name = self.by_id[id(value)].name
            else:
                name = name if self._namespace.get(name, value) is value else self.new_name(name)
                origin = Import.named([*module.split("."), *filter(None, [member])], name, is_module=not member)
                self.variables[name] = self._add(Item(name, Form.IMPORT, value, origin=origin))
        self.words.add(name)
        return name

    def secret(self, name: str, value: Any) -> str | None:
        """Source that reads a credential from the environment, if this is one or has one in it."""
        text = value if isinstance(value, str) else os.fsdecode(value)
        known = credentials.in_environment()
        if text not in known and not credentials.is_credential(name, value) and not any(each in text for each in known):
            return None
        variable = self.secrets.setdefault(text, known.get(text) or credentials.as_variable(name))
        self.environment[variable] = None
        source = f'{self.imported("os")}.environ["{variable}"]'
        return source if isinstance(value, str) else f"{source}.encode()"
