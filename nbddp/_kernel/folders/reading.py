"""Reads a run's files. It runs no code from them."""

from __future__ import annotations

import codecs
import contextlib
import copy
import platform
import time
from pathlib import Path
from typing import Any

from nbddp._cluster import machine, whereabouts
from nbddp._protocol.messages import StepTime
from nbddp._run.description import Description
from nbddp._run.result import Lost, Result
from nbddp._run.status import State, Status
from nbddp._storage import checkpoint_files, files, records
from nbddp._storage.checkpoint_files import OWN_KEY
from nbddp._storage.folder import Folder, RunFolder
from nbddp._supervisor.watching import registry

Facts = dict[str, Any]  # of run.json or sweep.json

_MOST_RANKS = 100_000
_STATES: dict[object, State] = {"finished": "finished", "stopped": "stopped"}


def facts_of(folder: Folder) -> tuple[Facts, bool]:
    """The facts of a run or a sweep, and whether it is live."""
    is_locked = folder.is_in_use()  # first, since a run writes its end and then lets go
    if (facts := folder.info()) is None:
        raise FileNotFoundError(f"There is no {folder.kind} in {folder.path}. Give the run_dir of a launch.")
    if (
        not isinstance(facts.get("title"), str)
        or facts.get("ranks", 0) not in range(_MOST_RANKS)
        or "status" not in facts
    ):
        raise ValueError(f"{folder.info_file} is damaged.")
    if is_locked or facts["status"] != "running":
        return facts, is_locked
    if (standing := whereabouts.standing(folder.path, facts)) is not None:
        if standing.state == "running":
            return {**facts, "waits_for": standing.text}, True
        facts = folder.info() or facts  # it may have ended since
        is_over = facts["status"] != "running"
        return facts if is_over else {**facts, "status": standing.state, "outcome": standing.text}, False
    with contextlib.suppress(OSError):  # its file system may have no locks
        if (registry.facts_of(facts.get("id")) or {}).get("folder") == str(folder.path):
            return facts, True
    return folder.info() or facts, folder.is_in_use()


def unreadable(facts: Facts, error: Exception) -> Facts:
    """The last that were read, as those of a failure."""
    return {**facts, "status": "failed", "outcome": f"It cannot be followed: {error}"}


def describe(folder: RunFolder, facts: Facts, *, is_live: bool) -> tuple[Description, Status]:
    size = max([facts.get("ranks", 0), *(rank + 1 for rank in folder.logged_ranks())])
    status = Status(size, facts.get("seed", 0))
    status.set_folder(folder)
    began = facts.get("started") or folder.info_file.stat().st_mtime - facts.get("seconds", 0.0)
    status.started -= time.time() - began
    if is_live:
        status.enter("running")
    else:
        end(status, facts)
    return Description(facts["title"], facts.get("where", f"{size} ranks"), size, in_background=is_live), status


def go_live(status: Status, run_id: str, age: float) -> None:
    """For a run that was opened by its id, until it has answered."""
    status.run_id = run_id
    status.started -= age
    status.enter("running")


def begin(status: Status, facts: Facts) -> Description:
    """For a run that was opened before it had ranks."""
    assert status.folder is not None
    description, started = describe(status.folder, facts, is_live=True)
    status.ranks, status.seed = started.ranks, started.seed
    return description


def ending(facts: Facts) -> tuple[State, str]:
    """The state and the outcome of a run or a sweep that is not live."""
    if facts["status"] != "running" and (facts.get("ranks", 1) or "outcome" in facts):  # no ranks until it starts
        return _STATES.get(facts["status"], "failed"), str(facts.get("outcome", ""))
    is_rebooted = facts.get("host") == platform.node() and facts.get("boot") != machine.boot_id()
    who = "supervising process" if facts.get("detached") else "kernel or script"
    why = "The machine was restarted" if is_rebooted else f"Its {who} was killed"
    return "failed", f"{why} before it had ended. Launch it again with resume=True, to go on from what it had saved."


def end(status: Status, facts: Facts) -> None:
    status.end(*ending(facts))
    status.ended = status.started + facts.get("seconds", 0.0)


def relocate(status: Status, path: Path) -> None:
    """Go on reading in the place that the folder has moved to."""
    status.set_folder(RunFolder(path))


def is_long(folder: RunFolder) -> bool:
    """Whether its metrics take over a tenth of a second to read."""
    return folder.metrics.exists() and folder.metrics.stat().st_size > 2 << 20


class Tail:
    """Adds to a status what is new in the metrics and the logs."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._metrics_read = 0
        self._logs: dict[int, tuple[int, codecs.IncrementalDecoder]] = {}

    def skip(self) -> None:
        """Pass over what the files have now."""
        folder = self._status.folder
        assert folder is not None
        self._metrics_read = folder.metrics.stat().st_size if folder.metrics.exists() else 0
        for rank in folder.logged_ranks():
            self._logs[rank] = folder.log(rank).stat().st_size, codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> None:
        status, folder = self._status, self._status.folder
        assert folder is not None
        with contextlib.suppress(FileNotFoundError), open(folder.metrics, "rb") as file:
            file.seek(self._metrics_read)
            status.metrics._read(records.read_on(file))
            self._metrics_read = file.tell()
        status.images._read(folder.path)
        for rank in folder.logged_ranks():
            offset, decoder = self._logs.get(rank) or (0, codecs.getincrementaldecoder("utf-8")("replace"))
            with contextlib.suppress(FileNotFoundError), open(folder.log(rank), "rb") as file:
                file.seek(offset)
                if text := decoder.decode(file.read()):
                    status.add_output(rank, text)
                self._logs[rank] = file.tell(), decoder


def summary(folder: RunFolder, facts: Facts) -> dict[str, Any]:
    return files.read_json(folder.result.summary) if facts.get("result", {}).get("summary") else {}


def read_ended(status: Status, facts: Facts) -> None:
    assert status.folder is not None
    Tail(status).read()
    for view, times in zip(status.ranks, summary(status.folder, facts).get("step_times", ()), strict=False):
        view.step_times = tuple(StepTime(*each) for each in times)


def states(folder: RunFolder, facts: Facts) -> Result:
    """The states that the run stored or, if it stored no model, those of its last checkpoint."""
    stored = (facts.get("earlier_result") or facts.get("result") or {}).get("states")
    if stored is True:
        content = checkpoint_files.load(folder.result.states, thoroughly=True, checks_pieces=False)
        if not content[OWN_KEY]["models"]:  # as when a resumed run had nothing left to do
            content = {**content, **(_checkpoint_with_models(folder) or {})}
    elif stored is not None and facts["status"] != "failed" and not facts.get("unstored"):
        return Result(weights=Lost(str(stored)))
    elif (checkpoint := _checkpoint_with_models(folder)) is not None:
        content = checkpoint
    else:
        return Result(weights=Lost(str(stored or "it saved no checkpoint with a model in it")))
    own = checkpoint_files.hold_pieces(content).pop(OWN_KEY)
    weights = {name: content.pop(name) for name in own["models"]}
    return Result(weights=weights, others=content, trained=own.get("trained", []), left_out=own.get("left_out", {}))


def _checkpoint_with_models(folder: RunFolder) -> dict[str, Any] | None:
    content = folder.checkpoints.fetch("last", checks_pieces=False)
    return copy.deepcopy(content) if content is not None and content[OWN_KEY]["models"] else None


def value(folder: RunFolder, facts: Facts, rank: int) -> Any:
    stored = facts.get("result", {}).get("values", {}).get(str(rank))
    if stored is not True:
        return None if stored is None else Lost(str(stored), "stored")
    try:
        return folder.result.load_value(rank)
    except (AttributeError, ImportError) as error:
        return Lost(f"{error}. Define or install that here, and read the value again", "loaded")
    except Exception as error:
        return Lost(str(error), "loaded")
