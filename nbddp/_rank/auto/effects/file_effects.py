"""The files that the program writes, moves or makes are written once, and so are the commands that it runs."""

from __future__ import annotations

import builtins
import fcntl
import functools
import io
import os
import pathlib
import shutil
import subprocess
import tempfile
import types
from typing import Any

from nbddp._rank import imports
from nbddp._rank.auto import mirroring
from nbddp._rank.auto.effects import changing_files, databases
from nbddp._rank.auto.effects.callers import is_the_program, is_the_programs_command, paths_in
from nbddp._rank.auto.effects.once import Once
from nbddp._rank.auto.splitting import lazy_rows
from nbddp._rank.auto.stand_ins import Around, StandIns
from nbddp._transfer.state import code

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
    shutil: ("copy", "copy2", "copyfile", "copytree", "move", "rmtree", "unpack_archive"),
}
# These open their files from C. First those that get a path and then the rest, and then those that get the path second.
_WRITE = {"cv2": ("imwrite",), "soundfile": ("write",)}
_SAVE = {
    "pandas": ("DataFrame.to_parquet",),
    "pyarrow.feather": ("write_feather",),
    "pyarrow.parquet": ("write_table",),
    "safetensors.numpy": ("save_file",),
    "safetensors.torch": ("save_file", "save_model"),
    "torch": ("save",),
    "torch.export": ("save",),
    "torch.jit": ("save", "ScriptModule.save", "RecursiveScriptModule.save"),
    "transformers.tokenization_utils_base": ("PreTrainedTokenizerBase.save_pretrained",),
}
_SECOND_ARGUMENTS = ("dest", "f", "filename", "path", "save_directory", "where")
_COMMANDS = {os: ("system",), subprocess: ("run", "call")}


def install(stand_ins: StandIns, mirror: mirroring.Mirror) -> None:
    once = Once(mirror)
    files, plain_open = _Files(once), open
    databases.install(stand_ins, once)
    changing_files.install(stand_ins)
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
    stand_ins.function(shutil, "make_archive", files.write)
    for name in ("flock", "lockf"):
        stand_ins.function(fcntl, name, files.lock)
    stand_ins.function(builtins, "input", files.command)
    stand_ins.method(pathlib.Path, "touch", files.make)
    for table, around in ((_WRITE, files.write), (_SAVE, files.save)):
        for library, names in table.items():
            imports.after_import(library, functools.partial(_patch_writers, stand_ins, names, around))


def _patch_writers(stand_ins: StandIns, names: tuple[str, ...], around: Around, module: types.ModuleType) -> None:
    for cls, _, name in (each.rpartition(".") for each in names):
        if cls:
            stand_ins.method(getattr(module, cls, None), name, around)
        else:
            stand_ins.function(module, name, around)


class _Files:
    def __init__(self, once: Once) -> None:
        self._mirror, self._once = once.mirror, once

    def make(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """It gets one path, or a source and then a target."""
        return self._write_once(paths_in(*args, *kwargs.values())[:2], original, args, kwargs)

    def write(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The path comes first."""
        return self._write_once(paths_in(*[*args, *kwargs.values()][:1]), original, args, kwargs)

    def _write_once(self, paths: list[str], original: Any, args: Any, kwargs: Any) -> Any:
        """The last of the paths is what it writes."""
        action = functools.partial(original, *args, **kwargs)
        if not paths or not is_the_program():
            return action()
        return self._once.run(original.__name__, paths, action, path=paths[-1]).value

    def command(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        action = functools.partial(original, *args, **kwargs)
        return self._once.run(original.__name__, args, action).value if is_the_programs_command() else action()

    def lock(self, original: Any, file: Any, *args: Any) -> Any:
        """Rank 0 holds it for all. Or one rank would wait for the lock, and its holder for that rank."""
        action = functools.partial(original, file, *args)
        return self._once.run(original.__name__, args, action).value if is_the_program() else action()

    def save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The object comes first, and then the path."""
        action = functools.partial(original, *args, **kwargs)
        if not is_the_program() or not (paths := paths_in(*args[1:2], *map(kwargs.get, _SECOND_ARGUMENTS))):
            return action()
        if self._mirror.roll_call("a save") is not None:
            lazy_rows.join_all(self._mirror, "a save")
        return self._once.run("a save", paths, action, path=paths[0]).value

    def open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_read = not set(mode) & set("wxa+")
        if (is_read and not changing_files.includes(file)) or not (paths := paths_in(file)) or not is_the_program():
            return original(file, mode, *args, **kwargs)
        (path,) = paths
        raw_mode = mode.replace("t", "").replace("b", "")
        options = {
            **dict(zip(("buffering", "encoding", "errors", "newline", "closefd", "opener"), args, strict=False)),
            **kwargs,
        }
        open_raw = functools.partial(_File, file, raw_mode, opener=options.get("opener"))
        if is_read:
            with changing_files.standing_still():
                raw = open_raw()
            raw.on_close = changing_files.meeting_on_close()  # or the writer would go on while another rank reads
            return _layered(raw, mode, options)
        outcome = self._once.run("open", (path, mode), open_raw, path=path)
        raw = outcome.value if outcome.is_own else self._scratch_for(file, raw_mode, original)
        if outcome.is_shared:
            raw.on_close = changing_files.add(path)
            if "+" in mode:
                changing_files.add(path)  # for good: it may be mapped, and so change after it is closed
            self._mirror.roll_call("an open file")  # so that no rank's scratch file begins with what is written next
        return _layered(raw, mode, options)

    def _scratch_for(self, file: Any, mode: str, open_plainly: Any) -> _File:
        """What a rank that does not write gets in place of the file. It begins as the file is."""
        with self._mirror.privately(), tempfile.TemporaryFile() as scratch:
            if "+" in mode:
                with open_plainly(file, "rb") as real:
                    shutil.copyfileobj(real, scratch)
            else:
                scratch.truncate(os.path.getsize(file))
            scratch.seek(0)
            raw = _File(os.dup(scratch.fileno()), mode)
        raw.name = file
        return raw


class _File(io.FileIO):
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
    if "+" in mode:
        buffered: Any = io.BufferedRandom(raw)
    else:
        buffered = io.BufferedReader(raw) if "r" in mode else io.BufferedWriter(raw)
    if "b" in mode:
        return buffered
    encoding, errors, newline = map(options.get, ("encoding", "errors", "newline"))
    text: Any = io.TextIOWrapper(buffered, encoding, errors, newline, line_buffering=buffering == 1)
    text.mode = mode
    return text
