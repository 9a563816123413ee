"""A cell's text, compiled, and the variables that it needs from the notebook."""

from __future__ import annotations
import __future__

import ast
import io
import tokenize
from typing import Any

from nbddp._compat import cell_files
from nbddp._kernel.cells.cell_diff import Needs
from nbddp._sync import source_scan
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code

_SHELL_MAGICS = frozenset(
    [
        *("pip", "uv", "conda", "mamba", "micromamba", "mkdir", "rmdir", "cp", "mv", "rm"),
        *("sx", "system", "!", "bash", "sh", "script", "writefile", "file"),
    ]
)
_MACHINE_SHELL = "__import__('importlib').import_module('nbddp._training.shell_lines').MachineShell()"


def compile_cell(shell: Any, line: str, text: str) -> tuple[CellCode, Needs]:
    heading = f"# %%ddp {line}".rstrip() + "\n"  # in the magic's place, so that line numbers are the cell's
    blank = "\n" * text[: len(text) - len(text.lstrip())].count("\n")  # IPython strips these
    source = heading + blank + shell.transform_cell(text)
    filename = shell.compile.cache(source, shell.displayhook.prompt_count, raw_code=source)
    cell_files.note(filename, shell.displayhook.prompt_count)
    tree = ast.parse(source, filename)
    reads, nodes = source_scan.Reads(tree.body), list(ast.walk(tree))
    guesses = [*source_scan.words_in_magics(nodes), *sorted(reads.maybe_stored | reads.deleted)]
    for statement in tree.body:
        _run_once_on_a_machine(statement)
    last, flags = None, shell.compile.flags & __future__.annotations.compiler_flag  # of an earlier cell
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not _ends_in_a_semicolon(source):
        last = compile(ast.Expression(tree.body.pop().value), filename, "eval", flags, dont_inherit=True)
    body = compile(tree, filename, "exec", flags, dont_inherit=True)
    codes = [body] if last is None else [body, last]
    mentioned = {name for each in codes for name in code.uses(each).reads}
    needs = Needs(
        reads=[name for name in reads.names if name in mentioned or name in reads.deleted]
        + sorted(mentioned - {node.id for node in nodes if isinstance(node, ast.Name)}),
        guesses=guesses,
        stores=reads.stored,
        codes=codes,
    )
    return CellCode(body, last, source.splitlines(keepends=True), []), needs


def _run_once_on_a_machine(statement: ast.stmt) -> None:
    """If it is a `!` line, or a magic that runs a command or writes a file."""
    match statement.value if isinstance(statement, (ast.Expr, ast.Assign)) else None:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method) as function, [ast.Constant(first), *_]):
            is_a_magic = method in ("run_line_magic", "run_cell_magic")
            if method in ("system", "getoutput") or (is_a_magic and first in _SHELL_MAGICS):
                function.value = ast.parse(_MACHINE_SHELL, mode="eval").body
                for node in ast.walk(function.value):
                    ast.copy_location(node, function)


def _ends_in_a_semicolon(source: str) -> bool:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    return [each.string for each in tokens if each.string.strip() and each.type != tokenize.COMMENT][-1] == ";"
