"""Each kind of tracker behind the same methods. All of this runs in the tracker's own thread."""

from __future__ import annotations

import importlib
import os
import threading
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nbddp._compat import internals
from nbddp._run.images import LoggedImage
from nbddp._supervisor.trackers.means import Point
from nbddp._supervisor.trackers.targets import Target, takes_the_run

_EVENTS = "tensorboard"  # in the run's folder
_opening = threading.Lock()  # `wandb.init` is not for two threads at once, nor are its first imports
_wandb_ids: set[str] = set()  # of the runs that nbddp has open


class Place(NamedTuple):
    """Where a job's tracker runs go."""

    name: str
    run_dir: Path | None  # there is one if a target is given by name
    is_apart: bool  # the notebook's writer or wandb run only says beside what to open another
    params: Callable[[], Mapping[str, Any]]  # a trial's; those of a study grow as it runs
    has_failed: Callable[[], bool]


class Sink:
    def values(self, point: Point) -> None: ...

    def image(self, image: LoggedImage) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None:
        """What the notebook opened stays open."""


def open_sink(target: Target, place: Place, turn: threading.Lock) -> Sink:
    """`turn` is the same for all jobs that share the target."""
    if target.kind == "callable":
        return _Function(target.given, place.name, turn)
    if target.kind == "tensorboard":
        return _TensorBoard(target.given, place)
    with _opening:
        return _Wandb(target.given, place)


def clear(run_dir: Path) -> None:
    """Or the curves of a run that is overwritten would mix with the new one's."""
    for path in (run_dir / _EVENTS).glob("events.out.tfevents.*"):
        path.unlink(missing_ok=True)


class _Function(Sink):
    def __init__(self, function: Any, name: str, turn: threading.Lock) -> None:
        self._function, self._turn = function, turn
        self._named = {"run": name} if takes_the_run(function) else {}

    def values(self, point: Point) -> None:
        with self._turn:
            self._function(dict(point.values), point.step, **self._named)


class _TensorBoard(Sink):
    def __init__(self, writer: Any, place: Place) -> None:
        self._is_own = writer is None or place.is_apart
        if writer is None:
            assert place.run_dir is not None
            writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter(str(place.run_dir / _EVENTS))
        elif place.is_apart:
            parent = getattr(writer, "log_dir", None) or writer.logdir  # as tensorboardX calls it
            writer = type(writer)(os.path.join(parent, place.name.replace(os.sep, "_")))
        self._writer = writer

    def values(self, point: Point) -> None:
        for name, value in point.values.items():
            self._writer.add_scalar(name, value, point.step, walltime=point.time)

    def image(self, image: LoggedImage) -> None:
        pixels = image.open()
        array = importlib.import_module("numpy").array(pixels.convert("RGB") if pixels.mode == "L" else pixels)
        self._writer.add_image(image.name, array, image.step, dataformats="HWC")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._is_own:
            self._writer.close()


class _Wandb(Sink):
    """wandb drops what is logged before its last step. So it counts by itself, and each name gets its own axis."""

    def __init__(self, run: Any, place: Place) -> None:
        self._wandb = importlib.import_module("wandb")
        self._place, self._is_own = place, run is None or place.is_apart
        self._run = self._open(beside=run) if self._is_own else run
        self._config: dict[str, Any] = {}
        self._named: set[str] = set()

    def _open(self, beside: Any) -> Any:
        wandb, library = self._wandb, self._wandb.setup()
        where: dict[str, Any] = {"dir": self._place.run_dir}
        if beside is not None:
            where = {"project": beside.project, "entity": beside.entity or None, "mode": beside.settings.mode}
            where.update(group=beside.group or beside.name or beside.id, dir=beside.settings.root_dir)
        # WANDB_RUN_ID names one run. A trial is never that one, and nor is a job that finds it open.
        named = os.environ.get("WANDB_RUN_ID") or library.settings.run_id
        if named and (self._place.is_apart or named in _wandb_ids or named == getattr(wandb.run, "id", None)):
            where.update(id=f"{named}-{uuid.uuid4().hex[:8]}", resume="allow")
        # The kernel's output is not this run's, and a run that the notebook has open must stay so.
        settings = wandb.Settings(console="off", silent=True)
        run = wandb.init(name=self._place.name, reinit="create_new", settings=settings, **where)
        _wandb_ids.add(run.id)
        # The user's own `wandb.init()` finishes every run in this list, or in a script returns the latest.
        internals.find(library, "remove_active_run", id)(run)
        return run

    def _log(self, values: dict[str, Any], step: int) -> None:
        for name in values.keys() - self._named:
            self._named.add(name)
            if "*" not in name:  # which wandb would take for a pattern
                self._run.define_metric(f"step/{name}", hidden=True)
                self._run.define_metric(name, step_metric=f"step/{name}")
        self._run.log({**{f"step/{name}": step for name in values}, **values})

    def values(self, point: Point) -> None:
        self._log(point.values, point.step)

    def image(self, image: LoggedImage) -> None:
        self._log({image.name: self._wandb.Image(image.open(), caption=f"step {image.step}")}, image.step)

    def flush(self) -> None:
        if self._is_own and (params := dict(self._place.params())) != self._config:
            self._config = params
            self._run.config.update(params, allow_val_change=True)

    def close(self) -> None:
        if self._is_own:
            _wandb_ids.discard(self._run.id)
            self._run.finish(exit_code=int(self._place.has_failed()))
