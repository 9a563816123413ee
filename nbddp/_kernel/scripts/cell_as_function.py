"""A `%%ddp` cell as a script's function."""

from __future__ import annotations

import ast
import functools
import re
import symtable
from collections.abc import Collection
from typing import NamedTuple

from nbddp._kernel.scripts import statements
from nbddp._transfer.state import code


class CellText(NamedTuple):
    body: str  # indented
    above: list[str]  # the imports that no function can have
    stores: list[str]
    shared: set[str]  # those of them that must be global whatever else the script has
    words: frozenset[str]
    has_magics: bool
    looks_up_names: bool

    def function(self, name: str, known: Collection[str]) -> str:
        """`known` are the names that the rest of the script has or uses."""
        shared = [each for each in self.stores if each in known or each in self.shared]
        heading = f"    global {', '.join(shared)}\n\n" if shared else ""
        return f"def {name}():\n{heading}{self.body}"


@functools.lru_cache(64)
def read(text: str) -> CellText:
    """`text` is the cell as Python, with a comment in the magic's place."""
    source = statements.Source(text)
    tree, lines, above = source.tree, source.lines, []
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and (node.names[0].name == "*" or node.module == "__future__"):
            above.append(ast.unparse(node))
            lines[node.lineno - 1 : node.end_lineno] = [""] * ((node.end_lineno or 0) - node.lineno + 1)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr):
        end = (last.end_lineno or 0) - 1
        code_part, rest = (
            lines[end].encode()[: last.end_col_offset].decode(),
            lines[end].encode()[last.end_col_offset :].decode(),
        )
        if rest.lstrip().startswith(";"):
            lines[end] = code_part + rest.replace(";", "", 1)
        elif last.col_offset == 0 and "\n" not in ast.unparse(last) and not lines[last.lineno - 1].startswith("print("):
            lines[last.lineno - 1] = f"return {lines[last.lineno - 1]}"  # the cell's value is the run's
    body = re.sub(r"\A\n+", "", source.indented(2, len(lines), tree, 0, 4)).rstrip()
    words = source.statement(tree).words
    symbols = symtable.symtable(text, "<cell>", "exec").get_symbols()
    stores = [each.get_name() for each in symbols if each.is_assigned() or each.is_imported()]
    # Pickle finds a class by its global name, and `global` in an inner function means the module's.
    shared = {node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    shared.update(name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    looks_up_names = not code.LOOKS_UP_NAMES.isdisjoint(statements.names_in(tree))
    shared.update(stores if looks_up_names else ())
    if len(tree.body) == len(above):
        body = f"{body}\n    pass".lstrip("\n")
    return CellText(body, above, stores, shared, words, "get_ipython" in words, looks_up_names)
