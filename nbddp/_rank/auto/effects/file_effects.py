"""The files that the program writes, moves or makes are written once, and so are the commands that it runs."""

from __future__ import annotations

import builtins
import functools
import gc
import io
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import types
import weakref
from typing import Any

import torch

from nbddp._compat import library_files
from nbddp._rank import imports
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.effects import databases
from nbddp._rank.auto.effects.once import Once
from nbddp._rank.auto.splitting import lazy_rows
from nbddp._rank.auto.stand_ins import StandIns
from nbddp._transfer.state import code

# A write is the program's if it comes through these alone, or through a function that is named for saving. Other
# libraries' are those of caches, which each rank may fill at another time.
_WRITERS = frozenset(
    [
        *("bz2", "codecs", "contextlib", "gzip", "logging", "lzma", "os", "pathlib", "shutil", "tarfile", "urllib"),
        *("zipfile", "PIL", "imageio", "joblib", "matplotlib", "numpy", "pandas", "scipy", "torchvision"),
    ]
)
_SAVES = re.compile(r"(^|_)(save|dump|export)|^(to|write)_")
_MAKERS = {
    os: (
        "mkdir",
        "makedirs",
        "remove",
        "unlink",
        "rmdir",
        "removedirs",
        "rename",
        "renames",
        "replace",
        "link",
        "symlink",
        "truncate",
    ),
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree", "make_archive", "unpack_archive"),
}
_WRITE_FROM_C = {  # a whole file, whose path comes first
    "cv2": ("imwrite",),
    "soundfile": ("write",),
}
_COMMANDS = {os: ("system",), subprocess: ("run", "call")}


def install(stand_ins: StandIns, mirror: mirroring.Mirror) -> None:
    once = Once(mirror)
    files, plain_open = _Files(once), open
    databases.install(stand_ins, once)
    gc.callbacks.append(files.note_collection)
    stand_ins.callback(gc.callbacks.remove, files.note_collection)
    for module in (builtins, io):
        stand_ins.function(module, "open", files.open)
    if getattr(own := code.namespace().get("open"), "__wrapped__", None) is plain_open:  # IPython gives notebooks one
        stand_ins.callback(code.namespace().update, open=own)
        code.namespace()["open"] = open
    for module, names in _MAKERS.items():
        for name in names:
            stand_ins.function(module, name, files.make)
    for module, names in _COMMANDS.items():
        for name in names:
            stand_ins.function(module, name, files.command)
    stand_ins.function(builtins, "input", files.command)
    stand_ins.method(pathlib.Path, "touch", files.make)
    stand_ins.function(torch, "save", files.save)

    def patch_safetensors(module: types.ModuleType) -> None:
        for name in ("save_file", "save_model"):
            stand_ins.function(module, name, files.save)

    for name in ("torch", "numpy"):
        imports.after_import(f"safetensors.{name}", patch_safetensors)

    def patch_writers(module: types.ModuleType) -> None:
        for name in _WRITE_FROM_C[module.__name__]:
            stand_ins.function(module, name, files.write)

    for name in _WRITE_FROM_C:
        imports.after_import(name, patch_writers)


def _is_the_programs() -> bool:
    if mirroring.of_the_program() is None:
        return False
    frame: types.FrameType | None = sys._getframe(1)
    packages, outermost = set(), ""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("nbddp._rank.auto"):
        frame = frame.f_back
    while frame is not None and (library_files.is_library(name := frame.f_code.co_filename) or "<frozen" in name):
        packages.add(frame.f_globals.get("__name__", "").partition(".")[0])
        outermost, frame = frame.f_code.co_name, frame.f_back
    is_a_cache = not packages.isdisjoint(["nbddp", "importlib", "_frozen_importlib", "tempfile"])
    return frame is not None and not is_a_cache and (packages <= _WRITERS or bool(_SAVES.search(outermost)))


def _paths_in(*given: Any) -> list[str]:
    return [os.path.abspath(os.fsdecode(each)) for each in given if isinstance(each, (str, bytes, os.PathLike))]


class _Files:
    def __init__(self, once: Once) -> None:
        self._mirror, self._once = once.mirror, once
        self._being_written: weakref.WeakValueDictionary[str, _Written] = weakref.WeakValueDictionary()
        self._is_collecting = False

    def note_collection(self, phase: str, _: Any) -> None:
        self._is_collecting = phase == "start"

    def make(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(original, *args, **kwargs)
        if not _is_the_programs() or not (paths := _paths_in(*args, *kwargs.values())):
            return action()
        target = paths[0] if original.__name__ == "make_archive" else paths[:2][-1]
        return self._once.run(original.__name__, paths, action, path=target).value

    def write(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(original, *args, **kwargs)
        if not _is_the_programs() or not (paths := _paths_in(*(args or tuple(kwargs.values()))[:1])):
            return action()
        return self._once.run(original.__name__, paths, action, path=paths[0]).value

    def command(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(original, *args, **kwargs)
        return self._once.run(original.__name__, args, action).value if _is_the_programs() else action()

    def save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The object comes first, and then the path."""
        action = functools.partial(original, *args, **kwargs)
        if not _is_the_programs() or not (paths := _paths_in(*args[1:2], kwargs.get("f"), kwargs.get("filename"))):
            return action()
        if self._mirror.roll_call("a save") is not None:
            lazy_rows.join_all(self._mirror, "a save")
        return self._once.run("a save", paths, action, path=paths[0]).value

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read = not set(mode) & set("wxa+")
        if (is_read and not self._being_written) or not _paths_in(file) or not _is_the_programs():
            return original(file, mode, *args, **kwargs)
        (path,) = _paths_in(file)
        if is_read:
            if (written := self._being_written.get(path)) is not None and not written.closed:
                self._mirror.roll_call("the reading of a file")  # by now the writer has flushed what it would have
            return original(file, mode, *args, **kwargs)
        raw_mode = mode.replace("t", "").replace("b", "")
        options = {
            **dict(zip(("buffering", "encoding", "errors", "newline", "closefd", "opener"), args, strict=False)),
            **kwargs,
        }
        outcome = self._once.run(
            "open", (path, mode), lambda: _Written(file, raw_mode, opener=options.get("opener")), path=path
        )
        raw: _Written = outcome.value if outcome.is_own else self._scratch_for(file, raw_mode, original)
        if outcome.is_shared:
            self._being_written[path] = raw
            raw.on_close = functools.partial(self._after_closing, sys.exception())
            self._mirror.roll_call("an open file")  # so that no rank's scratch file begins with what is written next
        return _layered(raw, mode, options)

    def _scratch_for(self, file: Any, mode: str, open_plainly: Any) -> _Written:
        """What a rank that does not write gets in place of the file. It begins as the file is."""
        with self._mirror.privately(), tempfile.TemporaryFile() as scratch:
            if "+" in mode:
                with open_plainly(file, "rb") as real:
                    shutil.copyfileobj(real, scratch)
            else:
                scratch.truncate(os.path.getsize(file))
            scratch.seek(0)
            raw = _Written(os.dup(scratch.fileno()), mode)
        raw.name = file
        return raw

    def _after_closing(self, handled_at_first: BaseException | None) -> None:
        """The others may read the file next. Not on the way out of an error, or at a collector's whim."""
        if (
            mirroring.of_the_program() is self._mirror
            and sys.exception() is handled_at_first
            and not self._is_collecting
        ):
            self._mirror.roll_call("the closing of a file")


class _Written(io.FileIO):
    on_close: Any = None

    def close(self) -> None:
        on_close, self.on_close = self.on_close, None
        super().close()
        if on_close is not None:
            on_close()


def _layered(raw: io.FileIO, mode: str, options: dict[str, Any]) -> Any:
    """As `open` would give it."""
    buffering = options.get("buffering", -1)
    if buffering == 0:
        return raw
    buffered = io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)
    if "b" in mode:
        return buffered
    encoding, errors, newline = map(options.get, ("encoding", "errors", "newline"))
    text: Any = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode
    return text
