"""The real supervisor, with a fake clock and ranks that follow a script. A minute of a job takes milliseconds.

A script is a list of `(seconds, who, action, *arguments)`: `who` is a rank, and `action` a method of `Rank`; or `who`
is `USER`, and `action` the number of interrupts so far. The seconds count from the start of the attempt.
"""

import contextlib
import functools
import heapq
import itertools

from nbddp._cluster.base import LAST_WORDS, Conditions, Event, Seat
from nbddp._protocol import messages
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import Options, Plan
from nbddp._supervisor.runner import Runner, RunRequest
from nbddp._supervisor.supervisor import CELL, Supervisor

USER, CLUSTER = "user", "cluster"
FOREVER = 10**9
_LONGEST = 600  # seconds


class Endless(BaseException):
    """Not an `Exception`, which the supervisor would take for the job's."""


class Clock:
    def __init__(self):
        self.now = 0.0
        self._due, self._order = [], itertools.count()

    def __call__(self):
        return self.now

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), functools.partial(action, *arguments)))

    def advance(self, seconds, until):
        end = self.now + seconds
        while self._due and self._due[0][0] <= end:
            self.now, _, action = heapq.heappop(self._due)
            action()
            end = self.now if until() else end
        self.now = end
        if end > _LONGEST:
            raise Endless


class Rank:
    """It steps, beats and obeys as a real one does, until its script says otherwise."""

    def __init__(self, ranks, rank, steps):
        self._ranks, self._clock, self.rank = ranks, ranks.clock, rank
        self._steps, self._pace, self._lag = steps, 0.1, 0.001
        self.count, self.orders = 0, []
        self._collectives, self._pending, self._line = 0, None, 1
        self._meetings, self._awaits_all, self._sends = 0, False, 0
        self._is_running = self._is_held = self._is_frozen = self._is_busy = self._is_starting = False
        self._is_stubborn = self._is_unaveraged = self._never_exits = self._holds_shards = False
        self._target, self._packing = FOREVER, 0.0

    # What a script can say

    def steps_every(self, seconds):
        self._pace = seconds

    def lags(self, seconds):
        """Its messages take that long to arrive."""
        self._lag = seconds

    def packs_for(self, seconds):
        """The time between the end of its code and its results or its exception."""
        self._packing = seconds

    def is_starting(self):
        self._is_starting = self._is_busy = True

    def computes(self, line):
        self._is_busy, self._line = True, line

    def goes_on(self):
        self._is_busy = self._awaits_all = False
        self._pending = None

    def waits_in_save(self, line):
        self.computes(line)
        self._meetings, self._awaits_all = self._meetings + 1, True

    def waits_in(self, collective, line):
        self.computes(line)
        self._collectives, self._pending = self._collectives + 1, collective
        self._sends += collective in ("send", "recv")

    def ignores_interrupts(self):
        self._is_stubborn = True

    def steps_unaveraged(self):
        self._is_unaveraged = True

    def holds_shards(self):
        self._holds_shards = True

    def never_exits(self):
        self._never_exits = True

    def freezes(self):
        self._is_frozen = True

    def finishes(self):
        self._end("finished")

    def raises(self, text, from_peer=False, fatal=False):
        error = messages.RemoteError([], "ValueError", text, [], None, False)
        self._end("failed", messages.Raised(error, self._clock(), from_peer, fatal))

    def loses_its_peer(self):
        self.raises("Connection closed by peer", from_peer=True)

    def dies(self, code=-9):
        self._is_frozen = True
        self._clock.after(self._lag, self._ranks.arrive, self.rank, messages.RankExited(self.rank, code))

    def says(self, message):
        if not self._is_frozen:
            self._clock.after(self._lag, self._ranks.arrive, self.rank, message)

    # What it does by itself

    def _heartbeat(self):
        stack = [] if self._is_starting else [messages.Place("train.py", self._line, "train")]
        if self._pending:
            stack.append(messages.Place(messages.__file__.replace("__init__", "distributed_c10d"), 1, self._pending))
        usage, collectives = messages.Usage(0), {"0": self._collectives}
        waits = "nbddp.save" if self._awaits_all else None, self._awaits_all
        counts = {"meetings": self._meetings, "sends": {"0": self._sends}}
        counts["steps"] = self.count
        return messages.Heartbeat(self.count, 0, collectives, usage, stack, None, self._is_starting, *waits, **counts)

    def _beat(self):
        if self._is_running:
            self.says(self._heartbeat())
            self._clock.after(0.2, self._beat)

    def _step(self):
        if not self._is_running or self._is_frozen:
            return
        if not self._is_busy and not self._is_held:
            self.count += self.count < self._target
            if self.count >= min(self._steps, self._target):
                return self._end("finished" if self.count >= self._steps else "stopped")
        self._clock.after(self._pace, self._step)

    def _end(self, how, raised=None):
        if not self._is_running:
            return
        self._is_running = False
        self.says(messages.Done(self._heartbeat(), how))
        last = [raised] if raised else []
        if self._ranks.is_cell:
            last.append(messages.Ended(True, {}))
        elif self._holds_shards and not raised:
            last.append(messages.HoldsShards("sharded"))
        for message in last or [messages.Returned(f"the value of rank {self.rank}")]:
            self._clock.after(self._packing, self.says, message)

    def obey(self, order):
        if self._is_frozen:
            return
        match order:
            case messages.Call():
                self._is_running = True
                self._beat()
                self._clock.after(self._pace, self._step)
            case messages.Hold():
                self._is_held = True
                self.says(messages.Position((self.count + self._is_running, 0), not self._is_starting, True))
            case messages.StopAt(count):
                self._is_held, self._target = False, count[0]
            case messages.Interrupt(unblock) if not self._is_stubborn and (unblock or not self._pending):
                self._end("interrupted")
            case messages.Inspect():
                self.says(messages.Inspection({"0": self._pending} if self._pending else {}))
            case messages.CheckLastStep():
                self.says(messages.LastStep(not self._is_unaveraged))
            case messages.Repair(source):
                self.says(messages.Returned(f"repaired from rank {source}"))
            case messages.JoinShards():
                self.says(messages.Returned("joined"))
            case messages.Salvage():
                self.says(messages.Salvaging())
                self.says(messages.Salvaged(messages.Weights((0, 0), ["model"], [])))
            case messages.SendLocals():
                self.says(messages.Locals([]))
            case messages.Exit() | messages.Abandon() if not self._never_exits:
                self.dies(0)


class ScriptedRanks(list):
    """One attempt's ranks, as `nbddp._cluster.base.Ranks`."""

    def __init__(self, clock, size, steps, is_cell):
        self.clock, self.size, self.is_cell = clock, size, is_cell
        self.alive, self.pids = set(range(size)), {rank: 100 + rank for rank in range(size)}
        self.seats = [Seat({}, [], 1, [])] * size
        self.longest_poll, self._arrived, self.now = 0.0, [], Conditions()
        super().__init__(Rank(self, rank, steps) for rank in range(size))

    def arrive(self, rank, message):
        if rank in self.alive:
            self._arrived.append(Event(rank, message))
        if isinstance(message, messages.RankExited):
            self.alive.discard(rank)

    def send(self, rank, message, fd=None):
        self[rank].orders.append(message)
        self.clock.after(0.001, self[rank].obey, message)

    def poll(self, timeout):
        self.longest_poll = max(self.longest_poll, timeout)
        self.clock.advance(timeout, until=lambda: self._arrived)
        events, self._arrived = self._arrived, []
        return events

    def conditions(self):
        return self.now

    def preload(self, modules):
        pass

    def close(self):
        self.alive.clear()
        for rank in self:
            rank.freezes()
        return [each for each in self._arrived if isinstance(each.message, LAST_WORDS)]

    def told(self, kind):
        """By rank, the orders of that kind."""
        return [[order for order in rank.orders if isinstance(order, kind)] for rank in self]


class Screen(Observer):
    def __init__(self, status):
        self._status = status
        self.notes, self.failures, self.text, self.refreshed = [], [], "", []
        self.notices = []  # each hang notice, or None for its end, with its time
        self.is_closed = False

    def refresh(self, *, at_once=False):
        self.refreshed.append(self._status.clock())
        if self._status.hang != (self.notices[-1][1] if self.notices else None):
            self.notices.append((self._status.clock(), self._status.hang))

    def write(self, rank, stream, text):
        self.text += text

    def note(self, text):
        self.notes.append(text)

    def failure(self, text):
        self.failures.append(text)

    def close(self):
        self.is_closed = True


class Play:
    """A job with one script for each attempt. It is also the job's cluster."""

    nodes, _is_this_machine = 1, True

    def __init__(self, *scripts, size=2, steps=FOREVER, gpus=None, observers=(), max_restarts=0):
        self.clock, self.interrupts, self.attempts = Clock(), Interrupts(), []
        self._scripts, self._steps, self._is_cell = iter(scripts), steps, False
        options = Options(self, size, gpus, "gloo", None, 0, False, {})
        around = messages.Surroundings("/", 0, [], [], {}, {}, [], {}, {}, {}, [])
        self._plan = Plan(options, around, [], max_restarts=max_restarts)
        self.status = Status(size, clock=self.clock)
        self.screen = Screen(self.status)
        job = Job(Description("train", options.where, size, gpus), self.status)
        self.supervisor = Supervisor(job, self.interrupts, self.screen, *observers)

    @property
    def ranks(self):
        return self.attempts[-1]

    def _start(self, request, waiting):
        waiting(None)
        ranks = ScriptedRanks(self.clock, request.nprocs, self._steps, self._is_cell)
        self.attempts.append(ranks)
        for seconds, who, action, *arguments in next(self._scripts, ()):
            if who == USER:
                self.clock.after(seconds, self.interrupts.insist, action)
            elif who == CLUSTER:
                self.clock.after(seconds, setattr, ranks, "now", action)
            else:
                self.clock.after(seconds, getattr(ranks[who], action), *arguments)
        return ranks

    def launch(self):
        request = RunRequest(self._plan, messages.Call((0, 0), 0, in_place=True), for_debugger=True)
        with contextlib.closing(Runner(self.supervisor, request, None)) as runner:
            self.outcome = runner.run()
        if self.outcome.error is not None:
            raise self.outcome.error
        self.failure, self.seconds = self.outcome.failure, self.status.elapsed
        assert not any(ranks.alive for ranks in self.attempts)
        return self

    def cell(self):
        self._is_cell = True
        self.supervisor.attach(self.supervisor.start_ranks(self._plan))
        self.supervisor.group.send(messages.Call((0, 0), 0, in_place=True))
        self.ending = self.supervisor.watch(CELL)
        self.failure, self.seconds = self.ending.failure, self.clock()
        return self


def play(kind, *scripts, **options):
    """`kind` is "launch" or "cell"."""
    return getattr(Play(*scripts, **options), kind)()
