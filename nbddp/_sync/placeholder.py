"""What the notebook has under the name of a value that stayed on the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from nbddp._protocol import messages

NOTHING = object()


class OnTheRanks(RuntimeError, AttributeError):
    """Also an AttributeError, so that tools which probe every variable with `hasattr` keep working."""


class Placeholder:
    __slots__ = ("_nbddp_lost", "_nbddp_name", "_nbddp_older", "_nbddp_parts", "_nbddp_stays")

    _nbddp_name: str
    _nbddp_stays: messages.Stays
    _nbddp_older: Any  # the notebook's own object, if the ranks changed that in place
    _nbddp_lost: bool
    _nbddp_parts: dict[tuple[bool, Any], Any]  # that were pulled, or placeholders on the way to them

    def __init__(self, name: str, stays: messages.Stays, older: Any = NOTHING) -> None:
        values: tuple[Any, ...] = False, name, older, {}, stays
        for slot, value in zip(self.__slots__, values, strict=True):
            object.__setattr__(self, slot, value)

    def __repr__(self) -> str:
        return f"<{explanation(self)}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise OnTheRanks(explanation(self))

    def __getattr__(self, name: str) -> Any:
        return self._nbddp_parts[True, name] if (True, name) in self._nbddp_parts else self._refuse()

    def __getitem__(self, key: Any) -> Any:
        is_there = isinstance(key, (str, int)) and (False, key) in self._nbddp_parts
        return self._nbddp_parts[False, key] if is_there else self._refuse()


for _method in (
    *("setattr", "call", "len", "iter", "next", "setitem", "delitem", "contains", "bool", "int", "float"),
    *("index", "neg", "abs", "lt", "le", "gt", "ge", "enter", "exit", "reduce_ex"),
):
    setattr(Placeholder, f"__{_method}__", Placeholder._refuse)
for _method in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Placeholder, f"__{_method}__", Placeholder._refuse)
    setattr(Placeholder, f"__r{_method}__", Placeholder._refuse)
for _method in ("eq", "ne"):
    setattr(Placeholder, f"__{_method}__", lambda self, other: self._refuse() if self is not other else NotImplemented)
Placeholder.__torch_function__ = classmethod(  # type: ignore[attr-defined]
    lambda cls, function, types, args=(), kwargs=None: _first_in([*args, *(kwargs or {}).values()])._refuse()
)


def stands_for(name: str, value: Any) -> bool:
    """Whether the value is this variable's own placeholder."""
    return type(value) is Placeholder and value._nbddp_name == name


def _first_in(items: list[Any]) -> Placeholder:
    for item in items:
        if type(item) is Placeholder:
            return item
        items += item if isinstance(item, (list, tuple)) else ()
    raise TypeError("a placeholder for a value on the ranks cannot be used in the notebook")


def explanation(placeholder: Placeholder) -> str:
    name, stays = placeholder._nbddp_name, placeholder._nbddp_stays
    if placeholder._nbddp_lost:
        return f"{name} ({stays.type_name}) was only on the ranks, which have ended. Run the cell that made it again."
    if stays.can_pull:
        return (
            f"{name} ({stays.type_name}, {stays.why}) stayed on the ranks. A cell that names it brings it here, and so "
            f"does `%ddp pull {name}`."
        )
    return (
        f"{name} ({stays.type_name}) stayed on the ranks, and `%ddp pull {name}` cannot bring it here: "
        f"{stays.why}. Use it in a %%ddp cell, or pull a part of it, as in `%ddp pull {name}.attribute`."
    )


def add_part(holder: Any, steps: Sequence[tuple[bool, Any]], value: Any) -> None:
    """If the notebook has a placeholder, the part can be read through it until the ranks change the variable."""
    for step in steps[:-1]:
        if type(holder) is Placeholder:
            holder = holder._nbddp_parts.setdefault(step, Placeholder(holder._nbddp_name, holder._nbddp_stays))
    if type(holder) is Placeholder:
        holder._nbddp_parts[steps[-1]] = value


def mark_lost(placeholder: Placeholder) -> None:
    object.__setattr__(placeholder, "_nbddp_lost", True)
