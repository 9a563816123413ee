"""What a module's source says about its globals."""

from __future__ import annotations

import ast
import contextlib
import functools
from typing import Any

from nbddp._transfer.state.glance import SCALARS


def _nodes(source: bytes) -> list[ast.AST]:
    with contextlib.suppress(SyntaxError, ValueError):
        return list(ast.walk(ast.parse(source)))
    return []


@functools.lru_cache(maxsize=64)
def imported(source: bytes) -> frozenset[str]:
    return frozenset(node.asname or node.name for node in _nodes(source) if isinstance(node, ast.alias))


@functools.lru_cache(maxsize=64)
def declared_global(source: bytes) -> frozenset[str]:
    """The names that its functions may assign."""
    return frozenset(name for node in _nodes(source) if isinstance(node, ast.Global) for name in node.names)


@functools.lru_cache(maxsize=64)
def literals(source: bytes) -> tuple[dict[tuple[str, ...], Any], set[str] | None]:
    """The names that the source binds once, to a literal; and all that it names, if that can be told."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}, None
    nodes = list(ast.walk(tree))
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if {"globals", "vars", "exec", "*"} & {*names, *imported}:
        return {}, None
    stores = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    found: dict[tuple[str, ...], Any] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    literal = ast.literal_eval(value)
                    # A list or a dict that the module mentions again may be one that it fills itself.
                    if (stores if type(literal) in SCALARS else names).count(name) == 1 and name not in imported:
                        found[name,] = literal
    return found, {*names, *imported}
