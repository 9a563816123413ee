"""What cloudpickle leaves out of a class that it sends by value."""

from __future__ import annotations

import enum
from typing import Any

from nbddp._transfer.pickling import class_hooks

_MIXED_IN = (str, bytes, int, float)


def completed(cls: type, reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """From cloudpickle's reduction of the class, to one in the same form."""
    make, arguments, (attributes, others), *_, setter = reduced
    body, members = next(each for each in arguments if isinstance(each, dict)), {}
    if issubclass(cls, enum.Enum):
        body.update(_enum_body(cls))
        attributes = {name: each for name, each in attributes.items() if name not in cls.__members__}
        members = {name: _given_to(member) for name, member in cls.__members__.items()}
    else:
        if "__slots__" in vars(cls) and not issubclass(cls, tuple):  # or instances would not fit the original
            body["__slots__"] = vars(cls)["__slots__"]
        attributes.update(_equal_to_the_bases(cls))
    in_order = {name: attributes[name] for name in vars(cls) if name in attributes} | attributes  # it sorts them
    return make, arguments, (setter, (in_order, others), members), None, None, _finish


def _equal_to_the_bases(cls: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("__") and any(vars(base).get(name, cls) is value for base in cls.__mro__[1:])
    }


def _enum_body(cls: type[enum.Enum]) -> dict[str, Any]:
    """With aliases and combined flags. After the enum's own `__new__`, a member need not equal its value."""
    base: Any = next((each for each in _MIXED_IN if issubclass(cls, each)), None)
    if base is None or "__new_member__" not in vars(cls) or not cls.__members__:
        return {name: member.value for name, member in cls.__members__.items()}
    members = {name: (member.value, base, *base.__getnewargs__(member)) for name, member in cls.__members__.items()}
    return {**members, "__new__": _member}


def _member(cls: type, value: Any, base: Any, content: Any) -> Any:
    member = base.__new__(cls, content)
    member._value_ = value
    return member


def _given_to(member: enum.Enum) -> dict[str, Any]:
    return {key: value for key, value in vars(member).items() if not (key.startswith("_") and key.endswith("_"))}


def _finish(cls: Any, state: tuple[Any, ...]) -> None:
    setter, own, members = state
    class_hooks.fill(cls, setter, own)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)
