"""The files beside the notebook that a script names by a relative path."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from pathlib import Path

from nbddp._kernel.scripts.contents import Contents


def weights(tree: ast.AST, contents: Contents) -> list[Path]:
    """Those given to `prepare`. They are the state of a model on the meta device, so an export takes them along."""
    found = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name("prepare") | ast.Attribute(_, "prepare"), _, keywords):
                for given in (each.value for each in keywords if each.arg == "weights"):
                    holder = contents.variables.get(given.id) if isinstance(given, ast.Name) else given
                    found += _existing(getattr(holder, "value", None))
    return [each for each in dict.fromkeys(found) if ".." not in each.parts]


def others(tree: ast.AST, known: list[Path]) -> list[str]:
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({str(path) for text in texts for path in _existing(text) if path not in known})


def files_in(path: Path) -> Iterator[Path]:
    """Without hidden ones, such as a run's lock or a download's cache."""
    if not path.is_dir():
        yield path
        return
    for each in path.iterdir():
        if not each.name.startswith(".") and (each.is_file() or (each.is_dir() and not each.is_symlink())):
            yield from files_in(each)


def _existing(value: object) -> list[Path]:
    if not isinstance(value, (str, Path)) or not str(value).strip("./") or os.path.isabs(value):
        return []
    return [Path(value)] if os.path.exists(value) else []
