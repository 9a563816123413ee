"""What a run was made from: its code, its values, and its surroundings. It is stored as text and JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbddp._storage import files

SOURCE, FACTS = "source.py", "source.json"
_WIDTH = 100
_GIT_WAIT = 10  # seconds


class Call(NamedTuple):
    """The statement that ends a script, of which each part is source."""

    launcher: str
    function: str
    args: list[str]
    kwargs: dict[str, str]
    options: dict[str, str]
    modes: list[str]  # of a `with` around it

    def text(self) -> str:
        parts = [self.function]
        if self.launcher.endswith("parallel_map"):
            parts += self.args
        elif self.args:
            parts.append(f"args=({', '.join(self.args)}{',' if len(self.args) == 1 else ''})")
        if self.kwargs:
            parts.append(f"kwargs={{{', '.join(f'{json.dumps(name)}: {each}' for name, each in self.kwargs.items())}}}")
        parts += (f"{name}={each}" for name, each in self.options.items())
        text = f"{self.launcher}({', '.join(parts)})"
        if len(text) > _WIDTH - 8 or "\n" in text:
            text = "\n".join([f"{self.launcher}(", *(_indented(f"{each},") for each in parts), ")"])
        if self.modes:
            text = f"with {', '.join(self.modes)}:\n{_indented(text)}"
        return f'\n\nif __name__ == "__main__":\n{_indented(text)}\n'


def _indented(text: str) -> str:
    return "    " + text.replace("\n", "\n    ")


@dataclass
class Provenance:
    source: str = ""
    why_none: str = ""  # if there is no source
    arguments: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)  # the scalars that it reads, also in configurations
    definitions: dict[str, str] = field(default_factory=dict)  # the text of each part of the code, by its name
    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)  # their versions
    git: dict[str, Any] | None = None  # "commit" and "clean". Empty outside a repository, and None until it is asked

    @property
    def is_taken(self) -> bool:
        return bool(self.source or self.why_none)

    def with_git(self, folder: str) -> Provenance:
        return self if self.git is not None else dataclasses.replace(self, git=_ask_git(folder))

    def write(self, folder: Path) -> None:
        """What an earlier cell or the run before a resume had is kept under a number, if it differs."""
        facts = {name: value for name, value in vars(self).items() if name != "source"}
        earlier, own = read(folder), _files_with(folder / FACTS)
        if own and (earlier.source, earlier.variables) != (self.source, self.variables):
            number = next(each for each in itertools.count(1) if not any(folder.glob(f"source-{each}.*")))
            for path in own:
                os.replace(path, path.with_stem(f"source-{number}"))
        texts = {FACTS: json.dumps(facts, indent=1), SOURCE: self.source}
        if folder / SOURCE not in own and (folder / SOURCE).exists():  # it is the user's
            texts = {FACTS: json.dumps(vars(self), indent=1)}
        for name, text in texts.items():
            with files.atomically(folder / name) as file:
                file.write(text.encode(errors="backslashreplace"))


@dataclass
class SweepProvenance:
    """What all trials share, and the few things in which they differ."""

    common: Provenance = field(default_factory=Provenance)  # whose source lacks its last statement
    call: Call | None = None
    keywords: list[dict[str, str]] = field(default_factory=list)  # of each trial, as source
    arguments: list[dict[str, Any]] = field(default_factory=list)

    def of_trial(self, index: int) -> Provenance:
        if self.call is None:
            return self.common
        keywords, arguments = (each[index] if index < len(each) else {} for each in (self.keywords, self.arguments))
        source = self.common.source + self.call._replace(kwargs=keywords).text()
        return dataclasses.replace(self.common, source=source, arguments=arguments)


def own_files(folder: Path) -> list[Path]:
    numbered = (each for each in folder.glob("source-*.json") if each.stem[7:].isdecimal())
    return [path for facts in (folder / FACTS, *numbered) for path in _files_with(facts)]


def _files_with(facts: Path) -> list[Path]:
    """Where the user has a source.py of their own, the text is among the facts."""
    if not facts.exists():
        return []
    text = facts.with_suffix(".py")
    return [text, facts] if text.exists() and "source" not in files.read_json(facts) else [facts]


def read(folder: Path) -> Provenance:
    facts, blank = files.read_json(folder / FACTS), Provenance(git={})
    if not facts:
        return Provenance(why_none="an earlier nbddp wrote its folder, or a script that only calls the helpers", git={})
    known: dict[str, Any] = {name: each for name, each in facts.items() if type(each) is type(vars(blank).get(name))}
    try:
        if "source" not in known:
            known["source"] = (folder / SOURCE).read_bytes().decode(errors="replace")
    except OSError as error:
        known["why_none"] = f"its {SOURCE} cannot be read ({error.strerror})"
    return dataclasses.replace(blank, **known)


def _ask_git(folder: str) -> dict[str, Any]:
    """Untracked files count only if they are code, since a run's own folder is one."""
    if not any((each / ".git").exists() for each in (Path(folder), *Path(folder).parents)):
        return {}
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=normal", "-z"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_WAIT, check=True
        )
        lines = done.stdout.decode(errors="replace").split("\0")
        commit = next((each.split()[-1] for each in lines if each.startswith("# branch.oid")), "(initial)")
        changes = (each for each in lines if each[:1] in ("1", "2", "u") or each.endswith((".py", ".ipynb")))
        is_clean = not any(not each.startswith("#") for each in changes)
        return {"commit": None if commit == "(initial)" else commit, "clean": is_clean}
    return {}
