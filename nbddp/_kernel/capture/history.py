"""What the code that ran in this process has imported, mentioned and assigned to. This imports no torch.

That code is the notebook's plain cells, or the script, with the files that they ran and the functions that they called.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import json
import linecache
import pathlib
import shlex
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbddp._sync import source_scan
from nbddp._transfer.state import code

Chain = tuple[str, ...]  # as in a.b.c. One in a module's function starts with `module:a`
_MUTATORS = frozenset(["update", "append", "extend", "insert", "add", "pop", "remove", "clear", "setdefault"])
_SCRIPTS = (".py", ".ipy", ".ipynb")


@dataclass
class History:
    aliases: dict[str, set[Chain]] = field(default_factory=dict)  # what each imported name may stand for
    stars: dict[str, None] = field(default_factory=dict)  # the modules of `from module import *`
    bare_imports: dict[str, str] = field(default_factory=dict)  # of `import a.b`, each with the name that it binds
    submodules: dict[str, None] = field(default_factory=dict)  # what may be one, of all that the notebook imports
    names: set[str] = field(default_factory=set)  # that any code reads
    chains: set[Chain] = field(default_factory=set)
    called: set[Chain] = field(default_factory=set)  # or used as a decorator
    assigned: set[Chain] = field(default_factory=set)
    # Attributes that were assigned on an object which the text does not tell, as that of a loop's variable.
    attributes: set[str] = field(default_factory=set)
    assigned_by_name: set[Chain] = field(default_factory=set)  # the owners in `setattr(owner, name, value)`
    words: set[str] = field(default_factory=set)  # short text constants, and the keywords of calls
    mutated: set[Chain] = field(default_factory=set)
    items: set[tuple[Chain, Any]] = field(default_factory=set)  # assigned to, by a constant key
    targets: set[str] = field(default_factory=set)  # as in patch("a.b.c")
    cache_clears: int = 0
    sources: set[tuple[str, str]] = field(default_factory=set)  # that were read beside the cells, with their modules
    scripts: list[Callable[[], str]] = field(default_factory=list)  # each finds a file that the latest cell runs

    def read(self, source: str, module: str = "") -> None:
        """Note a cell, or with `module` a definition in that module."""
        reader = _Reader(self, module)
        for node in source_scan.nodes_of(source):
            reader.note(node)

    def read_scripts(self) -> None:
        """As they are now. A cell may be read while it runs, before it has written its script or named it."""
        for find in self.scripts:  # which grows by those that they run
            for source in _sources_in(find()):
                self.read_once(source)

    def read_once(self, source: str, module: str = "") -> None:
        if (source, module) not in self.sources:
            self.sources.add((source, module))
            self.read(source, module)


class _Reader:
    def __init__(self, past: History, module: str) -> None:
        self._past, self._module = past, module
        self._prefix = f"{module}:" if module else ""

    def note(self, node: ast.AST) -> None:
        past = self._past
        match node:
            case ast.Import(imported):
                for each in imported:
                    self._note_import(each)
            case ast.ImportFrom(str(module), [ast.alias("*")], 0):
                past.stars[module] = None
            case ast.ImportFrom(str(module), imported, 0):
                for each in imported:
                    self._note_alias(each.asname or each.name, (*module.split("."), each.name))
                    self._note_submodules(module, f"{module}.{each.name}")
            case ast.Name(name, ast.Load()):
                past.chains.add((self._prefix + name,))
                if self._module:
                    self._note_alias(name, (*self._module.split("."), name))
                else:
                    past.names.add(name)
            case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                self._note_assignment(owner, name)
            case ast.Attribute(_, name) if chain := self._chain(node):
                past.chains.add(chain)
                if name in _MUTATORS:
                    past.mutated.add(chain[:-1])
                past.cache_clears += name == "cache_clear" and not self._module
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                self._note_item(node)
            case ast.FunctionDef(decorator_list=decorators) | ast.ClassDef(decorator_list=decorators):
                past.called.update(filter(None, map(self._chain, decorators)))
            case ast.Constant(str(word)) | ast.keyword(str(word)) if len(word) < 100:
                past.words.add(word)
            case ast.Call(ast.Name(name) | ast.Attribute(_, name) as function, arguments):
                past.called.update(filter(None, [self._chain(function)]))
                self._note_call(name, arguments)

    def _chain(self, node: ast.AST) -> Chain:
        if isinstance(node, ast.Attribute):
            return (*start, node.attr) if (start := self._chain(node.value)) else ()
        return (self._prefix + node.id,) if isinstance(node, ast.Name) else ()

    def _note_import(self, imported: ast.alias) -> None:
        self._note_submodules(imported.name)
        if imported.asname:
            return self._note_alias(imported.asname, tuple(imported.name.split(".")))
        first = imported.name.partition(".")[0]
        self._note_alias(first, (first,))
        if not self._module:
            self._past.bare_imports[imported.name] = first

    def _note_submodules(self, *names: str) -> None:
        if not self._module:
            self._past.submodules.update({name: None for name in names if "." in name})

    def _note_alias(self, name: str, path: Chain) -> None:
        self._past.aliases.setdefault(self._prefix + name, set()).add(path)

    def _note_assignment(self, owner: ast.AST, attribute: str) -> None:
        chain = self._chain(owner)
        if chain:
            self._past.assigned.add((*chain, attribute))
        is_imported = bool(chain) and not self._module and chain[0] in self._past.aliases
        if not is_imported and chain != (f"{self._prefix}self",):
            self._past.attributes.add(attribute)

    def _note_item(self, node: ast.Subscript) -> None:
        if isinstance(node.value, ast.Subscript):
            self._note_item(node.value)
        elif chain := self._chain(node.value):
            self._past.mutated.add(chain)
            if isinstance(node.slice, ast.Constant):
                self._past.items.add((chain, node.slice.value))

    def _note_call(self, name: str, arguments: list[ast.expr]) -> None:
        past = self._past
        match name, arguments:
            case "setattr" | "object", [owner, ast.Constant(str(attribute)), *_]:
                self._note_assignment(owner, attribute)
            case ("setattr", [owner, _, _]) | ("vars", [owner]):
                past.assigned_by_name.add(self._chain(owner))
            case "patch", [ast.Constant(str(target)), *_]:
                past.targets.add(target)
            case "run_cell_magic", [ast.Constant("ddp"), _, ast.Constant(str(cell))]:  # it runs elsewhere
                past.names.update(code.words_in(cell))
            case "run_line_magic", [ast.Constant("run"), ast.Constant(str(line))]:
                past.scripts.append(functools.partial(_script_in, line))
            case "run_cell_magic", [ast.Constant("writefile" | "file"), *_]:
                pass
            case "run_cell_magic" | "run_line_magic", [*_, ast.Constant(str(text))]:  # as under %%time
                past.read(source_scan.as_python(text))
            case "exec", [ast.Constant(str(text)), *_]:
                past.read(text, self._module)
            case "exec" | "run_path", [source, *_]:
                for node in ast.walk(source):
                    if isinstance(node, ast.Constant) and str(node.value).endswith(".py"):
                        past.scripts.append(functools.partial(str, node.value))


def _sources_in(path: str) -> list[str]:
    with contextlib.suppress(OSError, ValueError, LookupError):
        text = pathlib.Path(path).expanduser().read_text()
        cells = [text]
        if path.endswith(".ipynb"):
            cells = ["".join(each["source"]) for each in json.loads(text)["cells"] if each["cell_type"] == "code"]
        return cells if path.endswith(".py") else list(map(source_scan.as_python, cells))
    return []


def _script_in(line: str) -> str:
    """The file that `%run` runs with these arguments."""
    with contextlib.suppress(ValueError, ImportError, IndexError, AttributeError):
        words = shlex.split(source_scan.shell().var_expand(line))
        for at, word in enumerate(words):
            if word == "-m":
                return str(importlib.util.find_spec(words[at + 1]).origin)  # type: ignore[union-attr]
            if word.endswith(_SCRIPTS):
                return word
            if pathlib.Path(f"{word}.py").is_file():
                return f"{word}.py"
    return ""


_reading = threading.Lock()
_cells: list[str] = []
_history = History()


def cells() -> list[str]:
    """The notebook's so far, or the script as one."""
    namespace = code.namespace()
    return list(namespace.get("_ih") or ["".join(linecache.getlines(namespace.get("__file__") or ""))])


def current() -> History:
    """A day's notebook has thousands of cells, so each is read once."""
    global _history
    sources = cells()
    with _reading:
        if sources[: len(_cells)] != _cells:  # after %reset
            _cells.clear()
            _history = History()
        for cell in sources[len(_cells) :]:
            _history.read_scripts()
            _history.scripts.clear()
            _history.read(cell)
            _cells.append(cell)
        _history.read_scripts()
        return _history
