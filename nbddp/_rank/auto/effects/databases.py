"""SQLite and HDF5 files, which their libraries open from C and change in place.

One rank gets the file. Each of the others gets a copy that is thrown away, so that it reads back what it writes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import shutil
import sys
import tempfile
import types
import urllib.parse
import weakref
from collections.abc import Callable
from typing import Any

from nbddp._rank import imports
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.effects import changing_files
from nbddp._rank.auto.effects.once import Once
from nbddp._rank.auto.stand_ins import StandIns

_LARGEST_COPY = 256 << 20  # bytes


class _Copy(tempfile.TemporaryDirectory[str]):
    """The folder that holds a rank's copy of a file."""

    inode: int | None = None  # of the real file, which the program may replace while a handle is open


# By the real file, while a handle has them open, which may be for longer than a cell.
_copies: weakref.WeakValueDictionary[str, _Copy] = weakref.WeakValueDictionary()


def install(stand_ins: StandIns, once: Once) -> None:
    def patch_sqlite(module: types.ModuleType) -> None:
        for each in (module, module.dbapi2):
            stand_ins.function(each, "connect", functools.partial(_connect, once))

    def patch_h5py(module: types.ModuleType) -> None:
        stand_ins.method(module.File, "__init__", functools.partial(_open_hdf5, once))
        stand_ins.method(module.File, "close", _close_hdf5)

    imports.after_import("sqlite3", patch_sqlite)
    imports.after_import("h5py", patch_h5py)


def _path_of(given: Any) -> str | None:
    """None unless the program names a file on disk."""
    if mirroring.of_the_program() is None or not isinstance(given, (str, bytes, os.PathLike)):
        return None
    return None if os.fsdecode(given) in ("", ":memory:") else os.path.abspath(os.fsdecode(given))


def _open(once: Once, path: str, open_at: Callable[..., Any], *, is_kept: bool = True) -> Callable[[], None] | None:
    """`open_at` gets the path to open, the folder to hold meanwhile, and whether it may write.

    Gives what to call when the file has been closed, if the ranks share it.
    """
    outcome = once.run("open", path, lambda: os.path.getsize(path) if os.path.isfile(path) else 0, path=path)
    if not outcome.is_shared:
        open_at(path, None, True)
        return None
    if is_kept and outcome.value > _LARGEST_COPY:
        remedy = "To change it, open it under `if nbddp.rank() == 0:`."
        once.mirror.note(path, f"{os.path.basename(path)} is opened read-only, since it is over 256 MiB. {remedy}")
        open_at(path, None, False)
        return None
    with once.mirror.privately():
        folder = None if outcome.is_own else _copy_of(path, is_kept=is_kept)
    once.run("open", path, lambda: open_at(path, None, True), path=path)
    if folder is not None:
        with once.mirror.privately():
            folder.inode = _inode_of(path)
            open_at(os.path.join(folder.name, os.path.basename(path)), folder, True)
    return changing_files.add(path)


def _inode_of(path: str) -> int | None:
    return os.stat(path).st_ino if os.path.exists(path) else None


def _current_copy(path: str) -> _Copy | None:
    folder = _copies.get(path)
    return folder if folder is not None and folder.inode == _inode_of(path) else None


def _copy_of(path: str, *, is_kept: bool) -> _Copy:
    if (folder := _current_copy(path)) is None:
        folder = _copies[path] = _Copy(prefix="nbddp-")
        for file in (path, f"{path}-wal") if is_kept else ():
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(file, folder.name)
    return folder


def _connect(once: Once, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    """A pool closes its connections at no fixed line, so a database counts as changing from here on."""
    uri = urllib.parse.urlsplit(database) if kwargs.get("uri") and str(database).startswith("file:") else None
    path = _path_of(database if uri is None else urllib.parse.unquote(uri.path))
    if path is None or len(args) > 4 or (uri is not None and "mode=memory" in uri.query):
        return original(database, *args, **kwargs)
    if uri is not None and "mode=ro" in uri.query and not changing_files.includes(path):
        return original(database, *args, **kwargs)
    made = []

    def open_at(file: str, folder: object, may_write: bool) -> None:
        factory = _holding(kwargs.get("factory", sys.modules["sqlite3"].Connection))
        name = file if uri is None else f"{pathlib.Path(file).as_uri()}?{uri.query}"
        made.append(connection := original(name, *args, **{**kwargs, "factory": factory}))
        connection.nbddp_copy = folder
        if not may_write:
            connection.execute("PRAGMA query_only = ON")

    _open(once, path, open_at)
    return made[0]


@functools.cache
def _holding(factory: Any) -> type:
    """A connection that can hold its copy until it is closed."""

    def close(connection: Any) -> None:
        factory.close(connection)
        connection.nbddp_copy = None

    return type(factory.__name__, (factory,), {"close": close, "__module__": factory.__module__})


def _open_hdf5(once: Once, original: Any, handle: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    if (path := _path_of(name)) is None:
        return original(handle, name, mode, *args, **kwargs)  # type: ignore[no-any-return]
    if mode == "r":  # the writer may still have it open, or has dropped it without a `close`
        once.mirror.roll_call("the reading of a file")
        with once.mirror.privately():
            folder = _current_copy(path)
        file = name if folder is None else os.path.join(folder.name, os.path.basename(path))
        return original(handle, file, mode, *args, **kwargs)  # type: ignore[no-any-return]

    def open_at(file: str, folder: object, may_write: bool) -> None:
        original(handle, name if file == path else file, mode if may_write else "r", *args, **kwargs)
        handle.nbddp_copy = folder

    handle.nbddp_on_close = _open(once, path, open_at, is_kept=mode in ("a", "r+"))


def _close_hdf5(original: Any, handle: Any) -> None:
    original(handle)
    vars(handle).pop("nbddp_copy", None)
    if (on_close := vars(handle).pop("nbddp_on_close", None)) is not None:
        on_close()
