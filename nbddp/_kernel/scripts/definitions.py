"""The notebook's functions and classes: the statement that made each, and what running that again would not give.

A default, a base or a class's attribute was evaluated when its cell ran, and the variables may have changed since.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dataclasses
import enum
import functools
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbddp._kernel.capture.history import History
from nbddp._kernel.scripts import literals, statements
from nbddp._kernel.scripts.statements import Statement
from nbddp._sync import source_scan
from nbddp._transfer.state import code
from nbddp._transfer.state.glance import attributes

_UNKNOWN = object()
_HARMLESS = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Tuple, ast.List, ast.Dict, ast.Set),
    *(ast.UnaryOp, ast.BinOp, ast.operator, ast.unaryop, ast.Load),
)
_classes: weakref.WeakKeyDictionary[type, Statement] = weakref.WeakKeyDictionary()


def is_notebooks(obj: Any) -> bool:
    """Also after `%run`, whose functions have variables of their own, for as long as those are the notebook's too."""
    if issubclass(type(obj), type):
        return attributes(obj).get("__module__") == "__main__"
    if type(obj) is not types.FunctionType or obj.__globals__.get("__name__") != "__main__":
        return False
    namespace = code.namespace()
    return obj.__globals__ is namespace or all(
        namespace.get(name) is each for name, each in code.globals_read(obj).items()
    )


def is_generated(function: types.FunctionType) -> bool:
    """As the methods of a dataclass are."""
    body = function.__code__
    return body.co_qualname.startswith("__create_fn__") or body.co_filename.startswith("<attrs generated")


def innermost(value: Any) -> tuple[Any, str]:
    """The function under a method's or a function's wrappers, and the attributes that lead to it."""
    path = ""
    for _ in range(20):
        if type(value) in (staticmethod, classmethod):
            value, path = value.__func__, path + ("" if type(value) is staticmethod else ".__func__")
        elif type(value) is property:
            value, path = value.fget, f"{path}.fget"
        elif not issubclass(type(value), type) and "__wrapped__" in attributes(value):
            value, path = attributes(value)["__wrapped__"], f"{path}.__wrapped__"
        else:
            break
    return value, path


def statement_of_class(cls: type) -> Statement | None:
    """A `class` statement outside any function, or the assignment that made it, as `Point = namedtuple(...)` does."""
    if cls not in _classes and (found := _by_its_methods(cls) or _by_its_name(cls)) is not None:
        _classes[cls] = found
    return _classes.get(cls)


def _by_its_methods(cls: type) -> Statement | None:
    for function, _ in map(innermost, list(attributes(cls).values())):
        is_own = type(function) is types.FunctionType and function.__code__.co_qualname.startswith(f"{cls.__name__}.")
        if is_own and (method := statements.of_code(function.__code__)) is not None:
            outermost = method.source.scopes_around(method.node)[-1:]
            if outermost and isinstance(outermost[0], ast.ClassDef):
                return method.source.statement(outermost[0])
    return None


def _by_its_name(cls: type) -> Statement | None:
    """Of several versions, the newest that has this one's fields and values."""
    if cls.__qualname__ != cls.__name__:
        return None
    found = statements.bindings(cls.__name__)[::-1]
    typed = [each for each in found if isinstance(each.node, ast.ClassDef)]
    fitting = [each for each in typed if _fields_in(each) == list(getattr(cls, "__annotations__", ()))]
    if fitting:
        return min(fitting, key=lambda each: _misfits(cls, each))
    is_made_by_a_call = found and isinstance(node := found[0].node, ast.Assign) and isinstance(node.value, ast.Call)
    is_current = code.namespace().get(cls.__name__) is cls
    return found[0] if is_made_by_a_call and is_current and cls.__name__ in found[0].words else next(iter(typed), None)


def _fields_in(statement: Statement) -> list[str]:
    fields = (each.target for each in vars(statement.node)["body"] if isinstance(each, ast.AnnAssign))
    return [each.id for each in fields if isinstance(each, ast.Name)]


def _misfits(cls: type, statement: Statement) -> int:
    body = vars(statement.node)["body"]
    count = sum(each.name not in attributes(cls) for each in body if isinstance(each, statements.DEFINITIONS))
    for name, node in _assignments(statement).items():
        own = _attribute(cls, name)
        count += isinstance(node, ast.Constant) and (own is _UNKNOWN or not literals.are_equal(own, node.value))
    return count


@functools.lru_cache(512)
def _assignments(statement: Statement) -> dict[str, ast.expr]:
    found = {}
    for node in vars(statement.node)["body"]:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                found[name] = value
    return found


def _attribute(cls: type, name: str) -> Any:
    """The value that the class's body gave a name, as far as it is still there."""
    own = attributes(cls)
    if issubclass(cls, enum.Enum):
        return cls.__members__[name].value if name in cls.__members__ else _UNKNOWN
    if name in own.get("__dataclass_fields__", ()):
        default = own["__dataclass_fields__"][name].default
        return _UNKNOWN if default is dataclasses.MISSING else default
    return own.get("_field_defaults", own).get(name, _UNKNOWN) if issubclass(cls, tuple) else own.get(name, _UNKNOWN)


@functools.lru_cache(4096)
def _compiled(node: ast.expr) -> tuple[types.CodeType, list[str]] | None:
    """With the names that it computes with. None for an expression that could run the user's code."""
    if not all(isinstance(each, _HARMLESS) for each in ast.walk(node)):
        return None
    operations = (each for each in ast.walk(node) if isinstance(each, (ast.BinOp, ast.UnaryOp)))
    operands = [name for each in operations for name in statements.names_in(each)]
    return compile(ast.Expression(node), "<default>", "eval"), operands


def _value_now(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    namespace, compiled = code.namespace(), _compiled(node)
    if compiled is not None and all(literals.parts_of(namespace.get(name, _UNKNOWN)) for name in compiled[1]):
        with contextlib.suppress(Exception):  # a variable is gone
            return eval(compiled[0], namespace)
    return _UNKNOWN


class Differences(NamedTuple):
    then: dict[str, Any]  # the values that variables had when the statement ran, as far as they show
    afterwards: list[tuple[str, Any]]  # what to assign after it, by its path, such as ".forward"
    stale: list[str]  # the fields of a class that neither can put right


def differences(obj: Any, statement: Statement, past: History) -> Differences:
    found = Differences({}, [], [])
    if isinstance(statement.node, ast.ClassDef) and issubclass(type(obj), type):
        _compare_class(obj, statement, past, found)
    elif isinstance(statement.node, statements.FUNCTIONS):
        _compare_defaults(obj, "", statement, found)
        found.afterwards.extend(_set_since(obj, statement, past))
    return found


def _is_as_typed(node: ast.expr, value: Any, found: Differences) -> bool:
    if isinstance(node, ast.Name):
        return literals.are_equal(found.then.setdefault(node.id, value), value)
    return isinstance(node, ast.Lambda) or literals.are_equal(_value_now(node), value)


def _compare_defaults(value: Any, path: str, around: Statement, found: Differences) -> None:
    function, inner_path = innermost(value)
    if type(function) is not types.FunctionType or not (function.__defaults__ or function.__kwdefaults__):
        return
    if (own := statements.of_code(function.__code__)) is None or not around.has_line(function):
        return
    arguments: ast.arguments = vars(own.node)["args"]
    typed, defaults = arguments.defaults, function.__defaults__ or ()
    if len(typed) != len(defaults) or not all(
        [_is_as_typed(*each, found) for each in zip(typed, defaults, strict=True)]
    ):
        found.afterwards.append((f"{path}{inner_path}.__defaults__", defaults))
    for argument, node in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        default = (function.__kwdefaults__ or {}).get(argument.arg, _UNKNOWN)
        if node is not None and default is not _UNKNOWN and not _is_as_typed(node, default, found):
            found.afterwards.append((f'{path}{inner_path}.__kwdefaults__["{argument.arg}"]', default))


def _compare_class(cls: type, statement: Statement, past: History, found: Differences) -> None:
    assert isinstance(statement.node, ast.ClassDef)
    own, assigned = attributes(cls), _assignments(statement)
    if len(bases := own.get("__orig_bases__", cls.__bases__)) == len(statement.node.bases):
        pairs = zip(statement.node.bases, bases, strict=True)
        found.then.update({node.id: base for node, base in pairs if isinstance(node, ast.Name)})
    has_fields = issubclass(cls, (tuple, enum.Enum)) or "__dataclass_fields__" in own
    local = {name for each in statement.node.body for name in source_scan.bound_by(each)}
    for name, node in assigned.items():
        value = _attribute(cls, name)
        if value is _UNKNOWN or name.startswith("__") or hasattr(type(value), "__get__"):
            continue
        names = statements.names_in(node)
        is_of_the_class = not local.difference([name]).isdisjoint(names)
        is_set_since = name in past.attributes and not has_fields
        if is_set_since or is_of_the_class:
            is_as_typed = literals.are_equal(_value_now(node), value) and not is_of_the_class
        else:
            is_as_typed = _is_as_typed(node, value, found)
        if not is_as_typed and not has_fields:
            found.afterwards.append((f".{name}", value))
        elif not is_as_typed and not is_of_the_class and _value_now(node) is not _UNKNOWN and literals.parts_of(value):
            found.stale.append(name)
    for name, value in list(own.items()):
        _compare_defaults(value, f".{name}", statement, found)
    done = {path for path, _ in found.afterwards}
    for path, value in () if issubclass(cls, enum.Enum) else _set_since(cls, statement, past):
        is_as_typed = path[1:] in assigned and literals.are_equal(_value_now(assigned[path[1:]]), value)
        if path not in done and not is_as_typed:
            found.afterwards.append((path, value))


def _set_since(owner: Any, statement: Statement, past: History) -> Iterator[tuple[str, Any]]:
    """Other attributes are left to the decorators and the metaclass that have made them."""
    for name, value in list(attributes(owner).items()):
        function = innermost(value)[0]
        if is_notebooks(function) and type(function) is types.FunctionType:
            if is_generated(function) or statement.has_line(function):
                continue
            is_patched = issubclass(type(owner), type) and name not in statement.words  # as by a decorator
            if name in past.attributes or (is_patched and "<locals>" not in function.__code__.co_qualname):
                yield f".{name}", value
        elif not name.startswith("__") and (name in past.attributes or (past.assigned_by_name and name in past.words)):
            is_typed = type(value) is not types.FunctionType and hasattr(type(value), "__get__")
            if not is_typed and not getattr(value, "__qualname__", "").startswith(f"{statement.name}."):
                yield f".{name}", value


class Factory(NamedTuple):
    """A function that is never called, around the text of one that was made inside another, or of a lambda."""

    name: str  # of what it makes; empty for a lambda
    parameters: str
    body: str
    place: int  # of the inner one among the code objects of its name
    reads: list[str]  # the variables that the text may read


@functools.lru_cache(512)
def factory_for(statement: Statement, free: tuple[str, ...]) -> Factory:
    """`free` are the variables of the function's closure. A method comes with its class, for `super` and `__names`."""
    source, node, scopes = statement.source, statement.node, statement.source.scopes_around(statement.node)
    while scopes and isinstance(scopes[0], ast.ClassDef) and statement.name:
        node = scopes.pop(0)
    unit = source.statement(node)
    if unit.name:
        body = f"{unit.typed(4)}\n\n    return {unit.name}"
    else:
        body = f"    return {unit.text}" if "\n" not in unit.text else f"    return (\n        {unit.text}\n    )"
    outer = {name for scope in scopes for name in _bound_in(scope)}
    named = {name for each in ast.walk(node) for name in getattr(each, "names", [getattr(each, "id", "")])}
    parameters = {*free, *(outer & named if node is not statement.node else outer.intersection(unit.evaluates))}
    parameters -= {unit.name, "" if node is statement.node else "__class__"}
    inner = [each for each in code.codes_in(_compile(parameters, body)) if each.co_flags & inspect.CO_OPTIMIZED]
    # A default is stored, so the variable that gave it need not be in the script.
    for name in set(unit.evaluates).difference(*(code.uses(each).reads for each in inner)):
        value = code.namespace().get(name, getattr(builtins, name, None))
        if not callable(value) and not issubclass(type(value), types.ModuleType):
            parameters.add(name)
    # A class may have several functions of one name, as for a property.
    alike = (each for each in ast.walk(node) if isinstance(each, statements.FUNCTIONS) and statement.name)
    line = vars(statement.node)["lineno"]
    place = sum(getattr(each, "name", "") == statement.name and each.lineno < line for each in alike)
    reads = list(code.uses(_compile(parameters, body)).reads)
    return Factory(unit.name, ", ".join(sorted(parameters)), body, place, reads)


def _bound_in(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        yield from [child.arg] if isinstance(child, ast.arg) else source_scan.bound_by(child)
        if not isinstance(child, (*statements.FUNCTIONS, ast.ClassDef)):
            yield from _bound_in(child)


def _compile(parameters: set[str], body: str) -> types.CodeType:
    return next(code.codes_in(compile(f"def _({', '.join(parameters)}):\n{body}", "<factory>", "exec")))
