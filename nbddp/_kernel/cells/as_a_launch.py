"""A `%%ddp --detach` cell as a function, which is then launched like any other."""

from __future__ import annotations

import ast
import keyword
import types
from collections.abc import Callable
from typing import Any

from nbddp._kernel.cells.cell_diff import Needs
from nbddp._transfer import cell_codes
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code
from nbddp._transfer.table.object_table import ObjectTable


def function_for(cell: CellCode, needs: Needs) -> Callable[[], Any]:
    """What a function reads is sent with it, and what it assigns comes back. So this one does as the cell, in a line
    that never runs."""
    namespace, codes = code.namespace(), [cell.body, *([] if cell.last is None else [cell.last])]
    wanted = [*needs.reads, *filter(_can_be_sent, needs.guesses)]
    reads = [name for name in dict.fromkeys(wanted) if name in namespace and name != "get_ipython"]
    stores = sorted({*needs.stores, *(name for each in codes for name in code.uses(each).writes)})
    words = sorted({word for each in codes for word in code.uses(each).words if _is_a_name(word)})
    never = [*reads, *(f"_never.{word}" for word in words), *(f"{name} = None" for name in stores)]
    never += (
        f"import {each.partition(':')[0]} as _never"
        for body in codes
        for each in code.uses(body).imports
        if each[:1].isalpha()
    )
    lines = [
        "def cell(_run, _codes, _never=False):",
        *(f" global {name}" for name in stores),
        f" if _never: {'; '.join(never) or 'pass'}",
        " return _run(_codes)",
    ]
    tree = ast.parse("\n".join(lines))
    for node in ast.walk(tree):  # a traceback then shows it at the magic's line
        if hasattr(node, "lineno"):
            vars(node).update(
                lineno=1, end_lineno=1, col_offset=0, end_col_offset=len(cell.source[0].rstrip().encode())
            )
    compiled = compile(tree, cell.body.co_filename, "exec")
    (body,) = (each for each in compiled.co_consts if isinstance(each, types.CodeType))
    return types.FunctionType(
        body.replace(co_name="%%ddp", co_qualname="%%ddp"), namespace, "%%ddp", (cell_codes.run, codes, False)
    )


def _is_a_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word) and not word.startswith("__")


def _can_be_sent(name: str) -> bool:
    table = ObjectTable(in_kernel=True, watch=False)
    try:
        return name in code.namespace() and all(entry.error is None for entry in table.survey(names=[name]).entries)
    finally:
        table.clear()
