"""Sees `x = 0` in a plain cell although `x` was 0 already. The other ranks may hold something else under `x`.

No snapshot can show that, so a statement that assigns such a variable gets a call to `note_assigned`
after it. Other cells are left exactly as they are.
"""

from __future__ import annotations

import ast
import types

from nbddp._kernel.cells import manager
from nbddp._notebook.magics.cell_source import bound_by, bound_on_entry
from nbddp._transfer.state import code


class MarkAssignments(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.Module:
        if watched := manager.cells.watched_names():
            manager.cells.note_assigned(*watched & _assigned_by_functions(node))
            _mark(node, watched)
        return node


def _mark(node: ast.AST, watched: set[str]) -> None:
    for field, block in ast.iter_fields(node):
        if field in ("handlers", "cases"):
            for part in block:
                _mark(part, watched)
        elif field in ("body", "orelse", "finalbody") and isinstance(block, list):
            marked = _note(node, watched.intersection(bound_on_entry(node))) if field == "body" else []
            for statement in block:
                if not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                    _mark(statement, watched)
                marked += [statement, *_note(statement, watched.intersection(bound_by(statement)))]
            block[:] = marked


def _note(after: ast.AST, names: set[str]) -> list[ast.stmt]:
    if not names:
        return []
    call = ast.parse(f"__import__('sys').modules[{manager.__name__!r}].cells.note_assigned(*{sorted(names)!r})").body[0]
    for node in ast.walk(call):
        ast.copy_location(node, after)
    return [call]


def _assigned_by_functions(cell: ast.Module) -> set[str]:
    """Through `global` in the functions that the cell calls, and by `:=`. Whether these run is not known."""
    namespace, nodes = code.namespace(), list(ast.walk(cell))
    assigned = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
    names = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    for name in names:
        function = namespace.get(name)
        if type(function) is types.FunctionType and function.__globals__ is namespace:
            used = code.uses(function.__code__)
            assigned.update(used.writes)
            names += [read for read in used.reads if read not in names]
    return assigned
