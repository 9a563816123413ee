"""Writes an exported folder: all of it, or nothing."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbddp._kernel.capture import sending, user_modules
from nbddp._kernel.scripts import composing, describing, job_modules, named_files, sequencing
from nbddp._kernel.scripts.composing import Script, Subject
from nbddp._kernel.scripts.script_items import Form
from nbddp._security import credentials
from nbddp._storage import embedded_tensors, files
from nbddp._storage.stored_tensors import StoredTensor
from nbddp._transfer import object_file
from nbddp._transfer.table.paths import Unsendable

SCRIPT, _REQUIREMENTS, _LISTING = "train.py", "requirements.txt", ".nbddp-export.json"
# The trained values of a model on the meta device lie in a folder that goes when the kernel ends.
_EMBEDDERS: dict[type, Any] = {StoredTensor: embedded_tensors.embed}


def check_folder(folder: Path, *, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. An export needs a folder.")
    if folder.exists() and any(folder.iterdir()) and not overwrite:
        raise FileExistsError(
            f"{folder} exists already. Replace its script by overwrite=True, or choose another folder."
        )


def write(subject: Subject, folder: Path, cleanup: contextlib.ExitStack) -> list[str]:
    """Gives the notes for the user."""
    script = Script(subject, job_modules.files_on_disk, cleanup)
    contents, text = script.contents, script.head + script.call.text()
    if problems := list(dict.fromkeys(contents.problems)):
        raise ValueError("\n".join(["This cannot be exported, and nothing was written.", *problems]))
    try:
        compile(text, SCRIPT, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise ValueError(
            f"This cannot be exported: in a script, `{(error.text or '').strip()}` fails: {error.msg}."
        ) from None
    weights = named_files.weights(tree := ast.parse(text), contents)
    taken_along = [file for each in weights for file in named_files.files_in(each)]
    with _draft_of(folder, [*taken_along, *map(Path, user_modules.files().values())]) as draft:
        for each in taken_along:
            _copy(each, each, draft, folder)
        imports, environment = _store_objects(subject, script, draft / sequencing.OBJECTS)
        modules = job_modules.imported_by(
            [*script.modules.files, *script.modules.installed, *imports], job_modules.files_on_disk
        )
        for name, file in modules.files.items():
            target = Path(composing.OWN_MODULES if "train" in script.modules.files else "", *name.split("."))
            target = target / "__init__.py" if Path(file).name == "__init__.py" else target.with_suffix(".py")
            if Path(file).resolve() == (folder / SCRIPT).resolve() or target == Path(SCRIPT):
                raise ValueError(f"The script would replace your own {file}. Choose another folder, or rename that.")
            _copy(Path(file), target, draft, folder)
        pins = [f"# Python {platform.python_version()}", *job_modules.requirements(modules.installed)]
        (draft / _REQUIREMENTS).write_text("\n".join(pins) + "\n")
        (draft / SCRIPT).write_text(_with_style_allowed(text, script), encoding="utf-8")
    notes = list(dict.fromkeys(contents.notes))
    if needed := sorted({*script.environment, *environment}):
        notes.append(
            f"The values of {', '.join(needed)} are not written. Set these environment variables for the script."
        )
    if credentials.without(script.head) != script.head:
        notes.append(
            f"{SCRIPT} has something that looks like a credential, typed into the code. Remove it before you share it."
        )
    if paths := named_files.others(tree, [*weights, Path(sequencing.OBJECTS)])[:5]:
        notes.append(f"The job names {', '.join(paths)} in the notebook's folder. Data is not copied: take it along.")
    return notes


def _copy(file: Path, target: Path, draft: Path, folder: Path) -> None:
    if file.exists() and file.resolve() != (folder / target).resolve():
        (draft / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, draft / target)


def _store_objects(subject: Subject, script: Script, path: Path) -> tuple[list[str], list[str]]:
    """Gives the modules and the environment variables that loading needs."""
    contents, table = script.contents, subject.table
    if not script.loads:
        return [], []
    secrets = {**describing.secrets_in(contents), **contents.secrets, **credentials.in_environment()}
    writer = object_file.Writer(table, path, _EMBEDDERS)
    with writer:
        for items, names in script.loads:
            by_id = {
                key: names[item]
                for key, item in contents.by_id.items()
                if item in names and item.form is not Form.STORED and item.form is not Form.IMPORT
            }
            by_id.update(
                {key: f"{names[item]}.{inner}" for key, (item, inner) in contents.members.items() if item in names}
            )
            closures = {key: (names[item], place) for key, (item, place) in contents.closures.items() if item in names}
            try:
                writer.add_part([each.value for each in items], object_file.InTheScript(by_id, closures, secrets))
            except Unsendable as error:
                sending.refuse_unsendable(table, {each.name: each.value for each in items}, [error.entry])
        writer.finish()
        return list(writer.imports), list(writer.environment)


def _with_style_allowed(text: str, script: Script) -> str:
    """The user's code stays as it was typed. If ruff is installed, a line turns off the rules that it breaks."""
    if importlib.util.find_spec("ruff") is None:
        return text
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--output-format=json",
        "--exit-zero",
        "-",
    ]
    typed: set[int] = set()
    for block in script.blocks:
        if block.kind in ("definition", "constant") and (start := text.find(f"\n{block.text}\n")) >= 0:
            first = text.count("\n", 0, start) + 2
            typed.update(range(first, first + block.text.count("\n") + 1))
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, subprocess.SubprocessError):
        found = json.loads(
            subprocess.run(command, input=text.encode(), capture_output=True, timeout=30, check=True).stdout
        )
        rules = {each["code"] for each in found if each["location"]["row"] in typed} - {
            "F821",
            "F823",
        }  # those are bugs
        if rules:
            return f"# ruff: noqa: {', '.join(sorted(rules))}\n{text}"
    return text


@contextlib.contextmanager
def _draft_of(folder: Path, in_use: list[Path]) -> Iterator[Path]:
    """A folder whose files go into `folder` at the end, in place of an earlier export's.

    Any others there stay. So do those `in_use`, as when the notebook has moved into an exported folder.
    """
    kept = {each.resolve() for each in in_use}
    nearest = next(each for each in (folder, *folder.parents) if each.is_dir())
    (draft := nearest / f"{files.UNFINISHED}{uuid.uuid4().hex}").mkdir()
    try:
        yield draft
        written = sorted(each.relative_to(draft).as_posix() for each in draft.rglob("*") if each.is_file())
        (draft / _LISTING).write_text(json.dumps({"files": written}))
        for name in set(map(str, files.read_json(folder / _LISTING).get("files", ()))).difference(written):
            if (old := (folder / name).resolve()).is_relative_to(folder.resolve()) and old not in kept:
                (folder / name).unlink(missing_ok=True)
        for name in (_LISTING, *written):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft / name, folder / name)
    except OSError as error:
        if files.is_disk_full(error):
            raise OSError(error.errno, f"The disk is full, so {folder} was not written. Free some space.") from None
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
