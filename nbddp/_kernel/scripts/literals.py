"""Small plain values, as source."""

from __future__ import annotations

import math
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

WIDTH = 100
_MOST_PARTS, _LONGEST_TEXT = 100, 2000
_BRACKETS: dict[Any, str] = {list: "[]", tuple: "()", set: "{}", dict: "{}"}
_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device])
_SCALARS |= {pathlib.PosixPath}


def parts_of(value: Any) -> list[Any] | None:
    """All that it is made of, itself first. None unless it can be written out."""
    found, size = [value], 0
    for each in found:
        if (cls := type(each)) in _BRACKETS:
            if len(found) + len(each) > _MOST_PARTS:
                return None
            found += [*each, *each.values()] if cls is dict else each
        elif (
            cls not in _SCALARS
            or (cls is int and each.bit_length() > 256)
            or (cls in (str, bytes) and (size := size + len(each)) > _LONGEST_TEXT)
        ):
            return None
    mutable = [id(each) for each in found if is_mutable(each)]
    return found if len(set(mutable)) == len(mutable) else None


def is_mutable(value: Any) -> bool:
    return type(value) in (list, set, dict)


def are_equal(one: Any, other: Any) -> bool:
    """Whether a script may have one for the other."""
    return one is other or (parts_of(one) is not None and parts_of(other) is not None and repr(one) == repr(other))


def quoted(text: str | bytes) -> str:
    """In double quotes, as formatters write it."""
    shown = repr(text)
    prefix, body = ("b", shown[2:-1]) if isinstance(text, bytes) else ("", shown[1:-1])
    return shown if '"' in body else f'{prefix}"{body}"'


def bracketed(opening: str, items: Iterable[str], closing: str, *, room: int = WIDTH, is_tuple: bool = False) -> str:
    """On one line if that fits, and else with a line for each item."""
    items = list(items)
    line = f"{opening}{', '.join(items)}{',' if is_tuple and len(items) == 1 else ''}{closing}"
    if len(line) <= room and "\n" not in line:
        return line
    return "\n".join([opening, *(f"    {each},".replace("\n", "\n    ") for each in items), closing])


class Writer:
    def __init__(self, imported: Callable[[str], str], secret: Callable[[str, Any], str | None]) -> None:
        """`imported` gives the script's name for `module` or `module:name`. `secret` gives source in place of one."""
        self._imported, self._secret = imported, secret

    def write(self, value: Any, name: str) -> str:
        """For a value that has `parts_of`, and that is known by this name."""
        cls, room = type(value), WIDTH - len(name) - 8
        if cls is dict:
            pairs = (
                f"{self.write(key, '')}: {self.write(each, key if type(key) is str else name)}"
                for key, each in value.items()
            )
            return bracketed("{", pairs, "}", room=room)
        if cls in _BRACKETS:
            items = [self.write(each, name) for each in value]
            if cls is set and not items:
                return "set()"
            opening, closing = _BRACKETS[cls][0], _BRACKETS[cls][1]
            return bracketed(opening, sorted(items) if cls is set else items, closing, room=room, is_tuple=cls is tuple)
        if cls in (str, bytes):
            return self._secret(name, value) or quoted(value)
        if cls is float and not math.isfinite(value):
            return f'float("{value}")'
        if cls is complex:
            return f"complex({self.write(value.real, name)}, {self.write(value.imag, name)})"
        if cls is torch.dtype:
            return self._imported("torch") + repr(value).removeprefix("torch")
        if cls is torch.device:
            return f'{self._imported("torch")}.device("{value}")'
        if cls is pathlib.PosixPath:
            return f"{self._imported('pathlib:Path')}({self.write(str(value), name)})"
        return repr(value)
