"""Gives a prepared job to a Slurm batch job or to an SSH host, and keeps in touch with it through its folder."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._cluster.base import Cluster
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import detached_files
from nbddp._cluster.nodes.node import NodeLost
from nbddp._cluster.nodes.remote_cluster import Share
from nbddp._cluster.slurm import slurm_commands as slurm
from nbddp._cluster.slurm.slurm_cluster import SlurmCluster
from nbddp._cluster.ssh import mirror
from nbddp._cluster.ssh.mirror import Mirror
from nbddp._cluster.ssh.ssh_cluster import SSHCluster
from nbddp._jobs.spec import JobSpec
from nbddp._run.errors import WorkerError
from nbddp._run.run_table import short_path
from nbddp._storage import files
from nbddp._supervisor import elsewhere, start
from nbddp._supervisor.plan import Plan
from nbddp._supervisor.runner import Outcome
from nbddp._supervisor.sweeping import Sweep
from nbddp._supervisor.watching import updates
from nbddp._transfer.memory.segment import Segment

Work = elsewhere.Launch | Sweep


def _whole(cluster: Cluster) -> Cluster:
    return cluster.whole if isinstance(cluster, Share) else cluster


def is_needed(cluster: Cluster) -> bool:
    """Otherwise a detached run's supervisor stays on this machine."""
    whole = _whole(cluster)
    return isinstance(whole, SSHCluster) or (isinstance(whole, SlurmCluster) and whole._detaches_to_a_batch_job)


def catch_up(spec: JobSpec) -> None:
    """Before a job takes a folder that is a copy of a run on this cluster's host: a resume needs all of it."""
    cluster, asked = _whole(spec.options.cluster), spec.folder
    for path in filter(None, [asked.run_dir, asked.resume if isinstance(asked.resume, str) else None]):
        copy = mirror.attach(cluster, Path(path).expanduser().resolve()) if isinstance(cluster, SSHCluster) else None
        if copy is not None and asked.resume and copy.facts.get("status") != "running":
            copy.fetch(copy.folder)


class Handover:
    """The kernel's end of a run that it has detached to another machine."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = _whole(cluster), folder
        self._mirror: Mirror | None = None
        self._renewed_at = -math.inf
        self.note = ""  # for the user, once it is handed over

    @property
    def starts_at_once(self) -> bool:
        return self._mirror is not None

    def submit(self, work: Work, plan: Plan, payload: int, *, continues: bool) -> None:
        """The folder must say that it is running, and the caller holds its lock. `continues` is for a resume."""
        earlier = files.read_json(self._folder / whereabouts.NAME) if continues else {}
        function = "list_runs" if isinstance(work, Sweep) else "load_run"
        shutil.rmtree(self._folder / detached_files.FOLDER, ignore_errors=True)  # an earlier run's
        (self._folder / detached_files.PROGRESS).unlink(missing_ok=True)
        try:
            with elsewhere.pack(work) as packed:
                parts = {detached_files.PAYLOAD: payload, detached_files.WORK: packed.fd}
                if isinstance(self._cluster, SlurmCluster):
                    where = self._to_slurm(self._cluster, work, parts, plan)
                else:
                    assert isinstance(self._cluster, SSHCluster)
                    where = self._to_host(self._cluster, work, parts, earlier)
        except BaseException as error:
            whereabouts.forget(self._folder)
            shutil.rmtree(self._folder / detached_files.FOLDER, ignore_errors=True)
            if isinstance(error, (StartError, NodeLost)):
                raise WorkerError(str(error)) from None
            raise
        if isinstance(work, elsewhere.Launch):
            atexit.register(self._stop_waiting)
        path = short_path(self._folder)
        call = f"nbddp.{function}({path!r}{', cluster=...' if self._mirror else ''})"
        self.note = f"This run is detached, in {path}, {where}. {call} opens it from any kernel."

    def _to_slurm(self, cluster: SlurmCluster, work: Work, parts: dict[str, int], plan: Plan) -> str:
        run_id = str(work.facts["id"])
        (self._folder / detached_files.FOLDER).mkdir(0o700)
        for name, fd in parts.items():
            detached_files.store(fd, self._folder / name)
        if isinstance(work, elsewhere.Launch):
            self.keep_waiting()
        job = cluster._submit(self._folder, run_id, start.request_for(plan), requeues=plan.max_restarts > 0)
        try:
            found = None
            with contextlib.suppress(slurm.SlurmError):
                found = slurm.info(job)
            if found is not None:
                found.check_can_start()
            whereabouts.note(self._folder, whereabouts.InSlurm(run_id, *job, found.comment if found else None))
        except BaseException:
            slurm.cancel(job)
            raise
        return f"as Slurm job {job}"

    def _to_host(self, cluster: SSHCluster, work: Work, parts: dict[str, int], earlier: dict[str, Any]) -> str:
        """A resume goes on in the folder that the host already has, so its checkpoints need not travel."""
        name = f"{re.sub(r'[^A-Za-z0-9_-]', '', self._folder.name)[:60] or 'run'}-{str(work.facts['id'])[:8]}"
        copy = Mirror(cluster, earlier["name"] if earlier.get("host") == cluster.hosts[0] else name, self._folder)
        copy.upload()
        for path, fd in parts.items():
            copy.call("write", path, None, fd=fd)
        copy.call("write_private", detached_files.ORIGIN, os.fsencode(self._folder))
        if isinstance(work, elsewhere.Launch):  # for any length of time, since a laptop may sleep for days
            copy.call("write_private", detached_files.WAITED_FOR, b"inf")
            copy.has_starter = True
        copy.call("start")
        self._mirror = copy
        copy.follow()
        return f"on {cluster.hosts[0]}"

    def keep_waiting(self) -> None:
        if (
            isinstance(self._cluster, SlurmCluster)
            and time.monotonic() > self._renewed_at + detached_files.PATIENCE / 10
        ):
            self._renewed_at, path = time.monotonic(), self._folder / detached_files.WAITED_FOR
            with contextlib.suppress(OSError), files.atomically(path, mode=0o600) as file:
                file.write(str(time.time() + detached_files.PATIENCE).encode())

    def _stop_waiting(self) -> None:
        """As the kernel exits. It opens no new connection for this."""
        if self._mirror is None:
            (self._folder / detached_files.WAITED_FOR).unlink(missing_ok=True)
        else:
            self._mirror.cluster._tell_the_first_host("remove", [f"{self._mirror.name}/{detached_files.WAITED_FOR}"])

    def take_outcome(self, cleanup: contextlib.ExitStack) -> Outcome | None:
        """Once the run has ended. None if it has left none. Raises if the host cannot be reached."""
        parts: list[Segment] = []
        if (pickled := self._read(detached_files.OUTCOME)) is not None:
            cleanup.enter_context(pickled)
            for index in itertools.count():
                if (part := self._read(f"{detached_files.OUTCOME}-{index}")) is None:
                    break
                parts.append(cleanup.enter_context(part))
        try:
            return None if pickled is None else updates.load(os.dup(pickled.fd), parts)
        except IndexError:  # another kernel has just tidied up
            return None

    def finish(self) -> None:
        """Remove the outcome, and make a host's copy whole."""
        atexit.unregister(self._stop_waiting)
        if self._mirror is None:
            return detached_files.remove_outcome(self._folder)
        self._mirror.has_starter = False
        self._mirror.remove_outcome()
        self._mirror.fetch(self._folder)

    def _read(self, path: str) -> Segment | None:
        if self._mirror is not None:
            found: Segment | None = self._mirror.call("read", path, None)
            return found
        try:
            source = Segment(detached_files.open_own(self._folder / path))
        except FileNotFoundError:
            return None
        with source, open((copy := Segment()).fd, "wb", closefd=False) as file:
            detached_files.copy(source.fd, file)
        copy.size = source.size
        return copy
