"""Functions and classes that cannot be imported: those of the notebook, and closures.

cloudpickle gives each function a frozen copy of its globals. Here the notebook's functions live in the
`__main__` of whichever process has them, so they share their globals as they did in the notebook, and
plain pickle finds their classes.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dis
import importlib
import marshal
import re
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from nbddp._compat import cell_files

LOOKS_UP_NAMES = frozenset(["globals", "eval", "exec"])
_IN_A_QUERY = re.compile(r"@([^\W\d]\w*)")  # pandas: frame.query("a > @limit")
_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_FIELDS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")


class Uses(NamedTuple):
    """What a piece of code mentions, nested code included."""

    reads: tuple[str, ...]  # globals
    writes: tuple[str, ...]
    words: frozenset[str]  # every name and attribute
    strings: frozenset[str]  # the text constants that could be names
    imports: tuple[str, ...]  # `module`, or `module:name` for `from module import name`

    @property
    def variables(self) -> list[str]:
        """The globals that it reads, and those that it may look up by a name that it spells out."""
        return [*self.reads, *named_in(self.strings, self.reads)]


_uses: weakref.WeakKeyDictionary[types.CodeType, Uses] = weakref.WeakKeyDictionary()


def uses(code: types.CodeType) -> Uses:
    if code not in _uses:
        instructions = list(dis.get_instructions(code))
        reads = [each.argval for each in instructions if each.opname in _READS]
        writes = [each.argval for each in instructions if each.opname in _WRITES]
        imports = list(_imports_in(instructions))
        words, strings = set(code.co_names), set[str]()
        if "__main__" in code.co_names:
            reads += code.co_names  # from __main__ import Net
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                inner = uses(constant)
                reads += inner.reads
                writes += inner.writes
                imports += inner.imports
                words |= inner.words
                strings |= inner.strings
            elif isinstance(constant, str) and constant.isidentifier():
                strings.add(constant)
            elif isinstance(constant, str) and words & {"query", "eval"}:
                reads += _IN_A_QUERY.findall(constant)
        once = tuple(dict.fromkeys(reads)), tuple(dict.fromkeys(writes))
        _uses[code] = Uses(*once, frozenset(words), frozenset(strings), tuple(imports))
    return _uses[code]


def _imports_in(instructions: list[dis.Instruction]) -> Iterator[str]:
    module = None
    for each in instructions:
        if each.opname == "IMPORT_NAME":
            yield (module := each.argval)
        elif each.opname == "IMPORT_FROM":
            yield f"{module}:{each.argval}"


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code of the functions and classes inside it, at any depth."""
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield each
            yield from codes_in(each)


def words_in(text: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", text)


def named_in(texts: Iterable[str], words: Collection[str]) -> list[str]:
    """The variables that code with these words may reach through these text constants."""
    if not LOOKS_UP_NAMES.isdisjoint(words):
        return [word for text in texts for word in words_in(text)]
    return [name for text in texts for name in _IN_A_QUERY.findall(text)] if "query" in words else []


def namespace() -> dict[str, Any]:
    """The notebook's variables, in the kernel; their counterparts, in a rank."""
    return vars(sys.modules["__main__"])


_displaced: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar("displaced", default=None)


@contextlib.contextmanager
def namespace_kept() -> Iterator[None]:
    """Undo the variables that functions set as they load, and not those that another thread assigns meanwhile."""
    displaced: dict[str, Any] = {}
    token = _displaced.set(displaced)
    try:
        yield
    finally:
        _displaced.reset(token)
        for name, value in displaced.items():
            if value is _Empty:
                namespace().pop(name, None)
            else:
                namespace()[name] = value


def importable(obj: Any) -> bool:
    """Whether another process finds this function or class under its name."""
    module = getattr(obj, "__module__", None)
    if module == "__main__" or not isinstance(module, str) or module not in sys.modules:
        return False
    if is_notebooks_function(obj):  # under another's name by functools.wraps, and put in that one's place
        return False
    found: Any = sys.modules[module]
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is obj


def is_notebooks_function(obj: Any) -> bool:
    return type(obj) is types.FunctionType and obj.__globals__ is namespace()


def travels_by_value(cls: type) -> bool:
    made_in_python = bool(cls.__flags__ & (1 << 9)) and not cls.__flags__ & (1 << 8)  # heap, and mutable
    return made_in_python and not importable(cls)


def library_of(function: types.FunctionType) -> types.ModuleType | None:
    """The module whose live globals a closure, such as a decorator's wrapper, should use."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if module is None or vars(module) is not function.__globals__ or module.__name__ == "__main__":
        return None
    return module


def globals_read(function: types.FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in uses(function.__code__).reads if name in scope}


def submodules(module: types.ModuleType, words: frozenset[str]) -> Iterator[str]:
    """After `import xml.dom.minidom` code mentions only `xml`, and importing that is not enough."""
    for word in words & vars(module).keys():
        name = f"{module.__name__}.{word}"
        if isinstance(inner := sys.modules.get(name), types.ModuleType) and inner is not module:
            yield name
            yield from submodules(inner, words)


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    # cloudpickle drops the file name, which tracebacks and inspect.getsource need.
    return marshal.loads, (marshal.dumps(code),)


def reduce_function(function: types.FunctionType, scope: Any, bindings: dict[str, Any], source: Any) -> tuple[Any, ...]:
    """`scope` loads as the function's globals, into which `bindings` go as soon as the function exists."""
    words = uses(function.__code__).words
    in_sight = [*globals_read(function).values(), *map(cell_content, function.__closure__ or ())]
    modules = [each for each in in_sight if issubclass(type(each), types.ModuleType)]
    imports = sorted({name for module in modules for name in submodules(module, words)})
    fields = {name: getattr(function, name) for name in (*_FIELDS, "__annotations__")}
    state = fields, dict(vars(function)), bindings, imports, source
    return _function, (function.__code__, scope, function.__closure__), state, None, None, _finish_function


def _function(code: types.CodeType, scope: Any, closure: Any) -> types.FunctionType:
    scope = vars(scope) if isinstance(scope, types.ModuleType) else scope
    scope.setdefault("__builtins__", builtins)
    return types.FunctionType(code, scope, None, None, closure)


def _finish_function(function: types.FunctionType, state: tuple[Any, ...]) -> None:
    fields, attributes, bindings, imports, source = state
    for name, value in fields.items():
        setattr(function, name, value)
    vars(function).update(attributes)
    if function.__globals__ is namespace() and (displaced := _displaced.get()) is not None:
        for name in bindings:
            displaced.setdefault(name, namespace().get(name, _Empty))
    # Loading may run this very function, as a __setstate__ or __init_subclass__, so these cannot wait.
    function.__globals__.update(bindings)
    for name in imports:
        importlib.import_module(name)
    if source is not None:
        cell_files.remember(function.__code__.co_filename, source)


class _Empty:
    """The content of a closure cell or a variable that has none."""


def cell_content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _Empty


def fill_cell(cell: types.CellType, content: tuple[Any]) -> None:
    if content[0] is not _Empty:
        cell.cell_contents = content[0]
    elif cell_content(cell) is not _Empty:
        del cell.cell_contents


def _cell() -> types.CellType:
    return types.CellType()


def reduce_cell(cell: types.CellType) -> tuple[Any, ...]:
    return _cell, (), (cell_content(cell),), None, None, fill_cell
