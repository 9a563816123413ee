"""Takes a sweep's folder, and lays out its trials there."""

from __future__ import annotations

import contextlib
import itertools
import os
import platform
import time
import uuid
from typing import Any

from nbddp._cluster import machine
from nbddp._storage import files
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._supervisor.plan import FolderOptions


def take(asked: FolderOptions, title: str) -> tuple[SweepFolder, dict[str, Any]]:
    """And the facts of the sweep that is resumed. If it raises, it has changed nothing."""
    folder = SweepFolder.new(os.getcwd(), title) if asked.run_dir is None else SweepFolder(asked.run_dir)
    with contextlib.ExitStack() as on_error:
        on_error.callback(folder.close)
        folder.acquire()
        earlier = folder.info() or {}
        if earlier and not (asked.resume or asked.overwrite):
            raise FileExistsError(
                f"{folder.path} already holds a sweep. Go on with it by resume=True, replace it by overwrite=True, "
                "or choose another run_dir."
            )
        for trial in _all_of(earlier) if asked.overwrite else ():
            _remove(RunFolder(folder.path / os.path.basename(trial["folder"])))
        on_error.pop_all()
    return folder, {} if asked.overwrite else earlier


def _all_of(facts: dict[str, Any]) -> list[dict[str, Any]]:
    return [*facts.get("trials", ()), *facts.get("others", ())]


def _remove(trial: RunFolder) -> None:
    """The files that nbddp wrote, and the folders that are then empty."""
    if trial.info_file.exists():
        trial.clear()
        trial.remove_own_traces()


def lay_out(
    folder: SweepFolder, earlier: dict[str, Any], keys: list[str], params: list[dict[str, Any]], **more: Any
) -> dict[str, Any]:
    """Write sweep.json, and give its content. A trial that was there keeps its folder."""
    known = {each["key"]: each for each in _all_of(earlier)}
    taken = {each["folder"] for each in known.values()}.union(os.listdir(folder.path))
    names = (name for number in itertools.count() if (name := f"trial-{number:03}") not in taken)
    trials = []
    for key, values in zip(keys, params, strict=True):
        name = os.path.basename(known.pop(key)["folder"]) if key in known else next(names)
        before = files.read_json(folder.path / name / "run.json")
        is_done = before.get("status") == "finished" or before.get("pruned", False)
        trials.append({"key": key, "folder": name, "params": values, "kept": is_done})
    facts = {"id": uuid.uuid4().hex, "status": "running", "started": time.time(), **more}
    facts.update(host=platform.node(), boot=machine.boot_id(), trials=trials, others=list(known.values()))
    folder.write_info(facts)
    return facts
