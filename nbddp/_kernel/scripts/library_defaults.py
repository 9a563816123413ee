"""Tells from a library's source that an attribute is still what the library made it.

A job carries every attribute that the notebook's code may have assigned, since the others change nothing on a rank.
In a script, a line such as `np.nan = float("nan")` would be noise.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from nbddp._kernel.capture import history, user_modules
from nbddp._sync import source_scan
from nbddp._transfer.state.glance import SCALARS
from nbddp._transfer.state.slots import Absent, Slot


def is_default(slot: Slot, value: Any, carried: Collection[str]) -> bool:
    """Whether every statement of the library that binds the attribute gives it this value. False if unknown.

    `carried` names the job's slots. What one of those holds is no witness to a default.
    """
    module, past = sys.modules.get(slot.module), history.current()
    if module is None or value is Absent or user_modules.is_users(slot.module):
        return False
    if any(chain[-1] == slot.steps[-1] and chain[0] in past.aliases for chain in past.assigned):
        return False
    statements = _bindings(module).get(slot.steps, ())
    return bool(statements) and all(_gives(each, slot, value, carried) for each in statements)


@functools.lru_cache(maxsize=256)
def _bindings(module: types.ModuleType) -> dict[tuple[str, ...], list[ast.AST]]:
    """The statements that bind each global, and each attribute of a class."""
    found: dict[tuple[str, ...], list[ast.AST]] = {}
    with contextlib.suppress(OSError, TypeError, SyntaxError):  # it has no source
        for steps, statement in _bound_in(ast.parse(inspect.getsource(module)), ()):
            found.setdefault(steps, []).append(statement)
    return found


def _bound_in(parent: ast.AST, scope: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], ast.AST]]:
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()):
                yield (*scope, name), node
            case ast.ImportFrom(_, imported):
                yield from (((*scope, each.asname or each.name), node) for each in imported)
            case ast.ClassDef(name):
                yield (*scope, name), node
                yield from _bound_in(node, (*scope, name))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield (*scope, name), node
            case _:
                yield from (((*scope, name), node) for name in source_scan.bound_by(node))
                yield from _bound_in(node, scope)


def _gives(statement: ast.AST, slot: Slot, value: Any, carried: Collection[str]) -> bool:
    match statement:
        case ast.Assign(value=ast.Name(name)) | ast.AnnAssign(value=ast.Name(name)):
            origin = Slot(slot.module, (name,))
        case ast.ImportFrom(module, imported, level):
            home = importlib.util.resolve_name("." * level + (module or ""), sys.modules[slot.module].__package__)
            origin = Slot(home, (next(each.name for each in imported if (each.asname or each.name) == slot.steps[-1]),))
        case ast.Assign(value=literal) | ast.AnnAssign(value=ast.expr() as literal) if type(value) in SCALARS:
            with contextlib.suppress(ValueError, TypeError):
                return repr(ast.literal_eval(literal)) == repr(value)
            return False
        case _:
            return False
    return origin.get() is value and origin.name not in carried
