"""A run as its folder has it."""

from __future__ import annotations

import copy
import os

from nbddp._run.description import Description
from nbddp._run.job import Control, Job
from nbddp._run.result import Lost, Result
from nbddp._run.run import Run
from nbddp._run.status import Status
from nbddp._storage import checkpoint_files, records
from nbddp._storage.folder import RunFolder


def load_run(run_dir: str | os.PathLike[str]) -> Run:
    """Open a run's folder as a `Run`, also while it is going or after its kernel died.

    It has the status, the seed, the metrics, the output and the checkpoints, as they are now. `weights` are those of
    the last checkpoint. Return values are not stored.
    """
    if not isinstance(run_dir, (str, os.PathLike)):
        raise TypeError(f"load_run takes the path of a run's folder, not {run_dir!r}.")
    folder = RunFolder(run_dir)
    info = folder.info()
    if info is None:
        raise FileNotFoundError(f"There is no run in {folder.path}. Give the run_dir of a launch.")
    size = max([info["ranks"], *(rank + 1 for rank in folder.logged_ranks())])
    job = Job(Description(info["title"], info.get("where", f"{size} ranks"), size), Status(size, info["seed"]))
    job.status.set_folder(folder)
    job.status.metrics._read(records.read(folder.metrics))
    job.status.images._read(folder.path)
    for rank in folder.logged_ranks():
        job.status.add_output(rank, folder.log(rank).read_bytes().decode(errors="replace"))
    job.status.end("running" if folder.is_in_use() else "failed" if info["status"] == "running" else info["status"])
    job.status.ended = job.status.started + info.get("seconds", 0.0)
    job.control = _Stored(folder, job.result)
    return Run(job)


class _Stored(Control):
    def __init__(self, folder: RunFolder, result: Result) -> None:
        self._folder, self._result = folder, result

    def load_weights(self) -> None:
        if isinstance(self._result.weights, Lost):
            content = self._folder.checkpoints.fetch("last") or {checkpoint_files.OWN_KEY: {"models": ()}}
            models = {name: content[name] for name in content[checkpoint_files.OWN_KEY]["models"]}
            self._result.weights = copy.deepcopy(models) or Lost("it saved no checkpoint with a model in it")
