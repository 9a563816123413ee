"""What the notebook's plain cells, or a script, have imported, mentioned and assigned to. This imports no torch."""

from __future__ import annotations

import ast
import contextlib
import linecache
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

from nbddp._transfer.state import code

Chain = tuple[str, ...]  # as in a.b.c
_MUTATORS = frozenset(["update", "append", "extend", "insert", "add", "pop", "remove", "clear", "setdefault"])


@dataclass
class History:
    aliases: dict[str, Chain] = field(default_factory=dict)  # what each imported name stands for
    stars: dict[str, None] = field(default_factory=dict)  # the modules of `from module import *`
    bare_imports: dict[str, str] = field(default_factory=dict)  # of `import a.b`, each with the name that it binds
    names: set[str] = field(default_factory=set)  # that any code reads
    chains: set[Chain] = field(default_factory=set)
    called: set[Chain] = field(default_factory=set)  # or used as a decorator
    assigned: set[Chain] = field(default_factory=set)
    mutated: set[Chain] = field(default_factory=set)
    items: set[tuple[Chain, Any]] = field(default_factory=set)  # assigned to, by a constant key
    targets: set[str] = field(default_factory=set)  # as in patch("a.b.c")
    cache_clears: int = 0

    def read(self, cell: str) -> None:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
            for node in ast.walk(ast.parse(cell)):
                self._note(node)

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Import(imported):
                for each in imported:
                    first = each.name.partition(".")[0]
                    self.aliases[each.asname or first] = tuple(each.name.split(".")) if each.asname else (first,)
                    self.bare_imports.update({} if each.asname else {each.name: first})
            case ast.ImportFrom(str(module), imported, 0):
                self.aliases.update({each.asname or each.name: (*module.split("."), each.name) for each in imported})
                self.stars.update({module: None} if imported[0].name == "*" else {})
            case ast.Name(name, ast.Load()):
                self.names.add(name)
                self.chains.add((name,))
            case ast.Attribute(_, name, context) if chain := _chain(node):
                (self.chains if isinstance(context, ast.Load) else self.assigned).add(chain)
                self.mutated.update([chain[:-1]] if name in _MUTATORS else [])
                self.cache_clears += name == "cache_clear"
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self._note_item(node)
            case ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators):
                self.called.update(filter(None, map(_chain, decorators)))
            case ast.Call(function, arguments) if chain := _chain(function):
                self.called.add(chain)
                self._note_call(chain[-1], arguments)

    def _note_item(self, node: ast.Subscript) -> None:
        if isinstance(node.value, ast.Subscript):
            self._note_item(node.value)
        elif chain := _chain(node.value):
            self.mutated.add(chain)
            self.items.update([(chain, node.slice.value)] if isinstance(node.slice, ast.Constant) else [])

    def _note_call(self, name: str, arguments: list[ast.expr]) -> None:
        match name, arguments:
            case "setattr" | "object", [owner, ast.Constant(str(attribute)), *_] if chain := _chain(owner):
                self.assigned.add((*chain, attribute))
            case "patch", [ast.Constant(str(target)), *_]:
                self.targets.add(target)
            case "run_cell_magic", [ast.Constant("ddp"), _, ast.Constant(str(cell))]:  # it runs elsewhere
                self.names.update(code.words_in(cell))
            case "run_cell_magic" | "run_line_magic", [*_, ast.Constant(str(text))]:  # as under %%time
                self.read(text)


def _chain(node: ast.AST) -> Chain:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _chain(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


_reading = threading.Lock()
_cells: list[str] = []
_history = History()


def current() -> History:
    """A day's notebook has thousands of cells, so each is read once."""
    global _history
    namespace = code.namespace()
    cells = list(namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))])
    with _reading:
        if cells[: len(_cells)] != _cells:  # after %reset
            _cells.clear()
            _history = History()
        for cell in cells[len(_cells) :]:
            _history.read(cell)
            _cells.append(cell)
        return _history
