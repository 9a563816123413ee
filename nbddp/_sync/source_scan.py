"""What the source of a cell or a module reads, assigns and imports. This imports no torch.

`code.uses` tells the same of compiled code, for functions that have no source.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import sys
import types
import warnings
from collections.abc import Collection, Iterable
from typing import Any

from nbddp._transfer.state import code
from nbddp._transfer.state.glance import SCALARS

_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")
_EXPANDED = re.compile(r"\$(\w+)|\{([^{}]*)\}")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Magics that use no value in this process, or whose text IPython runs as a cell of its own.
_READ_NOTHING = ("ddp", "time", "capture", "xdel", "reset_selective", "writefile", "html", "markdown")


def nodes_of(source: str | bytes) -> list[ast.AST]:
    """Level by level, from the module down. Source that is no Python has none."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        return list(ast.walk(ast.parse(source)))
    return []


def shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def as_python(cell: str) -> str:
    """With its magics and `!` lines as the calls that IPython makes of them."""
    return cell if shell() is None else str(shell().input_transformer_manager.transform_cell(cell))


@functools.lru_cache(maxsize=8192)
def packages_imported(source: str | bytes) -> frozenset[str]:
    """The top-level packages, also of imports inside functions and under magics."""
    found = set[str]()
    for node in nodes_of(source):
        match node:
            case ast.Import(aliases):
                found.update(each.name.partition(".")[0] for each in aliases)
            case ast.ImportFrom(str(module), _, 0):
                found.add(module.partition(".")[0])
            case ast.Call(ast.Attribute(_, "run_cell_magic" | "run_line_magic"), [*_, ast.Constant(str(text))]):
                found.update(packages_imported(as_python(text)))
    return frozenset(found)


@functools.lru_cache(maxsize=64)
def imported(source: bytes) -> frozenset[str]:
    return frozenset(node.asname or node.name for node in nodes_of(source) if isinstance(node, ast.alias))


@functools.lru_cache(maxsize=64)
def declared_global(source: bytes) -> frozenset[str]:
    """The names that its functions may assign."""
    return frozenset(name for node in nodes_of(source) if isinstance(node, ast.Global) for name in node.names)


@functools.lru_cache(maxsize=64)
def literals(source: bytes) -> tuple[dict[tuple[str, ...], Any], set[str] | None]:
    """The names that the source binds once, to a literal; and all that it names, if that can be told."""
    if not (nodes := nodes_of(source)):
        return {}, None
    names = [node.id for node in nodes if isinstance(node, ast.Name)]
    imported = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if {"globals", "vars", "exec", "*"} & {*names, *imported}:
        return {}, None
    stores = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    found: dict[tuple[str, ...], Any] = {}
    for statement in ast.iter_child_nodes(nodes[0]):
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    literal = ast.literal_eval(value)
                    # A list or a dict that the module mentions again may be one that it fills itself.
                    if (stores if type(literal) in SCALARS else names).count(name) == 1 and name not in imported:
                        found[name,] = literal
    return found, {*names, *imported}


def bound_by(node: ast.AST) -> list[str]:
    """The names that a simple statement, a definition or a target certainly assigns."""
    match node:
        case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Import(aliases) | ast.ImportFrom(names=aliases):
            return [each.asname or each.name.partition(".")[0] for each in aliases]
        case ast.Tuple(parts) | ast.List(parts) | ast.Assign(parts):
            return [name for part in parts for name in bound_by(part)]
        case ast.Starred(target) | ast.AugAssign(target) | ast.AnnAssign(target, value=ast.expr()):
            return bound_by(target)
    return []


def bound_on_entry(node: ast.AST) -> list[str]:
    """The names that a `for`, a `with` or an `except` assigns before its body runs."""
    match node:
        case ast.For(target):
            return bound_by(target)
        case ast.With(items):
            return [name for item in items if item.optional_vars for name in bound_by(item.optional_vars)]
        case ast.ExceptHandler(name=str(name)):
            return [name]
    return []


def used_by(statement: ast.stmt) -> set[str]:
    """The variables that a statement of a plain cell may read as it runs. Defining a function runs none of its body."""
    nodes: list[ast.AST] = [statement]
    if isinstance(statement, ast.ClassDef):
        nodes = [*statement.decorator_list, *statement.bases, *statement.keywords, *statement.body]
    parts: list[ast.AST] = []
    for node in nodes:
        is_a_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        if is_a_function and not (node is statement and node.decorator_list):  # type: ignore[attr-defined]
            parts += [node.args, *node.decorator_list]  # type: ignore[attr-defined]
        else:
            parts.append(node)
    nodes = [node for part in parts for node in ast.walk(part)]
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    names.update(name for node in nodes if isinstance(node, ast.AugAssign) for name in bound_by(node))
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    queries = {"query" for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("query", "eval")}
    names.update(code.named_in(texts, names | queries))
    names.update(words_in_magics(nodes, but=_READ_NOTHING))
    return names - {"get_ipython"}


class Reads:
    """The names that code may read before it has assigned them. `for x in ...` needs no `x` of the notebook's."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self.names: dict[str, None] = {}
        self.stored: set[str] = set()
        self.deleted: set[str] = set()
        self.maybe_stored: set[str] = set()  # a rank that does not assign one keeps the notebook's value
        self._block(statements, set())

    def _block(self, statements: Iterable[ast.AST], bound: set[str]) -> None:
        for statement in statements:
            self._statement(statement, bound)
            bound.update(bound_by(statement))
            self.stored.update(bound_by(statement), bound_on_entry(statement))

    def _statement(self, statement: ast.AST, bound: set[str]) -> None:
        if isinstance(statement, (ast.If, ast.Match, ast.Try, ast.While)):
            self.maybe_stored.update({name for node in ast.walk(statement) for name in bound_by(node)} - bound)
        if isinstance(statement, ast.AugAssign) and isinstance(statement.target, ast.Name):
            self._read(statement.target.id, bound)
        blocks = []
        for field, value in ast.iter_fields(statement):
            if field in ("body", "orelse", "finalbody", "handlers", "cases") and not isinstance(statement, _SCOPES):
                blocks.append((field, value))
                continue
            for part in value if isinstance(value, list) else [value]:
                for node in ast.walk(part) if isinstance(part, ast.AST) else ():
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del):
                        self.deleted.add(node.id)
                    # Inside a definition, `x += 1` on a global is a store that also reads.
                    if isinstance(node, ast.Name) and (
                        not isinstance(node.ctx, ast.Store) or isinstance(statement, _SCOPES)
                    ):
                        self._read(node.id, bound)
        for field, block in blocks:
            self._block(block, {*bound, *(bound_on_entry(statement) if field == "body" else ())})

    def _read(self, name: str, bound: set[str]) -> None:
        if name not in bound:
            self.names[name] = None


def words_in_magics(nodes: list[ast.AST], but: Collection[str] = ()) -> Iterable[str]:
    """IPython turns `%time f(x)` and `!ls $folder` into calls on strings."""
    for node in nodes:
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments):
                texts = [
                    each.value for each in arguments if isinstance(each, ast.Constant) and isinstance(each.value, str)
                ]
                if method in ("system", "getoutput"):
                    texts = [" ".join(found) for text in texts for found in _EXPANDED.findall(text)]
                else:
                    texts = [] if texts and texts[0] in but else texts[1:]
                for text in texts:
                    yield from _WORD.findall(text)


def assigned_by_functions(cell: ast.Module) -> set[str]:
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
