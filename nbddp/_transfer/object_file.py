"""The file in which an exported script's objects are stored: deltas as a launch sends them, with an index at the end.

What the script has as source is referred to by its name there, so an edit to a class holds for its stored instances.
Tensors are mapped from the file, so the processes of one machine share their memory.
"""

from __future__ import annotations

import contextvars
import functools
import json
import os
import struct
import sys
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from nbddp._transfer.memory.buffers import Memory
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.state import code
from nbddp._transfer.table import delta
from nbddp._transfer.table.bundling import Loader
from nbddp._transfer.table.entries import Entry, without_gc
from nbddp._transfer.table.object_table import ObjectTable

FORMAT = 1
_END = struct.Struct("!Q8s")  # the index's length, and the mark
_MARK = b"nbddpobj"

_namespace: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("namespace")
_file: contextvars.ContextVar[str] = contextvars.ContextVar("file")
_tables: dict[Path, ObjectTable] = {}  # of the files whose later parts are yet to be loaded


class InTheScript(NamedTuple):
    names: Mapping[int, str]  # by id: the path of each object that the script defines, such as `Net` or `Net.Block`
    closures: Mapping[int, tuple[str, int]]  # by id: the function that has a function's code, and its place in that
    secrets: Mapping[str, str]  # by the text: the environment variable that stands for it


class _Call:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _Pickler(delta.DeltaPickler):
    _outbox: Writer

    def persistent_id(self, obj: Any) -> Any:
        script = self._outbox.script
        if type(obj) is str:
            if obj in script.secrets:
                self._outbox.environment[script.secrets[obj]] = None
                return _Call(_from_the_environment, script.secrets[obj].encode())
        elif (name := script.names.get(id(obj))) is not None:
            return _Call(_defined, name)
        elif obj is os.environ:
            return _Call(getattr, os, "environ")
        elif type(obj) in self._outbox.embedders:
            return self._outbox.copy_of(obj)
        return super().persistent_id(obj)

    def _function(self, function: types.FunctionType) -> Any:
        if (found := self._outbox.script.closures.get(id(function))) is None:
            self._outbox.has_bytecode |= not code.importable(function)
            return super()._function(function)
        body = function.__code__
        cells = dict(zip(body.co_freevars, function.__closure__ or (), strict=True))
        fields = {
            name: getattr(function, name) for name in ("__name__", "__qualname__", "__defaults__", "__kwdefaults__")
        }
        return _closure, (*found, body.co_name, cells), {**vars(function), **fields}, None, None, _set_attributes


class Writer(delta.Outbox):
    def __init__(
        self, table: ObjectTable, path: Path, embedders: Mapping[type, Callable[..., tuple[Any, ...]]]
    ) -> None:
        """`embedders` copy into the file what an object has on disk. Each gives a function that takes its path."""
        super().__init__(table, file=Segment(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)))
        self.script, self.embedders = InTheScript({}, {}, {}), embedders
        self.environment: dict[str, None] = {}  # the variables that loading reads
        self.has_bytecode = False
        self._parts: list[Span] = []
        self._stored: set[Entry] = set()
        self._copies: dict[Any, _Call] = {}

    def _pickler_class(self) -> type[delta.DeltaPickler]:
        return _Pickler

    def add_part(self, objects: Sequence[Any], script: InTheScript) -> None:
        """Store surveyed objects. Raises `Unsendable`."""
        self.script = script

        def is_elsewhere(entry: Entry) -> bool:
            is_apart = entry.obj is os.environ or type(entry.obj) in self.embedders
            return entry in self._stored or id(entry.obj) in script.names or is_apart

        new = self.new_entries(objects, [], is_elsewhere)
        self._parts.append(self.pack(tuple(objects), new=new, has=self._stored.__contains__))
        self._stored.update(new)

    def copy_of(self, obj: Any) -> _Call:
        if obj not in self._copies:
            opener, *arguments = self.embedders[type(obj)](obj, self.segment.write)
            self._copies[obj] = _Call(opener, _Call(_this_file), *arguments)
        return self._copies[obj]

    def finish(self) -> None:
        python = sys.implementation.cache_tag if self.has_bytecode else None
        facts = {"format": FORMAT, "parts": self._parts, "python": python, "hooks": RemovableHandle.next_id}
        index = json.dumps(facts).encode()
        self.segment.write(0, [index, _END.pack(len(index), _MARK)])
        os.fsync(self.segment.fd)


class _Loader(Loader):
    """It leaves the choice of devices to the launch that follows."""

    def memory_here(self, span: Span, was_on_gpu: bool) -> Memory:
        memory = super().memory_here(span, False)
        if was_on_gpu:
            memory.note_from_gpu()
        return memory

    def device(self, name: str) -> torch.device:
        return torch.device(name)

    def find_class(self, module: str, name: str) -> Any:
        return _namespace.get if (module, name) == (code.__name__, "namespace") else super().find_class(module, name)


def load(path: Path, namespace: dict[str, Any], part: int) -> tuple[Any, ...]:
    with Segment(os.open(path, os.O_RDONLY)) as segment:
        facts = _index_of(segment, path)
        if part not in range(len(facts["parts"])) or (part and path not in _tables):
            raise ValueError(f"{path} has parts 0 to {len(facts['parts']) - 1}, which must be loaded in that order.")
        table = _tables.pop(path) if part else ObjectTable(in_kernel=False, watch=False)
        loader, token = (
            _Loader(segment.open(facts["parts"][part]), segment, known=table.object_for),
            _namespace.set(namespace),
        )
        _file.set(str(path))
        try:
            with without_gc(), torch.inference_mode(False):
                _, _, _, objects, *new = loader.load()
        finally:
            _namespace.reset(token)
    if part + 1 < len(facts["parts"]):
        delta.Delivery(table, loader, {}, [], objects, (new[0], new[1])).enter()
        _tables[path] = table
    RemovableHandle.next_id = max(RemovableHandle.next_id, facts["hooks"])  # or a new hook could replace a stored one
    return tuple(objects)


def _index_of(segment: Segment, path: Path) -> dict[str, Any]:
    length, mark = (
        _END.unpack(segment.read((segment.size - _END.size, _END.size))) if segment.size > _END.size else (0, b"")
    )
    if mark != _MARK:
        raise ValueError(
            f"{path} is cut short, or is no file of nbddp.export's. Copy it again; in git, it may need LFS."
        )
    facts: dict[str, Any] = json.loads(segment.read((segment.size - _END.size - length, length)))
    if facts["format"] != FORMAT:
        raise ValueError(f"Another version of nbddp wrote {path}. Install the one in requirements.txt.")
    if facts["python"] not in (None, sys.implementation.cache_tag):
        raise ValueError(
            f"{path} holds some of a library's bytecode, for {facts['python']}. Use that version of Python."
        )
    return facts


def _defined(path: str) -> Any:
    first, *rest = path.split(".")
    if first not in _namespace.get():
        raise NameError(
            f"The stored objects need {first}, which the script must define above the line that loads them."
        )
    with warnings.catch_warnings(action="ignore"):
        return functools.reduce(getattr, rest, _namespace.get()[first])


def _this_file() -> str:
    return _file.get()


def _from_the_environment(name: bytes) -> str:
    if (variable := name.decode()) not in os.environ:
        raise KeyError(
            f"A stored object held a credential, which was left out. Set the environment variable {variable}."
        )
    return os.environ[variable]


def _closure(factory: str, place: int, name: str, cells: dict[str, types.CellType]) -> types.FunctionType:
    body = [each for each in code.codes_in(_defined(factory).__code__) if each.co_name == name][place]
    closure = tuple(cells.get(each) or types.CellType() for each in body.co_freevars)
    return types.FunctionType(body, _namespace.get(), None, None, closure)


def _set_attributes(function: types.FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)
