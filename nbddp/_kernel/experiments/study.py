"""An Optuna study as the source of a sweep's trials. It stays in the kernel, and is used through ask and tell.

What `Study.optimize` does around a trial has no public way in, so this reaches for the study's storage.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import threading
from typing import Any

from nbddp._compat import internals
from nbddp._compat.debug_log import log
from nbddp._kernel.experiments import grid
from nbddp._run.status import State
from nbddp._storage.returned_numbers import as_number
from nbddp._supervisor.sweeping import Source, Trial


class StudySource(Source):
    def __init__(self, study: Any) -> None:
        self.study = study
        self.lock = threading.RLock()  # not every sampler may be used from several threads
        self.is_exhausted = False
        self.postponed: list[Trial] = []  # not put back at once, or one result that never fits would take all trials

    def begin(self, index: int, params: dict[str, Any]) -> Trial | None:
        with self.lock:
            return None if self.is_exhausted else _StudyTrial(index, self)

    def close(self) -> None:
        while self.postponed:
            self.postponed.pop().end("stopped")


def check_mode(study: Any, metric: str | None, mode: str | None) -> None:
    """Without a metric the score is the objective, whose direction the study has."""
    directions = [each.name.lower() for each in study.directions]
    if metric is None and mode is not None and directions != [f"{mode}imize"]:
        raise ValueError(
            f"mode={mode!r} is not the direction of this study, which is to {' and '.join(directions)}. Leave mode "
            "out, or name a logged metric to compare the trials by."
        )


def facts_about(study: Any) -> dict[str, Any]:
    """For sweep.json, before any trial of the sweep has begun."""
    facts: dict[str, Any] = {"directions": [each.name.lower() for each in study.directions]}
    with contextlib.suppress(ValueError, RuntimeError):  # it has no finished trial, or several objectives
        best = study.best_trial
        facts["earlier_best"] = best.number, best.value
    return facts


def _ask(study: Any) -> Any:
    """The next trial, which may be one that was stopped. First, as in `optimize`, those of dead processes fail."""
    import optuna

    inspect.unwrap(optuna.storages.fail_stale_trials)(study)  # without the warning that it is experimental
    local = internals.find(study, "_thread_local", threading.local())
    local.in_optimize_loop = True  # or `ask` warns that nobody records heartbeats
    try:
        trial = study.ask()
    finally:
        local.in_optimize_loop = False
    if (known := internals.find(trial, "_cached_frozen_trial")) is not None and known.intermediate_values:
        # It starts over. Optuna would ignore its reports for these steps, and prune it by the last of them.
        trial._cached_frozen_trial = copy.copy(known)
        trial._cached_frozen_trial.intermediate_values = {}
    return trial


def _put_back(study: Any, trial: Any) -> None:
    """Into the study's queue, with its values. To a sampler, FAIL would mean that those have been tried."""
    import optuna

    study._storage.set_trial_state_values(trial._trial_id, optuna.trial.TrialState.WAITING)
    # The storage in memory looks for waiting trials only from the last that it found.
    internals.find(study._storage, "_prev_waiting_trial_number", {})[study._study_id] = 0


class _Heartbeat:
    """Tells a storage that has a `heartbeat_interval` that a trial is alive, until `stop`."""

    def __init__(self, storage: Any, trial_id: int) -> None:
        self._storage, self._trial_id = storage, trial_id
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        if (interval := internals.find(storage, "get_heartbeat_interval", lambda: None)()) is not None:
            self._beat()  # at once, since a trial that has none is never stale
            self._thread = threading.Thread(target=self._run, args=[interval], name="nbddp-heartbeat", daemon=True)
            self._thread.start()

    def _run(self, interval: float) -> None:
        while not self._stopped.wait(interval):
            self._beat()

    def _beat(self) -> None:
        try:
            self._storage.record_heartbeat(self._trial_id)
        except Exception as error:  # as of a database that is busy; the grace period allows for the next
            log.debug("a trial's heartbeat was not recorded", exc_info=error)

    def stop(self) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()


class _StudyTrial(Trial):
    def __init__(self, index: int, source: StudySource) -> None:
        super().__init__(index, {})
        self._source, self._trial = source, _ask(source.study)
        self.number = self._trial.number
        self._heartbeat = _Heartbeat(source.study._storage, self._trial._trial_id)
        self._verdicts: dict[int, bool] = {}  # of each call to should_prune

    def answer(self, rank: int, question: tuple[Any, ...]) -> Any:
        with self._source.lock:
            match question:
                case ("read", name):
                    return getattr(self._trial, name)
                case ("call", name, args, kwargs):
                    answer = getattr(self._trial, name)(*args, **kwargs)
                    self.params.update({name: grid.for_json(each) for name, each in self._trial.params.items()})
                    if name == "report":
                        self.reported = as_number(args[0] if args else kwargs["value"])
                    return answer
                case ("prune", count):
                    if rank == 0:
                        self._verdicts[count] = bool(self._trial.should_prune())
                    return self._verdicts.get(count)
        return super().answer(rank, question)

    def _values(self) -> list[Any]:
        return self.value if isinstance(self.value, list) else [self.value]

    def complaint(self) -> Exception | None:
        count = len(self._source.study.directions)
        if len(self._values()) == count and all(isinstance(each, (int, float)) for each in self._values()):
            return None
        return TypeError(f"The objective must return {'a number' if count == 1 else f'{count} numbers'} on rank 0.")

    def postpone(self) -> None:
        self._source.postponed.append(self)

    def end(self, state: State) -> None:
        import optuna

        study, states = self._source.study, optuna.trial.TrialState
        self._heartbeat.stop()
        with self._source.lock:
            try:
                if state == "stopped" and not self.is_pruned:
                    _put_back(study, self._trial)
                elif state == "finished" and not any(map(math.isnan, self._values())):
                    study.tell(self._trial, self._values())
                else:
                    study.tell(self._trial, state=states.PRUNED if self.is_pruned else states.FAIL)
            except RuntimeError as error:
                if "Study.stop" not in str(error):  # by which a grid or brute-force sampler says that it is through
                    raise
                self._source.is_exhausted = True
