"""Puts a run's provenance into its folder."""

from __future__ import annotations

import contextlib
import threading

from nbddp._run.job import Job
from nbddp._storage.folder import RunFolder


class ProvenanceWriter:
    """It writes from a thread, since git can take longer than a launch."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread: threading.Thread | None = None

    def start(self, cwd: str) -> None:
        """For each attempt, and for a folder that is made again. `cwd` is the notebook's."""
        self.finish()
        if self._job.provenance.is_taken:
            self._thread = threading.Thread(target=self._write, args=[cwd], name="nbddp-provenance", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Before the run lets go of its folder."""
        if self._thread is not None:
            self._thread.join()

    def _write(self, cwd: str) -> None:
        job = self._job
        job.provenance = job.provenance.with_git(cwd)
        folder: RunFolder | None = job.status.folder
        with contextlib.suppress(OSError):  # the recorder says what is wrong with the disk
            if folder is not None and folder.is_held and not folder.is_gone():
                job.provenance.write(folder.path)
