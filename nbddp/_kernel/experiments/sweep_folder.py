"""Takes a sweep's folder, matches its trials with those that are there, and lays them out."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nbddp._cluster import machine, whereabouts
from nbddp._kernel.experiments import grid
from nbddp._kernel.experiments.identity import former_keys
from nbddp._kernel.experiments.identity.content import hashed
from nbddp._kernel.experiments.identity.digester import Digester
from nbddp._kernel.folders import reading
from nbddp._security import credentials
from nbddp._storage import files, returned_numbers
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._storage.result_files import UNWRITTEN
from nbddp._supervisor.plan import FolderOptions

Facts = dict[str, Any]  # of sweep.json, or of a trial in it

_FUNCTION, _PYTHON = "(function)", "(python)"  # among the definitions


class Layout:
    folder: SweepFolder  # from `take` on

    def __init__(
        self,
        title: str,
        fn: Any,
        listed: list[dict[str, Any]] | None,
        count: int,
        *,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        """`listed` has each trial's values, and is None for a study."""
        self._goal = {"metric": metric, "mode": mode}
        self.notes: list[str] = []
        self.digests: list[dict[str, str]] = []  # of each trial's values
        self._title, self._fn, self._listed, self._count = title, fn, listed, count
        self._trials: list[Facts] = []
        self._others: list[Facts] = []
        self._code: dict[str, dict[str, str]] = {}  # the sets of definitions that trials reach, each under its digest

    def take(
        self, asked: FolderOptions, seed: int | None, cleanup: contextlib.ExitStack, *, allow_code_change: bool
    ) -> int | None:
        """Take the folder, or raise having changed nothing. Gives the seed of the sweep that is resumed."""
        self._identify()
        self.folder = SweepFolder.new(os.getcwd(), self._title) if asked.run_dir is None else SweepFolder(asked.run_dir)
        cleanup.callback(self.folder.close)
        self.folder.acquire()
        earlier = self.folder.info() or {}
        whereabouts.check_is_free(self.folder.path, earlier, resumes=bool(asked.resume))
        if earlier and not (asked.resume or asked.overwrite):
            raise FileExistsError(
                f"{self.folder.path} already holds a sweep. Go on with it by resume=True, replace it by "
                "overwrite=True, or choose another run_dir."
            )
        if asked.overwrite:
            for trial in _all_of(earlier):
                _remove(self._folder_of(trial))
            earlier = {}
        matches = self._match(earlier)
        if not allow_code_change:
            self._refuse_changes(earlier, matches, seed)
        if not any(self._goal.values()):
            self._goal = {name: earlier.get(name) for name in self._goal}
        used = {trial["code"] for trial in self._others if "code" in trial}
        self._code.update({version: each for version, each in earlier.get("code", {}).items() if version in used})
        return earlier.get("seed")

    def _identify(self) -> None:
        """Give each trial its key and its code."""
        digester, seen, texts = Digester(), Counter[str](), _Texts()
        function, versions = digester.of_function(self._fn), dict[object, str]()
        for index, values in enumerate(self._listed or [{}] * self._count):
            contents = {name: digester.of_value(value) for name, value in values.items()}
            self.digests.append({name: each.digest for name, each in contents.items()})
            reaches = frozenset().union(*(each.reaches for each in contents.values()))
            if reaches not in versions:
                definitions = digester.definitions(function.reaches | reaches)
                definitions.update({_FUNCTION: function.digest, _PYTHON: sys.implementation.cache_tag})
                versions[reaches] = hashed(definitions)
                self._code[versions[reaches]] = definitions
            seen[digest := hashed(sorted(self.digests[-1].items()))] += 1
            key = f"study-{index}" if self._listed is None else f"{digest}-{seen[digest]}"
            params = {name: texts.of(name, each, contents[name].digest) for name, each in values.items()}
            self._trials.append(
                {"key": key, "folder": None, "params": params, "kept": False, "code": versions[reaches]}
            )

    def _match(self, earlier: Facts) -> list[tuple[Facts, Facts]]:
        """Give each trial its folder. Gives those that have a result or a checkpoint there, each with what it was."""
        known = {each["key"]: each for each in _all_of(earlier)}
        former = [trial["key"] for trial in self._trials]
        if self._listed is not None and any("code" not in each for each in known.values()):
            former = former_keys.keys(self._listed)
        taken = {each["folder"] for each in known.values()}.union(os.listdir(self.folder.path))
        names = (name for number in itertools.count() if (name := f"trial-{number:03}") not in taken)
        matches = []
        for trial, former_key in zip(self._trials, former, strict=True):
            if (before := known.pop(trial["key"], None) or known.pop(former_key, None)) is None:
                trial["folder"] = next(names)
                continue
            folder = self._folder_of(before)
            trial.update(folder=folder.path.name, kept=_is_done(folder))
            if trial["kept"] or (self._listed is not None and folder.checkpoints.last.exists()):
                matches.append((trial, before))
        self._others = list(known.values())
        return matches

    def _refuse_changes(self, earlier: Facts, matches: list[tuple[Facts, Facts]], seed: int | None) -> None:
        changed: dict[str, None] = {}
        pairs = Counter((trial["code"], before.get("code")) for trial, before in matches)
        is_reseeded, affected = seed not in (None, earlier.get("seed")), 0
        for (version, former), count in pairs.items():
            now, then = self._code[version], earlier.get("code", {}).get(former, {})
            names = [name for name in now if then.get(name, now[name]) != now[name]]
            changed.update(dict.fromkeys(names))
            affected += count if names or is_reseeded else 0
            if not then:
                self.notes = [
                    "An earlier nbddp wrote this sweep, and did not record its code. So its finished trials are "
                    "kept on trust. If the code has changed since, use overwrite=True."
                ]
        if affected:
            what = [*self._in_words(changed), *(["the seed"] if is_reseeded else [])]
            raise ValueError(
                f"{self.folder.path} has results or checkpoints of {affected} of these trials, but this has changed "
                f"since: {', '.join(what[:8])}{' and more' if len(what) > 8 else ''}. Nothing was run. Start over "
                "with overwrite=True in place of resume=True, choose another run_dir, or keep those trials as they "
                "are with allow_code_change=True."
            )

    def _in_words(self, changed: Iterable[str]) -> list[str]:
        if _PYTHON in changed:
            return ["Python's version, across which code cannot be compared"]
        return list(dict.fromkeys(self._title if name == _FUNCTION else name for name in sorted(changed)))

    def _folder_of(self, trial: Facts) -> RunFolder:
        return RunFolder(self.folder.path / os.path.basename(trial["folder"]))

    def write(self, **more: Any) -> Facts:
        """Write sweep.json, and give its content."""
        facts = {"id": uuid.uuid4().hex, "status": "running", "started": time.time(), "title": self._title, **more}
        facts.update(host=platform.node(), boot=machine.boot_id(), **self._goal)
        facts.update(trials=self._trials, others=self._others, code=self._code)
        self.folder.reserve(facts)
        try:
            self.folder.write_info(facts)
        except OSError:
            self.folder.free_reserve()
            raise
        for trial in self._trials:
            if trial["kept"] and facts["metric"] is not None:
                _list_the_score(self._folder_of(trial), facts["metric"])
        return facts


class _Texts:
    """The values as JSON has them. Objects that differ but read alike, such as lambdas, are numbered."""

    def __init__(self) -> None:
        self._digests: dict[tuple[str, str], dict[str, int]] = {}  # by name and text, each with its number

    def of(self, name: str, value: Any, digest: str) -> Any:
        if credentials.is_credential(name, value) or (type(value) is str and value in credentials.in_environment()):
            value = credentials.LEFT_OUT
        text = grid.for_json(value)
        if isinstance(value, str) or not isinstance(text, str):
            return text
        known = self._digests.setdefault((name, text), {})
        number = known.setdefault(digest, len(known) + 1)
        return text if number == 1 else f"{text} #{number}"


def _list_the_score(trial: RunFolder, metric: str) -> None:
    """A trial that is kept may have returned a metric that nobody had asked for, and that its run.json lacks."""
    facts = files.read_json(trial.info_file)
    listed = facts.get("value")
    is_listed = metric in listed if isinstance(listed, dict) else listed is not None
    if not is_listed and metric not in reading.summary(trial, facts).get("last", {}):
        value = reading.value(trial, facts, 0)
        if isinstance(value, dict) and metric in value:
            with contextlib.suppress(OSError):
                trial.write_info({**facts, "value": returned_numbers.in_dict(value, metric)})


def _all_of(facts: Facts) -> list[Facts]:
    return [*facts.get("trials", ()), *facts.get("others", ())]


def _is_done(trial: RunFolder) -> bool:
    """Whether a trial was pruned, or has finished and has its result on the disk."""
    facts = files.read_json(trial.info_file)
    if facts.get("pruned"):
        return True
    if facts.get("status") != "finished" or "result" not in facts:
        return False
    parts = {trial.result.value(int(rank)): each for rank, each in facts["result"].get("values", {}).items()}
    parts[trial.result.states] = facts["result"].get("states")
    return not any(UNWRITTEN in str(stored) for stored in parts.values()) and all(
        path.exists() for path, stored in parts.items() if stored is True
    )


def _remove(trial: RunFolder) -> None:
    """Remove the files that nbddp wrote, and the folders that are then empty."""
    if trial.info_file.exists():
        trial.clear()
        trial.remove_own_traces()
