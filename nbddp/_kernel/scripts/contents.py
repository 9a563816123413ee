"""Decides how a script gets each value that a job reaches: by an import, as source, or from the objects' file."""

from __future__ import annotations
import __future__

import ast
import builtins
import collections
import functools
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbddp._compat import library_files
from nbddp._kernel.capture import history, user_modules
from nbddp._kernel.scripts import definitions, import_lines, literals, statements
from nbddp._kernel.scripts.script_items import Form, Item, Items, Line
from nbddp._kernel.scripts.statements import Statement
from nbddp._transfer.state import code
from nbddp._transfer.state.glance import attributes
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry, Survey, below
from nbddp._transfer.table.object_table import ObjectTable

_LOAD_HOOKS = ("__setstate__", "__new__", "__hash__", "__eq__", "__setitem__", "__reduce__", "__reduce_ex__")
_READS_THE_ENVIRONMENT = frozenset(["environ", "getenv"])


class Contents(Items):
    def __init__(self, table: ObjectTable, survey: Survey, spare: ObjectTable, passed: Iterable[str] = ()) -> None:
        """`spare` is for what only a definition's own text names. `passed` are the job's environment variables."""
        super().__init__()
        self.corrections: list[tuple[Item, Line]] = []  # to a definition, after it
        self.members: dict[int, tuple[Item, str]] = {}  # by id: what is inside a class, with its path
        self.closures: dict[int, tuple[Item, int]] = {}  # by id: functions with a factory, and their places in it
        self.modules: set[str] = set()  # those of the classes and functions in stored values, if any is the user's
        self.globals_read: set[str] = set()  # by the source, also those that the notebook does not have
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.past, self.bindings = history.current(), statements.Bindings()
        self._table, self._survey, self._spare, self._passed = table, survey, spare, set(passed)
        self._by_text: dict[object, Item] = {}

    # Values

    def variable(self, name: str) -> Item | None:
        """One of the notebook's. None if it has no such variable."""
        if name == "display" and name not in self._namespace and "IPython" in sys.modules:
            self.imported("IPython.display:display")
        if (
            name not in self.variables
            and name in self._namespace
            and not name.startswith("__")
            and name != "get_ipython"
        ):
            value = self._namespace[name]
            if name in ("exit", "quit") and type(value).__module__.startswith("IPython."):
                return None
            self.variables[name] = self._item_for(value, name, is_variable=True)
        return self.variables.get(name)

    def expression(self, value: Any, hint: str) -> list[str | Item]:
        """Source for a value that need be in no variable."""
        if id(value) not in self.by_id and self._is_constant(value, has_a_name=False):
            return [self.literals.write(value, hint)]
        if type(value) is tuple and len(value) <= 20:
            inner = [part for each in value for part in (", ", *self.expression(each, hint))][1:]
            return ["(", *inner, ",)" if len(value) == 1 else ")"]
        if type(value) in (staticmethod, classmethod):
            return [f"{type(value).__name__}(", *self.expression(value.__func__, hint), ")"]
        if id(value) not in self.by_id:
            names = (name for name, each in self._namespace.copy().items() if each is value and name[0] != "_")
            if (name := next(names, None)) is not None:
                self.variable(name)
        item = self.by_id.get(id(value)) or self._item_for(value, hint, is_variable=False)
        self.words.add(item.name)
        return [item]

    def _item_for(self, value: Any, name: str, *, is_variable: bool) -> Item:
        known = self.by_id.get(id(value))
        if known is not None and not (known.form is Form.IMPORT and is_variable):
            return known
        last = self.bindings.last(name) if is_variable else None
        if last is not None and (item := self._from_the_environment(name, value, last)) is not None:
            return item
        if self._is_constant(value, has_a_name=True):
            return self._constant(name, value, last)
        if is_variable:
            origin = import_lines.find(name, value, self.past, has_state=self._table.entry_of(value) is not None)
        elif (origin := import_lines.by_its_own_name("", value)) is not None:
            name = self.new_name(origin.member or origin.module.rpartition(".")[2])
            origin = import_lines.by_its_own_name(name, value)
        if origin is not None:
            return self._add(Item(name, Form.IMPORT, value, origin=origin))
        if (item := self._definition_of(value, last)) is not None:
            return item
        item = self._add(Item(name if is_variable else self.new_name(name), Form.STORED, value))
        self._look_inside(item)
        return item

    def _is_constant(self, value: Any, *, has_a_name: bool) -> bool:
        """Not if something else holds a list or a dict of it, which must stay one object."""
        if (parts := literals.parts_of(value)) is None:
            return False
        mutable = [each for each in parts[has_a_name:] if literals.is_mutable(each)]
        return all(self._holders[id(each)] <= (each is not value) for each in mutable)

    @functools.cached_property
    def _holders(self) -> collections.Counter[int]:
        held = (id(child.obj) for entry in self._survey.entries for child in entry.children)
        return collections.Counter([*held, *map(id, self._survey.names.values())])

    def _constant(self, name: str, value: Any, last: Statement | None) -> Item:
        secrets = len(self.environment)
        text = f"{name} = {self.literals.write(value, name)}"
        match last and last.node:
            case ast.Assign([ast.Name()], typed) if (
                last and secrets == len(self.environment) and "environ[" not in text
            ):
                if _is_literal_for(typed, value):  # so 1e-3 stays that, and keeps its comment
                    text = last.text
        return self._add(Item(name, Form.CONSTANT, value, text))

    def _from_the_environment(self, name: str, value: Any, last: Statement) -> Item | None:
        """A plain value that was read from an environment variable is read again, and not written down."""
        is_assigned = isinstance(last.node, (ast.Assign, ast.AnnAssign)) and name not in last.evaluates
        if not is_assigned or _READS_THE_ENVIRONMENT.isdisjoint(last.words):
            return None
        if literals.parts_of(value) is None and type(value) is not dict:
            return None
        named = [word for word in sorted(last.words) if word in os.environ and word not in self._passed]
        if not named and not (type(value) is dict and len(os.environ.keys() & value.keys()) > 2):
            return None
        self.environment.update(dict.fromkeys(named))
        item = self._add(Item(name, Form.CONSTANT, value, last.text))
        self._note_needs(item, last, {})
        return item

    # Code

    def _definition_of(self, value: Any, last: Statement | None) -> Item | None:
        statement, is_typing = None, type(value).__module__ == "typing" or type(value) is types.GenericAlias
        if issubclass(type(value), type) and definitions.is_notebooks(value):
            statement = definitions.statement_of_class(value) if "." not in value.__qualname__ else None
        elif last is not None and is_typing and isinstance(last.node, ast.Assign):
            statement = last
        elif last is not None and last.decorators and isinstance(last.node, statements.FUNCTIONS):
            statement = self._decorated(value, last)
        if statement is None and type(value) is types.FunctionType and definitions.is_notebooks(value):
            statement = statements.of_code(value.__code__)
            if statement is None or not statement.is_global or value.__closure__:
                return None
            if not statement.name:  # a lambda
                is_assigned = last is not None and ast.dump(vars(last.node).get("value", last.node)) == ast.dump(
                    statement.node
                )
                return self._define(value, last) if last and is_assigned and not value.__defaults__ else None
            return self._define(value, statement, is_bare=bool(statement.decorators))
        return None if statement is None else self._define(value, statement)

    def _decorated(self, value: Any, last: Statement) -> Statement | None:
        """The `def` whose decorators have made this value. One that others register themselves with is stored."""
        if any(name.startswith("register") for name in (*attributes(value), *attributes(type(value)))):
            return (
                None if issubclass(type(value), types.FunctionType) or type(value).__name__ == "CustomOpDef" else last
            )
        inside = (each.obj for each in below(filter(None, [self._entry_of(value)])) if each.kind is kinds.FUNCTION)
        own = [each for each in inside if each.__code__.co_qualname == last.name and definitions.is_notebooks(each)]
        return statements.of_code(own[0].__code__) if own else last  # the last cell may have failed before it got there

    def _define(self, value: Any, statement: Statement, *, is_bare: bool = False) -> Item:
        """`is_bare` is for the function under the decorators."""
        then, afterwards, stale = definitions.differences(value, statement, self.past)
        text = statement.typed(with_decorators=False) if is_bare else statement.text
        name = statement.name or vars(statement.node)["targets"][0].id
        # A cell that ran twice has made two objects, which the script can have as one.
        shown = [
            repr(each) if literals.parts_of(each) else self._kind_of(each) for _, each in (*then.items(), *afterwards)
        ]
        if (item := self._by_text.get(key := (text, *shown))) is not None:
            self.by_id[id(value)] = item
            return item
        item = self._by_text[key] = self._add(Item(name, Form.DEFINITION, value, text))
        if "get_ipython" in statement.words:
            self.problems.append(
                f"{name} has a magic or a ! line in it, which only IPython can run. Write it in Python."
            )
        for each in stale:
            self.problems.append(
                f"The default of {name}.{each} is not what its cell would give now. Run that cell again."
            )
        self._note_needs(item, statement, then, is_bare=is_bare)
        for path, each in afterwards:
            self.corrections.append((item, Line([item, f"{path} = ", *self.expression(each, name + path)])))
        return item

    def _kind_of(self, value: Any) -> object:
        """Equal for two runs of one cell."""
        if issubclass(type(value), type) and definitions.is_notebooks(value):
            return self._item_for(value, value.__name__, is_variable=False)
        return id(value) if type(value) is not tuple else tuple(map(type, value))

    def _note_needs(self, item: Item, statement: Statement, then: dict[str, Any], *, is_bare: bool = False) -> None:
        self.words |= statement.words
        decorating = {name for each in statement.decorators for name in statements.names_in(each)}
        undecorated = statements.names_in(vars(statement.node)["args"]) if is_bare else statement.evaluates
        for name in statement.evaluates:
            if name in decorating and name not in undecorated:
                continue
            if name in then and not literals.are_equal(
                then[name], self._namespace.get(name, getattr(builtins, name, self))
            ):
                item.needs[name] = self._older(name, then[name], item)
            elif name == item.name and name not in then:
                self.problems.append(f"{name} is defined in terms of an earlier {name}. Give the two different names.")
            elif (needed := self.variable(name)) is not None:
                item.needs[name] = needed
            elif not hasattr(builtins, name) and not (name in statement.hints and postpones_hints()):
                self.problems.append(f"The definition of {item.name} uses {name}, which the notebook no longer has.")
            if name in decorating and self.bindings.has_changed_since(name, statement):
                self.problems.append(f"{name} has changed since {item.name} was decorated. Run its cell again.")
        bases = (each for each in item.needs.values() if issubclass(type(each.value), type))
        hooked = (each for each in bases if "__init_subclass__" in each.text or issubclass(each.value, type))
        item.may_run = [*(item.needs[name] for name in statement.calls if name in item.needs), *hooked]
        self._note_reads(item, statement, _globals_of(statement))

    def _note_reads(self, item: Item, statement: Statement, reads: list[str]) -> None:
        self.globals_read.update(reads)
        item.reads = [name for name in reads if self.variable(name) is not None]
        for name in statement.hints:
            hinted = self._namespace.get(name)
            if issubclass(type(hinted), (type, types.ModuleType)) or type(hinted).__module__ in ("typing", "types"):
                self.words.add(name)
                self.variable(name)

    def _older(self, name: str, value: Any, user: Item) -> Item:
        if self._is_constant(value, has_a_name=True) and id(value) not in self.by_id:
            text = f"{name} = {self.literals.write(value, name)}  # as it was when {user.name} was defined"
            return self._add(Item(name, Form.CONSTANT, value, text))
        return self._item_for(value, name, is_variable=False)

    def provisional(self, item: Item) -> Item | None:
        """A stored registry as it was first made, for the decorators that fill it. The load then replaces it."""
        last = self.bindings.last(item.name)
        if last is None or not isinstance(last.node, (ast.Assign, ast.AnnAssign)) or item.name in last.evaluates:
            return None
        first = Item(item.name, Form.CONSTANT, None, last.text)
        self.items.append(first)
        self._note_needs(first, last, {})
        return first

    # Stored values

    def _entry_of(self, value: Any) -> Entry | None:
        if (entry := self._table.entry_of(value)) is None:
            self._spare.survey([value])
        return entry or self._spare.entry_of(value)

    def _look_inside(self, item: Item) -> None:
        """Find the code and the constants that it refers to."""
        pending = list(filter(None, [self._entry_of(item.value)]))
        seen = set(pending)
        for entry in pending:
            is_code = entry.kind is kinds.FUNCTION or entry.kind is kinds.CLASS
            held = self._held(entry, item) if is_code or id(entry.obj) in self._by_name else None
            if held is not None and held is not item:
                item.holds.append(held)
                if any(f"def {hook}(" in held.text for hook in _LOAD_HOOKS):
                    item.may_run.append(held)
                if id(entry.obj) not in self.closures:
                    continue
            if entry.look is not None and entry.layout is None and user_modules.any_imported():
                parts = (each for each in entry.look.parts if issubclass(type(each), (type, types.FunctionType)))
                self.modules.update(each.__module__ for each in parts if user_modules.is_users(each.__module__))
            fresh = [child for child in entry.children if child not in seen]
            seen.update(fresh)
            pending += fresh

    @functools.cached_property
    def _by_name(self) -> dict[int, str]:
        """The variables that a script may have as source, although they are no functions or classes."""
        names = self._survey.names.items()
        return {id(value): name for name, value in names if literals.is_mutable(value) or callable(value)}

    def _held(self, entry: Entry, holder: Item) -> Item | None:
        """The item by whose name the objects' file refers to this object. None if that stores it."""
        obj = entry.obj
        if id(obj) not in self.by_id and id(obj) in self._by_name:
            self.variable(self._by_name[id(obj)])
        if (known := self.by_id.get(id(obj))) is not None and known.form is not Form.STORED:
            return known
        if entry.kind is not kinds.FUNCTION and entry.kind is not kinds.CLASS:
            return None
        if not definitions.is_notebooks(obj):
            self._check_foreign(obj, holder)
            return None
        first, *path = obj.__qualname__.split(".")
        owner = self._namespace.get(first)
        if path and issubclass(type(owner), type) and functools.reduce(_attribute_of, path, owner) is obj:
            self.members[id(obj)] = (outer := self._item_for(owner, first, is_variable=True)), ".".join(path)
            return outer
        if known is None and (item := self._definition_of(obj, None)) is not None:
            return item
        return self._factory_of(obj, holder) if entry.kind is kinds.FUNCTION else None

    def _check_foreign(self, obj: Any, holder: Item) -> None:
        """A function that is neither the notebook's nor a module's is stored as bytecode."""
        if type(obj) is not types.FunctionType or code.library_of(obj) is not None:
            return
        file = obj.__code__.co_filename
        if obj.__globals__.get("__name__") in ("__main__", "builtins", None) and not library_files.is_library(file):
            if os.path.exists(file):
                self.notes.append(f"{obj.__name__} has variables of its own, from {file}, so it is stored as bytecode.")
            else:
                self.problems.append(_no_source(obj, holder))

    def _factory_of(self, function: types.FunctionType, holder: Item) -> Item | None:
        if definitions.is_generated(function):
            return None
        if (statement := statements.of_code(function.__code__)) is None:
            self.problems.append(_no_source(function, holder))
            return None
        factory = definitions.factory_for(statement, function.__code__.co_freevars)
        if (item := self._by_text.get(key := (factory.parameters, factory.body))) is None:
            name = self.new_name(f"make_{factory.name or f'{holder.name}_lambda'}")
            heading = f"# The stored {holder.name} gets this code, with the variables that it had.\n"
            text = f"{heading}def {name}({factory.parameters}):\n{factory.body}"
            item = self._by_text[key] = Item(name, Form.DEFINITION, None, text)
            self.items.append(item)
            self.words.update(statement.words, factory.reads)
            self._note_reads(item, statement, factory.reads)
        if "get_ipython" in statement.words:
            self.problems.append(f"{function.__name__} has a magic or a ! line in it, which only IPython can run.")
        self.closures[id(function)] = item, factory.place
        return item


def postpones_hints() -> bool:
    """Whether the notebook has `from __future__ import annotations`."""
    return code.namespace().get("annotations") is __future__.annotations


def _attribute_of(owner: Any, name: str) -> Any:
    return attributes(owner).get(name)


def _no_source(function: types.FunctionType, holder: Item) -> str:
    where = "" if holder.value is function else f", in {holder.name},"
    return f"{function.__name__}{where} has no source, as when exec or eval made it. Define it in a cell."


@functools.lru_cache(4096)
def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(each, (ast.Name, ast.Call, ast.JoinedStr)) for each in ast.walk(node))


def _is_literal_for(node: ast.expr, value: Any) -> bool:
    try:
        return _is_literal(node) and literals.are_equal(ast.literal_eval(node), value)
    except (ValueError, TypeError):
        return False


@functools.lru_cache(1024)
def _globals_of(statement: Statement) -> list[str]:
    """The variables that the functions in a statement read."""
    node: Any = statement.node
    bodies = code.codes_in(compile(ast.Module([node], []), "<statement>", "exec", dont_inherit=True))
    functions = (each for each in bodies if each.co_flags & 1)  # as opposed to the bodies of classes
    return list(dict.fromkeys(name for each in functions for name in code.uses(each).variables))
