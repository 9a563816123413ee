"""A cell's text, compiled, and the variables that it needs from the notebook."""

from __future__ import annotations
import __future__

import ast
import io
import re
import tokenize
from collections.abc import Iterable
from typing import Any

from nbddp._compat import cell_files
from nbddp._kernel.cells.sync_state import Needs
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXPANDED = re.compile(r"\$(\w+)|\{([^{}]*)\}")
_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*")


def compile_cell(shell: Any, line: str, text: str) -> tuple[CellCode, Needs]:
    heading = f"# %%ddp {line}".rstrip() + "\n"  # in the magic's place, so that line numbers are the cell's
    blank = "\n" * text[: len(text) - len(text.lstrip())].count("\n")  # IPython strips these
    source = heading + blank + shell.transform_cell(text)
    filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
    cell_files.note(filename, shell.displayhook.prompt_count)
    tree = ast.parse(source, filename)
    reads, nodes = _Reads(tree.body), list(ast.walk(tree))
    last, flags = None, shell.compile.flags & __future__.annotations.compiler_flag  # of an earlier cell
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not _ends_in_a_semicolon(source):
        last = compile(ast.Expression(tree.body.pop().value), filename, "eval", flags, dont_inherit=True)
    body = compile(tree, filename, "exec", flags, dont_inherit=True)
    codes = [body] if last is None else [body, last]
    mentioned = {name for each in codes for name in code.uses(each).reads}
    needs = Needs(
        reads=[name for name in reads.names if name in mentioned or name in reads.deleted]
        + sorted(mentioned - {node.id for node in nodes if isinstance(node, ast.Name)}),
        guesses=[*_words_in_magics(nodes), *sorted(reads.maybe_stored)],
        stores=reads.stored,
        codes=codes,
    )
    return CellCode(body, last, source.splitlines(keepends=True), []), needs


def _ends_in_a_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT][-1] == ";"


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


class _Reads:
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


def _words_in_magics(nodes: list[ast.AST]) -> Iterable[str]:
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
                    del texts[:1]
                for text in texts:
                    yield from _WORD.findall(text)
