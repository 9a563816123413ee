"""An Optuna study as the source of a sweep's trials. It stays in the kernel, and is used through ask and tell."""

from __future__ import annotations

import math
import threading
from typing import Any

from nbddp._kernel.experiments import grid
from nbddp._run.status import State
from nbddp._supervisor.sweeping import Source, Trial


class StudySource(Source):
    def __init__(self, study: Any) -> None:
        self.study = study
        self.lock = threading.RLock()  # not every sampler may be used from several threads
        self.is_exhausted = False

    def begin(self, index: int, params: dict[str, Any]) -> Trial | None:
        with self.lock:
            return None if self.is_exhausted else _StudyTrial(index, self)


class _StudyTrial(Trial):
    def __init__(self, index: int, source: StudySource) -> None:
        super().__init__(index, {})
        self._source, self._trial = source, source.study.ask()
        self._verdicts: dict[int, bool] = {}  # of each call to should_prune

    def answer(self, rank: int, question: tuple[Any, ...]) -> Any:
        with self._source.lock:
            match question:
                case ("read", name):
                    return getattr(self._trial, name)
                case ("call", name, args, kwargs):
                    answer = getattr(self._trial, name)(*args, **kwargs)
                    self.params.update({name: grid.for_json(each) for name, each in self._trial.params.items()})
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
        if len(self._values()) == count and None not in self._values():
            return None
        return TypeError(f"The objective must return {'a number' if count == 1 else f'{count} numbers'} on rank 0.")

    def end(self, state: State) -> None:
        import optuna

        study, states = self._source.study, optuna.trial.TrialState
        with self._source.lock:
            try:
                if state == "finished" and not any(map(math.isnan, self._values())):
                    study.tell(self._trial, self._values())
                else:
                    study.tell(self._trial, state=states.PRUNED if self.is_pruned else states.FAIL)
            except RuntimeError as error:
                if "Study.stop" not in str(error):  # by which a grid or brute-force sampler says that it is through
                    raise
                self._source.is_exhausted = True
