"""The definitions in the user's own modules. They are read from the files, since that is what ranks import."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from nbddp._kernel.capture import module_sources, user_modules

ON_IMPORT = ""  # the name of the statements that bind none, and that count for whoever uses the module
LOOKS_UP_NAMES = frozenset(["getattr", "globals", "vars", "eval", "__dict__"])
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

Reference = tuple[str, str]  # a module, and a name in it


class ModuleDefinitions:
    def __init__(self) -> None:
        self._files: dict[str, dict[str, str]] = {}  # by package, then by module
        self._statements: dict[str, dict[str, list[ast.stmt]]] = {}  # by module, then by the name that they bind

    def _file_of(self, module: str) -> str | None:
        package = module.partition(".")[0]
        if package not in self._files:
            self._files[package] = dict(module_sources.files_of(package))
        return self._files[package].get(module) or user_modules.file_of(module)

    def is_users(self, module: object) -> bool:
        return isinstance(module, str) and module.partition(".")[0].isidentifier() and bool(self._file_of(module))

    def _read(self, module: str) -> dict[str, list[ast.stmt]]:
        if module not in self._statements:
            by_name = self._statements[module] = {ON_IMPORT: []}
            with contextlib.suppress(OSError, SyntaxError, ValueError):  # the ranks will say so
                tree = ast.parse(Path(self._file_of(module) or "").read_bytes())
                _strip_docstrings(tree)
                for statement in filter(_runs_on_import, tree.body):
                    for name in _bound_by(statement) or [ON_IMPORT]:
                        by_name.setdefault(name, []).append(statement)
        return self._statements[module]

    def mentioned(self, module: str, words: Collection[str] | None) -> set[Reference]:
        """What code may reach in a module by these words. None stands for any."""
        if not self.is_users(module):
            return set()
        if words is not None and LOOKS_UP_NAMES.intersection(words):
            words = None
        found, pending, seen = set[Reference](), [module], set[str]()
        while pending:
            if (each := pending.pop()) in seen or not self.is_users(each):
                continue
            seen.add(each)
            by_name = self._read(each)
            found.update((each, name) for name in by_name if words is None or name in words or name == ON_IMPORT)
            pending += (f"{each}.{word}" for word in words or ())
            # The words may go on into a module that this one imports, as in `utils.config.LR`, or come by a star.
            for name in by_name:
                if words is None or name in words or name == "*":
                    pending += (
                        imported for node in by_name[name] for imported in self._modules_bound(each, node, name)
                    )
        return found

    def _modules_bound(self, module: str, statement: ast.stmt, name: str) -> Iterator[str]:
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names if _name_of(each) == name)
            elif isinstance(node, ast.ImportFrom):
                source = self._source_of(module, node)
                for each in node.names:
                    if _name_of(each) == name:
                        yield source if name == "*" else f"{source}.{each.name}"

    def _source_of(self, module: str, node: ast.ImportFrom) -> str:
        is_package = str(self._file_of(module)).endswith("__init__.py")
        with contextlib.suppress(ImportError):
            package = module if is_package else module.rpartition(".")[0]
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return ""

    def define(self, module: str, name: str) -> tuple[str, set[Reference]]:
        """Give the text of the statements that bind a name, and what they reach."""
        statements = self._read(module).get(name, [])
        nodes = [node for statement in statements for node in ast.walk(statement)]
        words = {node.id for node in nodes if isinstance(node, ast.Name)}
        words.update(node.attr for node in nodes if isinstance(node, ast.Attribute))
        # `getattr` in a module is mostly for objects, and would count all of the module for each of its functions.
        reached = self.mentioned(module, words - {"getattr", "vars", "__dict__"})
        texts = []
        for statement in statements:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):  # of which the other names do not count
                aliases = [each.name for each in statement.names if _name_of(each) == name]
                texts.append(repr((getattr(statement, "module", None), aliases)))
            else:
                texts.append(ast.dump(statement))
        for node in nodes:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                aliases = [each.name for each in node.names if node not in statements or _name_of(each) == name]
                reached |= self._imported(module, node, aliases, words)
        return "\n".join(texts), reached

    def _imported(
        self, module: str, node: ast.Import | ast.ImportFrom, names: list[str], words: set[str]
    ) -> set[Reference]:
        if isinstance(node, ast.Import):
            return {reference for name in names for reference in self.mentioned(name, words)}
        return self.mentioned(self._source_of(module, node), {*names, *words})


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _runs_on_import(statement: ast.stmt) -> bool:
    return not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'")


def _bound_by(statement: ast.stmt) -> Iterable[str]:
    """The names that a statement defines or assigns, with `ON_IMPORT` if it may also change something else."""
    if isinstance(statement, _DEFINITIONS):
        # A decorator may put it into a registry, by which any code can reach it.
        is_registered = any("regist" in ast.unparse(each).lower() for each in statement.decorator_list)
        return [statement.name, ON_IMPORT] if is_registered else [statement.name]
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(_name_of(node))
        elif isinstance(node, _DEFINITIONS):
            names.append(node.name)
    if not isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Import, ast.ImportFrom)):
        names.append(ON_IMPORT)  # such as a loop that fills a table
    return dict.fromkeys(names)


def _strip_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node, clean=False) is not None:
            del node.body[0]
