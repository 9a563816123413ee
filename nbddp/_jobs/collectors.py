"""What becomes of a job's result in the kernel. Loading runs the user's code, so it is for the user's own thread."""

from __future__ import annotations

import dataclasses
import pickle
from typing import Any

from nbddp._jobs.preparation import PreparedJob
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.returns.results import Results
from nbddp._protocol import messages
from nbddp._run.interrupted import Interrupted
from nbddp._run.run import Run
from nbddp._supervisor.chunk_scheduler import ChunkScheduler
from nbddp._supervisor.runner import Outcome
from nbddp._transfer.joining import joined


def stored(call: messages.Call) -> messages.Call:
    """The call of a sweep's trial, whose result goes to its folder and not to the kernel."""
    return dataclasses.replace(call, stores=True, sends_back=False)


class WriteBack:
    """A launch's result goes to its `Run` and, if `in_place`, into the notebook's objects."""

    results: Results  # from `attach` on
    is_complete = True  # or else the job counts as interrupted

    def __init__(self, *, in_place: bool) -> None:
        self.in_place = in_place

    def attach(self, job: PreparedJob) -> messages.Call:
        """Give the call that asks the ranks for what this collects."""
        supervisor, spec = job.supervisor, job.spec
        self.results = Results(supervisor.job, job.sent, spec.options, supervisor.observers.note, cells.idle_on)
        return dataclasses.replace(job.request.call, in_place=self.in_place, stores=spec.executor == "detached")

    def collect(self, outcome: Outcome) -> BaseException | None:
        """Load the result. Gives the error that the user is to get, if any."""
        return self.results.conclude(outcome)

    def interruption(self, run: Run) -> Interrupted:
        return Interrupted(run._job.outcome or "The job had just finished, and its results are in.", run)


class Stored(WriteBack):
    """An exported script's result goes only to its folder."""

    def __init__(self) -> None:
        super().__init__(in_place=False)

    def attach(self, job: PreparedJob) -> messages.Call:
        return stored(super().attach(job))

    def collect(self, outcome: Outcome) -> BaseException | None:
        why = "they are in its folder, which nbddp.load_run opens"
        return super().collect(dataclasses.replace(outcome, returned={}, with_weights=None, why_no_weights=why))


class Gather(WriteBack):
    """A map's results become the value of its `Run`: a list, or by index if some are missing."""

    def __init__(self, count: int, *, in_batches: bool, cat: bool) -> None:
        super().__init__(in_place=False)
        self._count, self._in_batches, self._cat = count, in_batches, cat
        self._kept = ""

    def attach(self, job: PreparedJob) -> messages.Call:
        status, self._interrupts = job.supervisor.status, job.supervisor.interrupts
        self._chunks = ChunkScheduler(status, self._count, len(status.ranks), "batch" if self._in_batches else "it")
        job.supervisor.answerer = self._chunks.answer
        return dataclasses.replace(super().attach(job), sends_back=False)

    def collect(self, outcome: Outcome) -> BaseException | None:
        result, unit = self.results.job.result, "batch" if self._in_batches else "item"
        finished, unloadable = self._load()
        result.values[0] = finished
        self._kept = f"nbddp.last_run().value has the {len(finished):,} results that were finished, by index."
        why = "a map brings back only its results"
        error = super().collect(dataclasses.replace(outcome, returned={}, with_weights=None, why_no_weights=why))
        failure = outcome.failure
        if error is not None and failure is not None and failure.raised is None and failure.rank in self._chunks.held:
            start, end = self._chunks.held[failure.rank]
            error.add_note(f"The rank was at {unit} {start}{f' or one up to {end - 1}' if end > start + 1 else ''}.")
        if unloadable and not self._interrupts.count:
            error = error or next(iter(unloadable.values()))
            named = ", ".join(map(str, list(unloadable)[:10])) + (" and more" if len(unloadable) > 10 else "")
            error.add_note(f"The result for {unit} {named} could not be loaded in the notebook.")
        self.is_complete = len(finished) == self._count
        if error is None and self.is_complete and not self._interrupts.count:
            try:
                result.values[0] = joined(list(finished.values())) if self._cat else list(finished.values())
            except (TypeError, ValueError, RuntimeError) as misfit:
                error = misfit
        if error is not None:
            error.add_note(self._kept)
        return error

    def _load(self) -> tuple[dict[int, Any], dict[int, Exception]]:
        """Give the results by index, and the error of each that does not load."""
        finished: dict[int, Any] = {}
        unloadable: dict[int, Exception] = {}
        for chunk in self._chunks.take_results():
            if isinstance(chunk.payload, bytes):
                finished.update(enumerate(pickle.loads(chunk.payload), chunk.start))
                continue
            for index, packed in enumerate(chunk.payload, chunk.start):
                try:
                    finished[index] = pickle.loads(packed)
                except Exception as error:
                    unloadable[index] = error
        return finished, unloadable

    def interruption(self, run: Run) -> Interrupted:
        return Interrupted(f"Stopped. {self._kept}", run)
