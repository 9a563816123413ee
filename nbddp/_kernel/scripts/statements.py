"""Finds the statement that made a function, a class or a variable, as it was typed."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import threading
import types
import warnings
from collections.abc import Iterable, Iterator

from nbddp._compat import cell_files
from nbddp._kernel.capture import history
from nbddp._sync import source_scan
from nbddp._transfer.state import code

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_RUNS_ITS_TEXT = ("ddp", "time", "capture", "prun")  # cell magics


class Source:
    """A cell or a file. Raises SyntaxError."""

    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(text)
        self.lines = text.split("\n")
        self._statements: dict[ast.AST, Statement] = {}

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def scopes_around(self, node: ast.AST) -> list[ast.AST]:
        """The functions and classes that it is in, innermost first."""
        found: list[ast.AST] = []
        while (node := self.parents.get(node, self.tree)) is not self.tree:
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                found.append(node)
        return found

    def statement(self, node: ast.AST) -> Statement:
        if node not in self._statements:
            self._statements[node] = Statement(self, node)
        return self._statements[node]

    def indented(self, first: int, last: int, node: ast.AST, old: int, new: int) -> str:
        """These lines, moved from one column to another. Those that go on inside a string stay as they are."""
        strings = (each for each in ast.walk(node) if isinstance(each, (ast.Constant, ast.JoinedStr)))
        inside = {line for each in strings for line in range(each.lineno + 1, (each.end_lineno or 0) + 1)}
        moved = []
        for number, line in enumerate(self.lines[first - 1 : last], first):
            if number not in inside:
                line = " " * new + (line[old:] if not line[:old].strip() else line.lstrip()) if line.strip() else ""
            moved.append(line)
        return "\n".join(moved)


@functools.lru_cache(256)
def source_of(text: str) -> Source | None:
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return Source(text)
    return None


class Statement:
    """A definition, a lambda or an assignment."""

    def __init__(self, source: Source, node: ast.AST) -> None:
        self.source, self.node = source, node
        self.name: str = getattr(node, "name", "")
        self.decorators: list[ast.expr] = getattr(node, "decorator_list", [])

    @functools.cached_property
    def is_global(self) -> bool:
        return not self.source.scopes_around(self.node)

    @functools.cached_property
    def text(self) -> str:
        return self.typed()

    def typed(self, indent: int = 0, *, with_decorators: bool = True) -> str:
        """With the comments right above it, and those at its end."""
        node, lines = vars(self.node), self.source.lines
        first, last, column = node["lineno"], node["end_lineno"], node["col_offset"]
        before, after = lines[first - 1].encode()[:column], lines[last - 1].encode()[node["end_col_offset"] :].strip()
        if isinstance(self.node, ast.Lambda) or before.strip() or after[:1] not in (b"", b"#"):  # it shares its lines
            return " " * indent + str(ast.get_source_segment("\n".join(lines), self.node))
        if with_decorators:
            first = min([first, *(each.lineno for each in self.decorators)])
            while self.decorators and not lines[first - 1].lstrip().startswith("@"):
                first -= 1
            margin = lines[first - 1][:column]
            while first > 1 and lines[first - 2].startswith(f"{margin}#") and not lines[first - 2].startswith("# %%"):
                first -= 1
        while last < len(lines) and lines[last][: column + 1].isspace() and lines[last].lstrip().startswith("#"):
            last += 1
        return self.source.indented(first, last, self.node, column, indent)

    @functools.cached_property
    def evaluates(self) -> list[str]:
        """The variables that are read as the statement itself runs."""
        return list(dict.fromkeys(_evaluated(self.node, set())))

    @functools.cached_property
    def calls(self) -> list[str]:
        """Those of them that it may call: in a decorator, or in a call."""
        calls = (each.func for part in _run_at_once(self.node) for each in ast.walk(part) if isinstance(each, ast.Call))
        inner = (each for node in ast.walk(self.node) for each in getattr(node, "decorator_list", ()))
        named = {name for part in (*calls, *inner) for name in names_in(part)}
        return [name for name in self.evaluates if name in named]

    @functools.cached_property
    def hints(self) -> list[str]:
        """The names in its annotations, also in those that never run."""
        fields = (getattr(node, field, None) for node in ast.walk(self.node) for field in ("annotation", "returns"))
        nodes = [node for each in fields if each is not None for node in ast.walk(each)]
        texts = (each.value for each in nodes if isinstance(each, ast.Constant) and isinstance(each.value, str))
        quoted = [word for text in texts for word in code.words_in(text)]
        return list(dict.fromkeys([*(each.id for each in nodes if isinstance(each, ast.Name)), *quoted]))

    @functools.cached_property
    def words(self) -> frozenset[str]:
        """Its names, its attributes, and its short text constants."""
        fields = (
            getattr(node, field, None) for node in ast.walk(self.node) for field in ("id", "attr", "arg", "value")
        )
        return frozenset(each for each in fields if isinstance(each, str) and len(each) < 100)

    def has_line(self, function: types.FunctionType) -> bool:
        found = of_code(function.__code__)
        return found is not None and self.node in (found.node, *found.source.scopes_around(found.node))


def names_in(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)]


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """The parts that run with the statement, as opposed to the bodies of its functions."""
    if isinstance(node, FUNCTIONS):
        yield from (*getattr(node, "decorator_list", ()), node.args, *filter(None, [getattr(node, "returns", None)]))
    elif isinstance(node, ast.ClassDef):
        yield from (*node.decorator_list, *node.bases, *node.keywords)
        yield from (part for each in node.body for part in _run_at_once(each))
    else:
        yield node


def _evaluated(node: ast.AST, bound: set[str]) -> Iterator[str]:
    if isinstance(node, ast.Name):
        if isinstance(node.ctx, ast.Load) and node.id not in bound:
            yield node.id
    elif isinstance(node, ast.ClassDef):
        for part in (*node.decorator_list, *node.bases, *node.keywords):
            yield from _evaluated(part, bound)
        inside = set(bound)
        for statement in node.body:
            yield from _evaluated(statement, inside)
            inside.update(source_scan.bound_by(statement))
    else:
        targets = (each.target for each in getattr(node, "generators", ()))
        bound = bound.union(name for each in targets for name in source_scan.bound_by(each))
        for part in _run_at_once(node) if isinstance(node, FUNCTIONS) else ast.iter_child_nodes(node):
            yield from _evaluated(part, bound)


def of_code(body: types.CodeType) -> Statement | None:
    """The `def` or the lambda, if its text can be had."""
    return _of_code(body, body.co_filename, body.co_firstlineno)  # equal code may be from another cell


@functools.lru_cache(2048)
def _of_code(body: types.CodeType, filename: str, _: int) -> Statement | None:
    lines = cell_files.source(filename) or linecache.getlines(filename)
    if lines and (source := source_of("".join(lines))) is not None and (found := _find_code(source, body)) is not None:
        return found
    # Under %%time, code has no file. Its lines count from the top of the cell's text.
    for each in reversed(bindings(body.co_qualname.partition(".")[0])) if filename.startswith("<timed") else ():
        if (found := _find_code(each.source, body)) is not None:
            return found
    return None


def _find_code(source: Source, body: types.CodeType) -> Statement | None:
    found = []
    for node in ast.walk(source.tree):
        if isinstance(node, FUNCTIONS) and getattr(node, "name", "<lambda>") == body.co_name:
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            if first == body.co_firstlineno:
                found.append(node)
    if len(found) > 1:  # lambdas on one line
        spans = [(line, start) for line, _, start, end in body.co_positions() if line and start is not None and end]
        found = [node for node in found if all(_is_inside(node, *each) for each in spans)]
        found.sort(key=lambda node: -node.col_offset)
    return source.statement(found[0]) if found else None


def _is_inside(node: ast.expr | ast.stmt, line: int, column: int) -> bool:
    return (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno or 0, node.end_col_offset or 0)


_reading = threading.Lock()
_cells: list[str] = []
_bindings: dict[str, list[tuple[int, Statement]]] = {}  # by name, each with its place among all
_count = 0


def _catch_up() -> None:
    cells = history.cells()
    with _reading:
        if cells[: len(_cells)] != _cells:  # after %reset
            _cells.clear()
            _bindings.clear()
        for text in cells[len(_cells) :]:
            _cells.append(text)
            if (source := source_of(text)) is not None:
                _note(source, source.tree.body)


def _note(source: Source, block: Iterable[ast.AST]) -> None:
    global _count
    for node in block:
        for name in (*source_scan.bound_by(node), *source_scan.bound_on_entry(node)):
            _bindings.setdefault(name, []).append((_count := _count + 1, source.statement(node)))
        match node:
            case ast.Expr(ast.Call(ast.Attribute(_, "run_cell_magic"), [ast.Constant(magic), _, ast.Constant(text)])):
                text = str(text) if magic in _RUNS_ITS_TEXT else ""
                if (inner := source_of(text) or source_of(source_scan.as_python(text))) is not None:
                    _note(inner, inner.tree.body)
            case _ if not isinstance(node, DEFINITIONS):
                for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                    _note(source, getattr(node, field, ()))


class Bindings:
    """The statements of the notebook's cells that have assigned each variable, as of now."""

    def __init__(self) -> None:
        _catch_up()

    def last(self, name: str) -> Statement | None:
        return _alone(_bindings[name][-1][1], name) if name in _bindings else None

    def has_changed_since(self, name: str, definition: Statement) -> bool:
        """Whether a variable was assigned in another way after this definition had last run."""
        runs = (at for at, each in _bindings.get(definition.name, ()) if each.text == definition.text)
        moment, known = max(runs, default=0), _bindings.get(name, [])
        earlier = [each for at, each in known if at < moment]
        if not earlier or isinstance(known[-1][1].node, (ast.Import, ast.ImportFrom)):
            return False
        return earlier[-1] is not known[-1][1] and ast.dump(earlier[-1].node) != ast.dump(known[-1][1].node)


@functools.lru_cache(1024)
def _alone(statement: Statement, name: str) -> Statement:
    """`a = 1`, of `a, b = 1, 2`."""
    match statement.node:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            for target, value in zip(targets, values, strict=True):
                text = ast.get_source_segment("\n".join(statement.source.lines), value)
                if getattr(target, "id", "") == name and (source := source_of(f"{name} = {text}")) is not None:
                    return source.statement(source.tree.body[0])
    return statement


def bindings(name: str) -> list[Statement]:
    """Oldest first. A cell that failed may not have got to its own."""
    _catch_up()
    return [each for _, each in _bindings.get(name, ())]
