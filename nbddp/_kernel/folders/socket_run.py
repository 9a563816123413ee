"""A live run that was opened by its id. It need have no folder, so all that is known of it comes over its socket."""

from __future__ import annotations

import time
import weakref
from typing import Any

from nbddp._kernel.folders import reading
from nbddp._kernel.folders.folder_run import FolderRun
from nbddp._kernel.folders.running import Running
from nbddp._run.description import Description
from nbddp._run.errors import WorkerError
from nbddp._run.job import Job
from nbddp._run.result import Lost, Result
from nbddp._run.run import Run
from nbddp._run.status import Status

_NOT_STORED = "only the kernel or script that started it has its result"
_LOST = "It has ended without saying how, as when its kernel or script is killed."


def open_live(found: Running) -> Run:
    job = Job(Description(found.title, found.where, found.size, in_background=True), Status(found.size))
    reading.go_live(job.status, found.id, time.time() - found.started)
    job.control = control = SocketRun(job, {"id": found.id, "status": "running"}, has_params=False)
    run = Run(job)
    weakref.finalize(run, control.let_go)
    return run


class SocketRun(FolderRun):
    """Once the run has made a folder, as by its first checkpoint, it is read like any other."""

    @property
    def _has_folder(self) -> bool:
        return self._job.status.folder is not None

    def _read_files(self) -> None:
        if self._has_folder:
            super()._read_files()
        elif self._follower is None:
            why = "It cannot be followed, since it has another version of nbddp." if self._is_foreign else _LOST
            reading.end(self._job.status, {"status": "failed", "outcome": why, "seconds": self._job.status.elapsed})
            self._over.set()

    def _take(self, facts: reading.Facts) -> None:
        super()._take({**self.facts, **facts})

    def states(self, job: Job) -> Result:
        return super().states(job) if self._has_folder else Result(weights=Lost(_NOT_STORED))

    def value(self, job: Job, rank: int) -> Any:
        return None

    def _fetch_result(self) -> None:
        """The run is on this machine."""

    def _keep_in_touch(self) -> None:
        """The run is on this machine."""

    def _leave_a_stop_request(self, count: int) -> None:
        if self._has_folder:
            super()._leave_a_stop_request(count)

    def error(self) -> BaseException:
        return super().error() if self._has_folder else self._crash or WorkerError(self._job.status.outcome)
