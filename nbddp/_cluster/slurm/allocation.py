"""A running Slurm job with an agent on each of its nodes, each in a step of its own."""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from nbddp._cluster.base import Conditions, Eviction, Request, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import byte_streams, handshake, reservations
from nbddp._cluster.nodes.agent_messages import Notebook
from nbddp._cluster.nodes.node import Loss, Node
from nbddp._cluster.nodes.spool import Spool
from nbddp._cluster.slurm import slurm_commands as slurm
from nbddp._cluster.slurm.job_settings import Demand, JobSettings
from nbddp._cluster.slurm.slurm_commands import JobId, JobInfo
from nbddp._compat.debug_log import log

_STEP = "nbddp-agent"
# The batch script only holds the job. It ends once no agent is left, as when the notebook's whole machine has died.
_HOLD = f"""#!/bin/sh
unset $(env | sed -n 's/^\\(SQUEUE_[A-Z_]*\\)=.*/\\1/p') NBDDP_NOTHING
trap : TERM
while sleep 60; do
    steps=$(squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format=%j) || continue
    case $steps in *{_STEP}*) ;; *) exit ;; esac
done
"""
_LOOK_EVERY = 60.0  # seconds between two questions about a running job, whose limit may be changed
_LONGEST_PAUSE = 10.0  # and about a pending one
_FIRST_LOOK = 3.0  # seconds for Slurm to start a job, or to give a reason why not
_SHORTEST_MARGIN, _LONGEST_MARGIN = 15.0, 300.0
_GRACE = 30.0  # seconds after a SIGTERM, as Slurm has them by default
_ENDING_WAIT = 3.0  # for Slurm to say how a job has ended

pending: dict[JobSettings, str] = {}  # what each job that is being waited for shows
latest: Allocation | None = None  # of this process


class Allocation(reservations.Reservation):
    def __init__(self, settings: JobSettings, idle: float, margin: float | None, timeout: float) -> None:
        super().__init__(settings, idle)
        self.demand: Demand | None = None  # None for a job that is not ours, which is never cancelled
        self.job = JobId("")
        self.eviction: Eviction | None = None
        self._settings, self._margin, self._timeout = settings, margin, timeout
        self._first_env: dict[str, str] = {}
        self._ends_at = math.inf
        self._guard: subprocess.Popen[bytes] | None = None
        self._look_now = threading.Event()
        self._signalled: Node | None = None  # the first whose agent got SIGTERM
        self._is_released, self._can_queue_again = False, True

    def queue(self, request: Request, waiting: Waiting) -> None:
        """Submit a job, wait until it runs, and start the agents. An interrupt cancels it."""
        self.demand = Demand.of(request)
        arguments = self._settings.arguments(self.demand, no_requeue=None, output=os.devnull)
        self.job = slurm.submit(arguments, _HOLD, request.inherited)
        try:
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            env = slurm.environment(os.environ, self.job)
            self._guard = byte_streams.start_keeper("guard", "scancel", self.job, env=env, **quiet)
            self._start_agents(self._await_start(waiting), request.inherited)
        except BaseException:
            self.release()
            raise
        finally:
            pending.pop(self._settings, None)

    def borrow(self, job: JobId, request: Request, *, can_queue_again: bool) -> None:
        """Use the job that this process runs in."""
        self.job, self._can_queue_again = job, can_queue_again
        if (found := slurm.info(job)) is None or found.state != "RUNNING":
            raise StartError(slurm.in_words(job, slurm.ending(found) or "COMPLETED"))
        self._start_agents(found, request.inherited)

    def _await_start(self, waiting: Waiting) -> JobInfo:
        began, text = time.monotonic(), None
        while True:
            with contextlib.suppress(slurm.SlurmError):  # a busy controller costs no place in the queue
                found = slurm.info(self.job)
                if found is None or not found.is_live:
                    words = slurm.in_words(self.job, slurm.ending(found) or "CANCELLED")
                    raise StartError(f"{words} No rank had started.")
                if found.state == "RUNNING":
                    return found
                found.check_can_start()
                if found.reason != "None" or time.monotonic() > began + _FIRST_LOOK:
                    text = pending[self._settings] = f"{found.waiting_text(self.job)} An interrupt cancels it."
            due = time.monotonic() + min(_LONGEST_PAUSE, 0.1 + (time.monotonic() - began) / 5)
            while time.monotonic() < due:
                waiting(text)
                time.sleep(0.05)

    def _start_agents(self, found: JobInfo, env: Mapping[str, str]) -> None:
        if self._margin is None:
            self._margin = min(_LONGEST_MARGIN, max(_SHORTEST_MARGIN, found.limit / 10))
        self._first_env = dict(env)
        self._take(found)
        srun = ["srun", f"--jobid={self.job}", "--overlap", "--nodes=1", "--ntasks=1", f"--job-name={_STEP}"]
        srun += ["--cpu-bind=none", "--mpi=none", "--export=ALL"]
        agent = [*self._settings.shell, "-c", self._settings.script(["-c", handshake.BOOT])]
        for name in slurm.node_names(self.job, found.node_list)[: self._settings.nodes]:
            command = [*srun, f"--nodelist={name}", *agent]
            transport = byte_streams.CommandTransport(command, slurm.environment(env, self.job), self._timeout)
            spool = Spool.new(Path("~/.cache/nbddp").expanduser())
            self.nodes.append(
                Node(name, transport, self._explain, timeout=self._timeout, spool=spool, on_sigterm=self._note_sigterm)
            )
        threading.Thread(target=self._watch, name="nbddp-slurm", daemon=True).start()

    def _note_sigterm(self, node: Node) -> None:
        self._signalled = self._signalled or node
        self._look_now.set()

    def _watch(self) -> None:
        assert self._margin is not None
        while not self._is_released and self.eviction is None:
            self._look_now.wait(max(0.0, min(_LOOK_EVERY, self._ends_at - self._margin - time.monotonic())))
            self._look_now.clear()
            if not self._is_released:
                self._take(self._info())
        reservations.retire(lambda each: each is self)

    def _info(self) -> JobInfo | None:
        with contextlib.suppress(OSError):  # what was last known then holds
            return slurm.info(self.job)
        return None

    def _take(self, found: JobInfo | None) -> None:
        assert self._margin is not None
        if found is not None and found.state == "RUNNING":
            self._ends_at = time.monotonic() + found.seconds_left
        left = self._ends_at - time.monotonic()
        if found is not None and found.is_preempted:
            self._evict(Eviction(f"Slurm job {self.job} is being preempted.", _GRACE))
        elif left <= self._margin + 1:
            self._evict(Eviction(f"Slurm job {self.job} is about to reach its time limit.", left, is_time_limit=True))
        elif self._signalled is not None:
            self._meet_sigterm(self._signalled, is_running=found is not None and found.state == "RUNNING")

    def _meet_sigterm(self, node: Node, *, is_running: bool) -> None:
        """The ranks have until SIGKILL to stop, unless some of them are already lost."""
        state = self._state_at_the_end(node.last_words, 0.0 if is_running else _ENDING_WAIT)
        if state is None and is_running:
            self._evict(Eviction(f"Slurm job {self.job} was sent SIGTERM.", _GRACE, is_final=True))
        elif state in (None, "CANCELLED", "TIMEOUT", "PREEMPTED"):
            self._evict(self._eviction_for(state or "CANCELLED", _GRACE))
        else:
            self._evict(eviction := self._eviction_for(str(state), 0.0))
            for each in self.nodes:
                each.close(eviction.why)

    def _evict(self, eviction: Eviction) -> None:
        is_final = eviction.is_final or (eviction.seconds > 0 and not self._can_queue_again)
        self.eviction = eviction._replace(is_final=is_final)

    def _eviction_for(self, state: str, seconds: float) -> Eviction:
        return Eviction(slurm.in_words(self.job, state), seconds, state == "TIMEOUT", is_final=state == "CANCELLED")

    def _state_at_the_end(self, printed: Callable[[], str], patience: float) -> str | None:
        deadline = time.monotonic() + patience
        while (state := slurm.ending(self._info(), printed())) is None and time.monotonic() < deadline:
            time.sleep(0.25)
        return state

    def is_usable(self) -> bool:
        return super().is_usable() and self.eviction is None

    def fits(self, demand: Demand) -> bool:
        """One of ours that has little time left makes room for a new one."""
        if self.demand is None:
            return True
        has_time = self.users or self._ends_at - time.monotonic() > 2 * (self._margin or 0)
        has_cpus = self._settings.cpus is not None or demand.ranks <= self.demand.ranks
        return bool(has_time and has_cpus and (demand.gpus <= self.demand.gpus or self._settings.names_its_gpus))

    def conditions(self) -> Conditions:
        if math.isinf(self._ends_at):
            return Conditions(f"job {self.job}", self.eviction)
        minutes, seconds = divmod(max(0, int(self._ends_at - time.monotonic())), 60)
        return Conditions(f"job {self.job} has {minutes // 60}:{minutes % 60:02}:{seconds:02} left", self.eviction)

    def notebook_for(self, request: Request) -> Notebook:
        return Notebook(request.cwd, self._first_env, request.inherited)

    def why_over(self) -> str | None:
        if (found := self._info()) is None or (found.state == "RUNNING" and self._signalled is None):
            return None
        return self._ending((self._signalled or self.nodes[0]).last_words(), patience=_ENDING_WAIT)

    def _ending(self, printed: str, *, patience: float) -> str | None:
        """Slurm's reason for the end of a step. From then on the allocation counts as evicted."""
        if (state := self._state_at_the_end(lambda: printed, patience)) is None:
            return None
        self._evict(eviction := self._eviction_for(state, 0.0))
        return eviction.why

    def _explain(self, node: Node, loss: Loss) -> str:
        printed = f"\nsrun printed:\n{loss.last_words}" if loss.last_words else ""
        words = self._ending(loss.last_words, patience=_ENDING_WAIT if loss.had_started else 0)
        if not loss.had_started:
            return words or f"nbddp could not start {self._settings.python} on {node.name}.{printed}"
        if words is None and loss.silent_for is not None:
            return f"its node has failed, or is cut off: it has not answered for {loss.silent_for:g} s."
        return words or f"its node has failed, or its step of Slurm job {self.job} was killed.{printed}"

    def release(self) -> None:
        self._is_released = True
        self._look_now.set()
        super().release()
        if self.demand is None:
            return
        try:
            slurm.cancel(self.job)
        except OSError as error:  # the batch script ends by itself, now that its agents have
            log.debug("job %s could not be cancelled: %s", self.job, error)
            return
        if self._guard is not None:
            self._guard.kill()
            self._guard.wait()
