"""How a script imports what the notebook has imported."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbddp._kernel.capture import user_modules
from nbddp._kernel.capture.history import History
from nbddp._kernel.scripts import literals
from nbddp._transfer.state import code
from nbddp._transfer.state.glance import attributes

_LONGEST = 88  # from where ruff and black put each name on a line of its own


class Import(NamedTuple):
    module: str
    member: str = ""  # of `from module import member`
    alias: str = ""
    is_unused: bool = False  # it is there for what importing it does

    @classmethod
    def named(cls, path: Iterable[str], name: str, *, is_module: bool) -> Import:
        *package, last = path
        if is_module and (not package or last != name):
            return cls(".".join([*package, last]), "", "" if last == name else name)
        return cls(".".join(package), last, "" if last == name else name)

    @property
    def line(self) -> str:
        what = f"from {self.module} import {self.member}" if self.member else f"import {self.module}"
        return what + (f" as {self.alias}" if self.alias else "") + ("  # noqa: F401" if self.is_unused else "")


def find(name: str, value: Any, past: History, *, has_state: bool) -> Import | None:
    """The import that gives a variable its value, as the notebook wrote it if it did.

    An object of the user's modules that `has_state` is not imported, since the notebook may have changed it.
    """
    is_module = issubclass(type(value), types.ModuleType)
    for path in (*sorted(past.aliases.get(name, ())), *((*star.split("."), name) for star in past.stars)):
        owner = sys.modules.get(".".join(path[:-1]))
        if is_module and sys.modules.get(".".join(path)) is value:
            return Import.named(path, name, is_module=True)
        is_there = owner is not None and attributes(owner).get(path[-1], past) is value
        if is_there and not (has_state and user_modules.is_users(".".join(path[:-1]))):
            return Import.named(path, name, is_module=False)
    return by_its_own_name(name, value)


def by_its_own_name(name: str, value: Any) -> Import | None:
    if issubclass(type(value), types.ModuleType):
        own = attributes(value).get("__name__", "")
        return Import.named(own.split("."), name, is_module=True) if own in sys.modules and own != "__main__" else None
    is_code = issubclass(type(value), (type, types.FunctionType))
    if not is_code or not code.importable(value) or "." in value.__qualname__:
        return None
    parts = value.__module__.split(".")
    homes = (parts[:length] for length in range(1, len(parts) + 1))
    home = next(
        (each for each in homes if attributes(sys.modules.get(".".join(each))).get(value.__name__) is value), parts
    )
    return Import.named([*home, value.__qualname__], name, is_module=False)


def sorted_blocks(imports: Iterable[Import]) -> list[str]:
    """In isort's order: the standard library's, and then the others."""
    blocks: dict[int, list[Import]] = {}
    for each in dict.fromkeys(imports):
        package = each.module.partition(".")[0]
        blocks.setdefault(0 if package == "__future__" else 1 if package in sys.stdlib_module_names else 2, []).append(
            each
        )
    return ["\n".join(_sorted(blocks[kind])) for kind in sorted(blocks)]


def _natural(text: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", text.lower())]


def _member_key(member: str) -> tuple[Any, ...]:
    """Constants, classes, and then the rest."""
    return 0 if member.isupper() and len(member) > 1 else 1 if member[:1].isupper() else 2, _natural(member), member


def _sorted(imports: list[Import]) -> list[str]:
    keyed: list[tuple[Any, str]] = []
    together: dict[str, list[str]] = {}
    for each in imports:
        if each.member and not each.alias and not each.is_unused:
            together.setdefault(each.module, []).append(each.member)
        else:
            keyed.append(((bool(each.member), _natural(each.module), _member_key(each.member), each.alias), each.line))
    for module, members in together.items():
        members.sort(key=_member_key)
        line = f"from {module} import {', '.join(members)}"
        if len(line) > _LONGEST:
            line = literals.bracketed(f"from {module} import (", members, ")", room=0)
        keyed.append(((True, _natural(module), _member_key(members[0]), ""), line))
    return [line for _, line in sorted(keyed)]
