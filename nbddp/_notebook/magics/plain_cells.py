"""What a plain cell needs while ranks are up. A cell that needs neither of these is left exactly as it is.

- Before a statement that may use a value which stayed on the ranks, a call brings that value.
- After one that assigns a variable which differs between the ranks, a call notes that. No snapshot can show `x = 0`
  where `x` was 0 already.
"""

from __future__ import annotations

import ast

from nbddp._kernel.cells import manager
from nbddp._sync.source_scan import assigned_by_functions, bound_by, bound_on_entry, used_by


class PlainCells(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.Module:
        fetches = {}
        if manager.cells.has_values_on_ranks():
            fetches = {statement: _call("fetch", used_by(statement), statement) for statement in node.body}
        if watched := manager.cells.watched_names():
            manager.cells.note_assigned(*watched & assigned_by_functions(node))
            _mark(node, watched)
        node.body = [each for statement in node.body for each in (*fetches.get(statement, ()), statement)]
        return node


def _mark(node: ast.AST, watched: set[str]) -> None:
    for field, block in ast.iter_fields(node):
        if field in ("handlers", "cases"):
            for part in block:
                _mark(part, watched)
        elif field in ("body", "orelse", "finalbody") and isinstance(block, list):
            marked = _call("note_assigned", watched.intersection(bound_on_entry(node)), node) if field == "body" else []
            for statement in block:
                if not isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                    _mark(statement, watched)
                marked += [statement, *_call("note_assigned", watched.intersection(bound_by(statement)), statement)]
            block[:] = marked


def _call(method: str, names: set[str], beside: ast.AST) -> list[ast.stmt]:
    """The statement that calls the manager, if there are any names. It is no expression, which IPython might show."""
    if not names:
        return []
    call = f"if __import__('sys').modules[{manager.__name__!r}].cells.{method}(*{sorted(names)!r}): pass"
    statement = ast.parse(call).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, beside)
    return [statement]
