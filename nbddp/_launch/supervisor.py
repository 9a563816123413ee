"""Listens to the ranks while a job runs: records their progress, and decides which failure came first."""

from __future__ import annotations

import contextlib
import functools
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from nbddp._cluster.base import Event, Ranks
from nbddp._launch import activity, errors, gpu_holders, places
from nbddp._launch.alerts import Alerts
from nbddp._launch.interrupts import Interrupts
from nbddp._launch.keeper import Keeper
from nbddp._launch.mistakes import Mistakes
from nbddp._launch.prompts import Prompts
from nbddp._launch.run import RunState
from nbddp._protocol import messages
from nbddp._transfer.mirror import Mirror
from nbddp._transfer.segment import Segment

TICK = 0.1
_CAUSE_WAIT = 1.0  # seconds for which a lost connection waits for the failure that explains it
_DEATH_WAIT = 60.0  # and while a rank has no pulse: a cluster is slow to declare a node dead
_CHATTY = 20  # reads of output in a row, after which the pipes may fill a little between reads


class Watcher(Protocol):
    """The display. It reads the run's state when it is refreshed."""

    def refresh(self) -> None: ...

    def write(self, rank: int | None, stream: str, text: str) -> None: ...

    def note(self, text: str) -> None: ...

    def remark(self, text: str) -> None: ...

    def show(self, rank: int, output: messages.Show) -> None: ...

    def close(self) -> None: ...


class Reply(NamedTuple):
    rank: int
    message: Any
    segment: Segment | None


class Stranded(NamedTuple):
    """A failure that no rank reports: one has finished, and another waits for it."""

    explanation: str


class Supervisor:
    def __init__(self, ranks: Ranks, state: RunState, watcher: Watcher, interrupts: Interrupts, keeper: Keeper) -> None:
        self.ranks = ranks
        self.state = state
        self.watcher = watcher
        self._keeper = keeper
        self._for_the_keeper: list[Reply] = []
        self.failures: list[Reply] = []
        self._replies: list[Reply] = []
        self._segments = contextlib.ExitStack()
        self._first_failure_at = 0.0
        self._alerts = Alerts(ranks.size, state.shown)
        self._mistakes = Mistakes(ranks.size)
        self._prompts = Prompts(ranks.size, interrupts)
        self._chatter = 0
        self._note_progress()

    def close(self) -> None:
        self._segments.close()
        self._for_the_keeper.clear()

    def listen(self, timeout: float = TICK) -> None:
        if self._chatter > _CHATTY:
            time.sleep(0.002)  # waking for each line would take a core from the ranks
        events = self.ranks.poll(timeout)
        self._chatter = self._chatter + 1 if any(type(each.message) is messages.Output for each in events) else 0
        self.record(events)
        while self._for_the_keeper:
            self.record(self.ranks.poll(0))  # all that the other ranks logged before a save must be on disk first
            asker, request, segment = self._for_the_keeper.pop(0)
            with segment or contextlib.nullcontext():
                self._keeper.answer(request, segment, functools.partial(self.ranks.send, asker))
            self._note_progress()
        self.say_alerts()
        self._watch_for_a_hang()
        self.watcher.refresh()
        if not self.failures and (rank := self._prompts.next_rank()) is not None:
            self.ranks.send(rank, self._prompts.ask(rank))
            self._note_progress()

    def record(self, events: list[Event]) -> None:
        for rank, message, fd in events:
            if isinstance(message, (messages.AskStanding, messages.Store, messages.Fetch)):
                self._for_the_keeper.append(Reply(rank, message, None if fd is None else Segment(fd)))
                continue
            segment = None if fd is None else self._segments.enter_context(Segment(fd))
            if self._record_progress(rank, message):
                continue
            if isinstance(message, (messages.Raised, messages.RankExited)):
                self._first_failure_at = self._first_failure_at or time.monotonic()
                self.failures.append(Reply(rank, message, segment))
                if self.state.ranks[rank].is_running:
                    self.state.ranks[rank].state = "died" if segment is None else "failed"
            else:
                self._replies.append(Reply(rank, message, segment))

    def _record_progress(self, rank: int, message: Any) -> bool:
        state, view = self.state, self.state.ranks[rank]
        match message:
            case messages.Output("stack", text):
                view.read_dump(text)
            case messages.Output(stream, text):
                view.moved = time.monotonic()
                state.add_output(rank, text)
                self._keeper.add_output(rank, text)
                if stream == "stderr":
                    self._alerts.hear_stderr(rank, text)
                if rank in state.shown:
                    self.watcher.write(rank, stream, text)
            case messages.Alert(key, text):
                state.add_output(rank, text)
                self._keeper.add_output(rank, text)
                if not self._alerts.hear(rank, key, text):
                    self.watcher.write(rank, "stderr", text)
            case messages.Show():
                self.watcher.show(rank, message)
                self.ranks.send(rank, messages.Answer())
            case messages.Note(text):
                self.watcher.note(text)
            case messages.Progress(bars, metrics):
                view.moved = time.monotonic()
                state.add_progress(rank, bars, metrics)
                self._keeper.add_metrics(rank, metrics)
            case messages.Rewind(times):
                if rank == 0:
                    self._keeper.rewind(times)
            case messages.Pulse() if view.is_running:
                view.feel(message)
            case messages.Pulse():
                pass
            case messages.Done():
                view.end(message)
            case messages.Inspection():
                view.inspection = message
            case messages.Prompt():
                self._prompts.waiting[rank] = message
            case messages.Evidence():
                if warning := self._mistakes.hear(rank, message):
                    self.watcher.note(warning)
            case _:
                return False
        return True

    def say_alerts(self, *, last: bool = False) -> None:
        for text in self._alerts.due(last=last):
            self.watcher.write(None, "stderr", text)

    def _note_progress(self) -> None:
        for view in self.state.ranks:
            view.moved = view.heard = time.monotonic()

    def _watch_for_a_hang(self) -> None:
        views = self.state.ranks
        self.send(messages.Inspect(), activity.to_inspect(views))
        still = activity.still_for(views)
        hangs = still > activity.NOTICE_AFTER and any(view.is_running for view in views)
        self.state.hang = f"No progress for {still:.0f} s: {activity.whereabouts(views)}." if hangs else None

    def replies(self, kind: type) -> dict[int, Reply]:
        return {reply.rank: reply for reply in self._replies if isinstance(reply.message, kind)}

    def take(self, kind: type) -> dict[int, Reply]:
        replies = self.replies(kind)
        self._replies = [reply for reply in self._replies if not isinstance(reply.message, kind)]
        return replies

    def send(self, message: object, ranks: Iterable[int] | None = None) -> None:
        for rank in list(self.ranks.alive if ranks is None else ranks):
            self.ranks.send(rank, message)

    def ticks(self, seconds: float) -> Iterator[None]:
        """Listen until the caller stops iterating, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            yield
            if (left := deadline - time.monotonic()) <= 0:
                return
            self.listen(min(TICK, left))

    def has_fatal_failure(self) -> bool:
        return any(getattr(failure.message, "fatal", True) for failure in self.failures)

    def lost_a_connection(self) -> bool:
        return any(getattr(failure.message, "from_peer", False) for failure in self.failures)

    def first_failure(self, *, settled: bool = False) -> Reply | None:
        """The failure to report, once that is certain. `settled` says that no other can follow."""
        # A death comes with no time, but nothing that a peer raises can kill a rank. A peer's death can abort one.
        deaths = [each for each in self.failures if isinstance(each.message, messages.RankExited)]
        deaths.sort(key=lambda each: each.message.code == -signal.SIGABRT)
        raised = sorted((each for each in self.failures if each not in deaths), key=lambda each: each.message.at)
        causes = [each for each in raised if not each.message.from_peer] + deaths
        views = self.state.ranks
        if causes:
            # A rank says that its code has ended before it says why, and its exception may be slow to send.
            told = {each.rank for each in self.failures}
            untold = any(view.state == "failed" and rank not in told for rank, view in enumerate(views))
            return None if untold and time.monotonic() < self._first_failure_at + _CAUSE_WAIT else causes[0]
        if not raised and (pair := activity.alone_at_checkpoint(views)) is not None:
            call = places.collective(views[pair[0]].stack)
            explanation = f"Call it on all ranks, not under `if rank == 0`.\nNow {activity.whereabouts(views)}."
            return Reply(
                pair[0], Stranded(f"rank {pair[0]} called {call}, and rank {pair[1]} did not. {explanation}"), None
            )
        if not raised:
            pair = activity.stranded(views) if self.state.phase != "stopping" else None
            return pair and self._stranded(pair[0], activity.whereabouts(views))
        reported = {each.rank for each in raised}
        unheard = [view for rank, view in enumerate(views) if view.state != "finished" and rank not in reported]
        silent = any(view.is_running and time.monotonic() > view.heard + 0.6 and not view.dump for view in unheard)
        if (
            unheard
            and not settled
            and time.monotonic() < self._first_failure_at + (_DEATH_WAIT if silent else _CAUSE_WAIT)
        ):
            return None
        for rank, view in enumerate(views):
            # It destroyed its process group as it finished, which cut the other off.
            if view.state == "finished" and views[raised[0].rank].is_ahead_of(view):
                return self._stranded(rank, f"rank {raised[0].rank} lost its connection")
        return raised[0]

    def _stranded(self, finished: int, where: str) -> Reply:
        pulse = self.state.ranks[finished].pulse
        steps = f", after {pulse.iterations:,} optimizer steps," if pulse is not None and pulse.iterations else ""
        explanation = (
            f"rank {finished} has finished{steps} while another still waits for it and can never go on: {where}.\n"
            "Most often the data is uneven, and one rank ran out of batches first: give all the same number, as "
            "nbddp.loader and DistributedSampler do. Or else a collective runs on some ranks only."
        )
        return Reply(finished, Stranded(explanation), None)

    def error_for(self, failure: Reply, mirror: Mirror) -> BaseException:
        message = failure.message
        if isinstance(message, Stranded):
            return errors.WorkerError(message.explanation, failure.rank)
        if failure.segment is None:
            return errors.death(message, "".join(self.state.output.get(failure.rank, ())))
        error = errors.raised(message.error, failure.rank, self.ranks.size, mirror, failure.segment)
        if message.gpu is not None:
            seats = self.ranks.seats
            pids = {rank: pid for rank, pid in self.ranks.pids.items() if seats[rank] == seats[failure.rank]}
            here = seats[failure.rank].home is None
            error.add_note(gpu_holders.explain(message.gpu, failure.rank, pids, self.state.gpus, here=here))
        return error

    def log_error(self, failure: Reply) -> None:
        if isinstance(failure.message, messages.Raised):
            self._keeper.add_error(f"rank {failure.rank} raised\n{errors.as_text(failure.message.error)}")
        else:
            self._keeper.add_error(str(self.error_for(failure, Mirror(in_kernel=True))))

    def summary_of(self, failure: Reply) -> str:
        """In a line, without loading anything of the user's, so any thread may ask."""
        if isinstance(failure.message, messages.Raised):
            error = failure.message.error
            return f"rank {failure.rank} raised {error.type_name}: {error.text}".splitlines()[0]
        return str(self.error_for(failure, Mirror(in_kernel=True))).splitlines()[0]
