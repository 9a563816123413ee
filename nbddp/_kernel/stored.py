"""A run as its folder has it."""

from __future__ import annotations

import copy
import os

from nbddp._run.run import Lost, Run, RunState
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
    state = RunState(info["title"], info.get("where", f"{size} ranks"), size, info["seed"], None, folder=folder)
    state.metrics._read(records.read(folder.metrics))
    for rank in folder.logged_ranks():
        state.output[rank] = [folder.log(rank).read_bytes().decode(errors="replace")]
    state.end("running" if folder.is_in_use() else "failed" if info["status"] == "running" else info["status"])
    state.ended = state.started + info.get("seconds", 0.0)

    def load_weights() -> None:
        content = folder.checkpoints.fetch("last")
        models = (
            {} if content is None else {name: content[name] for name in content[checkpoint_files.OWN_KEY]["models"]}
        )
        state.weights = copy.deepcopy(models) if models else Lost("it saved no checkpoint with a model in it")
        state.load_weights = None

    state.load_weights = load_weights
    return Run(state)
