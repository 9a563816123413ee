"""The process of a detached run on another machine: in a Slurm batch job, or on the first host of an `SSHCluster`.

It has no channel to the kernel. The work comes as files in the run's folder, and the outcome goes back the same way.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import signal
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from nbddp._cluster import task_variables
from nbddp._cluster.nodes import detached_files
from nbddp._cluster.nodes.remote_cluster import Share
from nbddp._cluster.slurm.slurm_cluster import SlurmCluster
from nbddp._compat import cell_files, debug_log
from nbddp._protocol import sigterm
from nbddp._protocol.channel import Channel
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._storage import files, locks, records
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import Options
from nbddp._supervisor.recording.progress_file import ProgressWriter
from nbddp._supervisor.recording.recorder import Handed
from nbddp._supervisor.runner import Outcome, Runner, RunRequest
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.sweeping import Sweep
from nbddp._supervisor.watching import updates
from nbddp._transfer.memory.segment import Segment

_ATTEMPTS = f"{detached_files.FOLDER}/attempts"  # a byte for each, so that a job which is queued again counts on
_LOCK_WAIT = 120.0  # seconds for the kernel to let go of the folder


@dataclass
class Launch:
    description: Description
    seed: int
    recorded: Handed
    request: RunRequest

    @property
    def facts(self) -> dict[str, object]:
        return self.recorded.facts


def pack(work: Launch | Sweep) -> Segment:
    """The notebook's environment may have secrets, and stays out of the folder."""
    plan = work.request.plan
    plan = plan._replace(surroundings=dataclasses.replace(plan.surroundings, env={}), authkey=b"")
    work = dataclasses.replace(work, request=work.request._replace(plan=plan))
    return updates.dump((work, cell_files.export()))[0]


def main(path: str, lock: str | None = None) -> NoReturn:
    """On a host, `lock` is the descriptor of the folder's."""
    interrupts, folder, status = Interrupts(in_background=True), Path(path), 1
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupts.add())
    signal.signal(signal.SIGHUP, sigterm.ignore)
    if lock is None:  # the allocation tells what Slurm means by it
        signal.signal(signal.SIGTERM, sigterm.ignore)
    try:
        debug_log.switch("detached run")
        _run(folder, _await_lock(folder) if lock is None else int(lock), interrupts)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        atexit._run_exitfuncs()
        os._exit(status)


def _await_lock(folder: Path) -> int:
    deadline = time.monotonic() + _LOCK_WAIT
    while (lock := locks.take(folder / locks.NAME)) is None:
        if time.monotonic() > deadline:
            raise RunFolder(folder).busy()
        time.sleep(0.05)
    return lock


def _run(folder: Path, lock: int, interrupts: Interrupts) -> None:
    os.set_inheritable(lock, False)
    os.dup(lock)  # so that no resume puts its work here before this one's is removed
    facts = files.read_json(folder / "sweep.json") or files.read_json(folder / "run.json")
    if facts.get("status") != "running":  # Slurm has queued the job again, though the run had ended
        return
    work, cells = updates.load(detached_files.open_own(folder / detached_files.WORK))
    cell_files.take(cells)
    _arrive(work, attempts=len(_read(folder / _ATTEMPTS)))
    if work.request.plan.restarts > work.request.plan.max_restarts:
        raise RuntimeError("Slurm has started this job again, and the run has no restart left.")
    payload = detached_files.open_own(folder / detached_files.PAYLOAD)
    if isinstance(work, Sweep):
        _run_sweep(work, folder, [payload, lock], interrupts)
    else:
        _run_launch(work, RunFolder(folder).take_lock(lock), payload, interrupts)
    detached_files.remove_work(folder)


def _read(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _arrive(work: Launch | Sweep, attempts: int) -> None:
    plan = work.request.plan
    places: list[Options] = [plan.options, *(work.places if isinstance(work, Sweep) else ())]
    for cluster in (each.cluster.whole if isinstance(each.cluster, Share) else each.cluster for each in places):
        if isinstance(cluster, SlurmCluster):
            cluster._arrive()
    around = dataclasses.replace(plan.surroundings, env=task_variables.without(os.environ), cwd=os.getcwd())
    work.request = work.request._replace(plan=plan._replace(surroundings=around, restarts=attempts))


class _AttemptCounter(Observer):
    def __init__(self, folder: Path) -> None:
        self._file = folder / _ATTEMPTS

    def attempt(self) -> None:
        with contextlib.suppress(OSError), open(self._file, "ab") as file:
            file.write(b".")


def _run_sweep(work: Sweep, folder: Path, fds: list[int], interrupts: Interrupts) -> None:
    work.folder = str(folder)
    if restarts := work.request.plan.restarts:
        for trial in work.facts["trials"]:
            theirs = files.read_json(folder / trial["folder"] / "run.json")
            trial["kept"] |= theirs.get("sweep") == work.facts["id"] and theirs.get("status") == "finished"
        work.facts["requeues"] = restarts
        SweepFolder(folder).write_info(work.facts)
    _AttemptCounter(folder).attempt()
    work.shows_progress = True
    nobody, theirs_end = Channel.pair()
    os.close(theirs_end)
    work.run(nobody, fds, interrupts)


def _run_launch(work: Launch, folder: RunFolder, payload: int, interrupts: Interrupts) -> None:
    status = Status(work.description.size, work.seed)
    status.metrics._read(records.read(folder.metrics))
    supervisor = Supervisor(Job(work.description, status), interrupts, _AttemptCounter(folder.path))
    supervisor.observers.add(progress := ProgressWriter(status))
    supervisor.recorder.take_over(work.recorded._replace(cwd=os.getcwd()), folder)
    if (restarts := work.request.plan.restarts) > 0:
        supervisor.recorder.add_facts(notes=files.read_json(folder.info_file).get("notes", []))
        supervisor.observers.note(f"Slurm has started the job again, for restart {restarts}.")

    def on_end(outcome: Outcome) -> None:
        progress.refresh(at_once=True)
        _leave_outcome(outcome, status.folder or folder)

    with contextlib.closing(Runner(supervisor, work.request, payload)) as runner:
        runner.run(on_end)
    work.request.plan.options.cluster.close()


def _leave_outcome(outcome: Outcome, folder: RunFolder) -> None:
    """For the kernel that started the run, to update the notebook's objects. It is as large as the result."""
    if float(_read(folder.path / detached_files.WAITED_FOR) or 0) < time.time():
        return
    path = folder.path / detached_files.OUTCOME
    try:
        segment, inside = updates.dump(outcome)
        with segment:
            for index, each in enumerate(inside):
                detached_files.store(each.fd, path.with_name(f"{path.name}-{index}"))
            detached_files.store(segment.fd, path)
    except OSError:  # the disk is full; that kernel then has the stored result
        for each_part in path.parent.glob(f"{path.name}*"):
            each_part.unlink()
