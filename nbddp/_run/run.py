"""The handle on one job."""

from __future__ import annotations

import contextlib
import copy
import time
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from nbddp._devices import copies
from nbddp._run import loading_into, places, tracebacks
from nbddp._run.images import Images
from nbddp._run.job import Job
from nbddp._run.metrics import Metrics
from nbddp._run.result import Lost, Result
from nbddp._run.speed import Speed
from nbddp._run.status import State, Status
from nbddp._storage import checkpoint_files, stored_tensors
from nbddp._storage.provenance import Provenance


class Stacks(dict[int, str]):
    """By rank. It prints as text."""

    def __repr__(self) -> str:
        return "".join(f"rank {rank}: {text}" for rank, text in self.items()).rstrip()


@dataclass(frozen=True)
class Checkpoints:
    """The paths of what `nbddp.save` wrote, each None until there is one."""

    last: Path | None = None
    best: Path | None = None

    @property
    def best_score(self) -> float | None:
        """The score that `best` was saved with."""
        facts = None if self.best is None else checkpoint_files.facts(self.best)
        return None if facts is None else facts["score"]

    def load(self, which: Literal["last", "best"] = "last") -> dict[str, Any]:
        """What `nbddp.save` was given, by name. The tensors of a large sharded or frozen model are read on use."""
        if which not in ("last", "best"):
            raise ValueError(f'which must be "last" or "best", not {which!r}.')
        if (path := getattr(self, which)) is None:
            raise FileNotFoundError(f"This run has no {which} checkpoint.")
        content = checkpoint_files.hold_pieces(checkpoint_files.load(path, thoroughly=True, checks_pieces=False))
        return {name: stored_tensors.on_use(each) for name, each in content.items() if name != checkpoint_files.OWN_KEY}


class Run:
    """One launch: what it returned, trained, logged and printed. `nbddp.last_run()` gives the latest.

    status, seed: how it ended, and the seed that repeats it.
    value, rank_values: what rank 0 returned, and what each rank did.
    weights, all_weights: the trained model's state dict, and those of all models that changed.
    metrics, checkpoints, output(rank): from `nbddp.log`, `nbddp.save` and `print`.
    load_into(model=model): load what it trained into other objects.
    run_dir, params, number: its folder, and its values and number in a sweep.
    source, provenance: the code that it ran, and its values and versions.
    wait(), stop(), stacks(): for a run in the background.
    """

    __module__ = "nbddp"

    def __init__(self, job: Job) -> None:
        self._job = job

    def _status(self, *, whole: bool = True) -> Status:
        return self._job.control.status(self._job, whole=whole)

    @property
    def status(self) -> State:
        """`"running"`, `"finished"`, `"stopped"` or `"failed"`."""
        return self._status(whole=False).state

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, or None if it has none."""
        return None if (folder := self._status(whole=False).folder) is None else folder.path

    @property
    def params(self) -> dict[str, Any]:
        """The values of a sweep's trial, and `{}` for any other run."""
        return dict(self._job.params)

    @property
    def number(self) -> int | None:
        """The number that a sweep's trial is shown by: the study's, or else its place among the trials. Or None."""
        return None if self._job.trial is None else self._job.trial.number

    @property
    def source(self) -> str:
        """The code that the job reached, as `nbddp.export` would have written it, without any credentials."""
        return self._provenance().source

    @property
    def provenance(self) -> dict[str, Any]:
        """Its `arguments`, the scalar `variables` that it read, the versions of `python` and `packages`, and `git`.

        `git` has the `commit`, and whether the tree was `clean`. It is empty unless the run has a folder.
        """
        found = self._provenance()
        facts = {name: copy.copy(getattr(found, name)) for name in ("arguments", "variables", "python", "packages")}
        return {**facts, "git": dict(found.git or {})}

    def _provenance(self) -> Provenance:
        if not (found := self._job.control.provenance(self._job)).source:
            raise RuntimeError(f"This run has no source: {found.why_none or 'it ended before its code was sent'}.")
        return found

    @property
    def seed(self) -> int:
        """The base seed. Pass it as `seed=` to repeat the run."""
        return self._job.status.seed

    @property
    def value(self) -> Any:
        """What rank 0 returned; None if it did not finish."""
        value = self._job.control.value(self._job, 0)
        if isinstance(value, Lost):
            raise RuntimeError(f"Rank 0's return value could not be {value.what}: {value.why}")
        return value

    @property
    def rank_values(self) -> list[Any]:
        """What each rank returned. A value that could not be sent is a marker that prints the reason."""
        return [self._job.control.value(self._job, rank) for rank in range(self._job.description.size)]

    @property
    def metrics(self) -> Metrics:
        """What `nbddp.log` recorded: `metrics["loss"]`, `metrics.steps("loss")`, `to_pandas()`, `plot()`."""
        return self._status().metrics

    @property
    def images(self) -> Images:
        """What `nbddp.log_image` recorded: `images["samples"]` is a sequence, each with its step."""
        return self._status().images

    @property
    def speed(self) -> Speed:
        """Where the time of a step goes: `.bottleneck`, `.slowest_rank` and `.shares`."""
        self._status()
        return Speed(self._job)

    @property
    def all_weights(self) -> dict[str, dict[str, Any]]:
        """The state dict of each model that changed, by name, on the CPU."""
        return _all_weights(self._states())

    def _states(self) -> Result:
        """Raises if it has no weights."""
        result = self._job.control.states(self._job)
        if isinstance(weights := result.weights, Lost):
            if self.status == "running":
                raise RuntimeError("The run is still going. Call run.wait() or run.stop() first.")
            raise RuntimeError(f"This run has no weights: {weights.why}.")
        for state in weights.values():
            # A cell's run shares what did not change with the notebook's model, which may be on a GPU.
            on_device = (key for key, value in state.items() if torch.is_tensor(value) and not value.is_cpu)
            state.update({key: copies.to_cpu(state[key]) for key in on_device})
        return result

    @property
    def weights(self) -> dict[str, Any]:
        """The trained model's state dict, on the CPU, with no `module.` or `_orig_mod.` in its keys.

        It is a snapshot: later changes to the notebook's model do not show in it. Of a large model that was sharded
        or has a frozen base on disk, each tensor is read when it is asked for.
        """
        return _trained_one(self._states())

    def peek(self) -> dict[str, Any]:
        """What `weights` would be now, taken between two optimizer steps of a run that goes on in the background.

        The notebook's objects stay as they are. Of several trained models it gives a state dict by name.
        """
        result = self._job.control.peek() or self._states()
        return _all_weights(result) if len(result.trained or _weights_in(result)) > 1 else _trained_one(result)

    def load_into(self, **objects: Any) -> None:
        """Load the run's states into these objects, all or none: `run.load_into(model=model, opt=opt)`.

        The names are those that the notebook had for them. A name that the run never used stands for its one
        trained model.
        """
        try:
            result = self._states()
            for name in objects.keys() - _weights_in(result).keys() - result.others.keys():
                if (why := result.left_out.get(name) or self._only_in_a_checkpoint(name)) is not None:
                    raise KeyError(f"This run's result lacks {name!r}: {why.rstrip('.')}. Nothing was loaded.")
            loading_into.load(objects, _weights_in(result), result.trained, result.others)
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise

    def _only_in_a_checkpoint(self, name: str) -> str | None:
        """Say so if the job saved another model than the trained one under this name."""
        with contextlib.suppress(OSError, ValueError):
            facts = self.checkpoints.last and checkpoint_files.facts(self.checkpoints.last)
            if facts and name in facts["models"] and facts.get("trained") and name not in facts["trained"]:
                return f"no optimizer stepped it. torch.load(run.checkpoints.last)[{name!r}] has it as it was saved"
        return None

    @property
    def checkpoints(self) -> Checkpoints:
        """`.last` and `.best`, the paths of the checkpoints in the run's folder, and `.best_score`."""
        if (folder := self._status(whole=False).folder) is None:
            return Checkpoints()
        self._job.control.fetch_checkpoints()
        return Checkpoints(
            *(path if path.exists() else None for path in (folder.checkpoints.last, folder.checkpoints.best))
        )

    def output(self, rank: int = 0) -> str:
        """All that a rank printed, to stdout and stderr."""
        if rank not in range(self._job.description.size):
            raise ValueError(f"This run has ranks 0 to {self._job.description.size - 1}, not {rank!r}.")
        return "".join(self._status().output.get(rank, ()))

    def wait(self, timeout: float | None = None) -> Run:
        """Wait for a background run, update the notebook's objects, and return the run. If it failed, raise its error.

        An object that the notebook changed meanwhile is left as it is, with a warning. After `timeout` seconds
        this raises TimeoutError. That, or an interrupt, leaves the run going.
        """
        check_timeout(timeout)
        try:
            self._job.control.wait(timeout)
        except BaseException as error:
            tracebacks.hide_own_frames(error)
            raise
        return self

    def stop(self) -> Run:
        """Stop a background run between two iterations, then do as `wait` does. An interrupt meanwhile kills it."""
        self._job.control.stop()
        return self.wait()

    def stacks(self) -> dict[int, str]:
        """Where each rank is right now: its Python stack as text, by rank."""
        self._job.control.check_reach()
        views, asked = self._status().ranks, time.monotonic()
        while time.monotonic() < asked + 3 and any(
            view.is_running and view.heard <= asked and not view.dump for view in views
        ):
            time.sleep(0.02)  # for each rank's next heartbeat, or the dump of one that holds the GIL
            views = self._job.status.ranks
        return Stacks({rank: f"{view.state}\n{places.listing(view.stack)}" for rank, view in enumerate(views)})

    def __repr__(self) -> str:
        job = self._job
        state = job.state_name(self.status)
        why = f". {job.cause[:200]}" if state == "failed" else ""
        return f"<Run {job.description.title}: {state}, {job.description.where}, {job.status.elapsed:.1f} s{why}>"


def check_timeout(timeout: object) -> None:
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, (int, float))):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}.")


def _weights_in(result: Result) -> dict[str, dict[str, Any]]:
    assert not isinstance(result.weights, Lost)
    return result.weights


def _all_weights(result: Result) -> dict[str, dict[str, Any]]:
    return {name: stored_tensors.on_use(state) for name, state in _weights_in(result).items()}


def _trained_one(result: Result) -> dict[str, Any]:
    names = result.trained or list(_weights_in(result))
    if not names:
        raise RuntimeError("This run has no weights: no optimizer stepped a model, and none changed.")
    if len(names) > 1:
        raise RuntimeError(
            f"This run trained several models: {', '.join(names)}. Choose one, as in run.all_weights[{names[0]!r}]."
        )
    return stored_tensors.on_use(_weights_in(result)[names[0]])  # type: ignore[no-any-return]


_last: Run | None = None
_begun: dict[int, weakref.ref[Job]] = {}


def begin(job: Job) -> Run:
    global _last
    key = id(job)
    _begun[key] = weakref.ref(job, lambda _: _begun.pop(key, None))
    _last = run = Run(job)  # freeing the last one lets other threads in, which may begin their own
    return run


def live_jobs() -> list[Job]:
    """Those that this process has started, and that are still running."""
    jobs = (each() for each in list(_begun.values()))
    return [job for job in jobs if job is not None and job.status.state == "running"]


def last_run() -> Run | None:
    """The latest `Run`, also if it failed or was not assigned to anything. None before the first."""
    return _last
