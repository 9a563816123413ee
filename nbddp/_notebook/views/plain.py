"""A run's output in the cell, with no progress or with lines of text. `rich.py` builds on it."""

from __future__ import annotations

import math
import time

from nbddp._notebook import shell
from nbddp._notebook.lab import tap, transcripts
from nbddp._notebook.views import page, render
from nbddp._notebook.views.console import Console
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._run.speed import Speed
from nbddp._supervisor.observers import Observer

_FIRST_AFTER = 0.3  # seconds; a launch that is over by then has nothing to watch
_SLOWEST = 1.0
_TEXT_EVERY = 5.0


class Quiet(Observer):
    """No progress. What the job prints, and nbddp's notes, still appear."""

    every = math.inf

    def __init__(self, job: Job) -> None:
        self._job = job
        self._due = job.status.started + _FIRST_AFTER if self.every < math.inf else math.inf
        self._drawn = False
        self._phase_drawn, self._steady_since = "", job.status.started
        self._hang_said = False
        self._has_front_end = shell.has_front_end()
        self._cell = shell.Cell()
        self._mid_line: set[tuple[int, str]] = set()
        self._console = Console(self._cell, bounded=self._has_front_end)
        self.result: messages.Show | None = None  # a cell's last value
        tap.keep(self._cell)

    def refresh(self, *, at_once: bool = False) -> None:
        now, job = time.monotonic(), self._job
        at_once &= self.every < _TEXT_EVERY if self._drawn else job.description.in_background and self.every < math.inf
        at_once |= self._must_draw_for_a_prompt()
        at_once |= bool(job.status.bars) and not self._drawn and self.every < math.inf
        at_once |= self._drawn and self._phase_drawn != job.status.phase and self.every < _TEXT_EVERY
        if (now >= self._due or at_once) and job.status.state == "running":
            if self._phase_drawn != job.status.phase or any(view.state == "starting" for view in job.status.ranks):
                self._phase_drawn, self._steady_since = job.status.phase, now
            self._due, self._drawn = now + self._pause(now - self._steady_since), True
            self._draw()
        self._say_hang()
        if not self._has_front_end:  # a kernel flushes a few times a second by itself
            self._console.flush()

    def _must_draw_for_a_prompt(self) -> bool:
        return False

    def _pause(self, lasted: float) -> float:
        """Ranks on the CPU take every core, so each drawing is time taken from training."""
        eased = min(_SLOWEST, lasted / 10) if self._job.description.gpus is None else 0.0
        return max(self.every, eased)

    def _say_hang(self) -> None:
        if self._job.status.hang is not None and not self._hang_said:
            self.note(self._job.status.hang)
        self._hang_said = self._job.status.hang is not None

    def write(self, rank: int | None, stream: str, text: str) -> None:
        """`rank` is None for text that names its ranks itself."""
        if rank is not None and len(self._job.description.shown) > 1:
            lines = text.splitlines(keepends=True)
            text = "".join(
                line if index == 0 and (rank, stream) in self._mid_line else f"[{rank}] {line}"
                for index, line in enumerate(lines)
            )
            (self._mid_line.discard if text.endswith("\n") else self._mid_line.add)((rank, stream))
        self._make_room()
        self._console.write(stream, text)

    def make_way_for(self, other: Quiet) -> None:
        """Another view has begun. If it is below this one in the same cell, this one's text would go under it."""
        if self._cell.header and self._cell.header == other._cell.header:
            self._console.hold_all_back()

    def _make_room(self) -> None:
        """The run's place is above what it prints."""

    def _print(self, stream: str, text: str) -> None:
        self._make_room()
        self._console.print(stream, text)

    def note(self, text: str) -> None:
        self._print("stderr", f"nbddp: {text}\n")

    def remark(self, text: str) -> None:
        """A note that is no warning."""
        if self._has_front_end:
            self.show(0, messages.Show({"text/html": page.remark(text), "text/plain": text}), labelled=False)
        else:
            self._print("stdout", f"{text}\n")

    def show(self, rank: int, output: messages.Show, *, labelled: bool = True) -> None:
        current = shell.current()
        if output.action == "result" and len(self._job.description.shown) == 1:
            self.result = output
        elif current is None:
            self.write(rank, "stdout", f"{output.data.get('text/plain', '')}\n")
        elif output.action == "clear":
            self._console.flush()
            with self._cell.publishing():
                current.display_pub.clear_output(**output.metadata)
            self._cleared()
        else:
            if labelled and len(self._job.description.shown) > 1 and output.action != "update":
                self._print("stdout", f"[{rank}]\n")
            transient = {} if output.display_id is None else {"display_id": output.display_id}
            self._make_room()
            with self._cell.publishing():
                current.display_pub.publish(
                    output.data, output.metadata, transient=transient, update=output.action == "update"
                )

    def prompt(self, text: str, *, is_password: bool) -> None:
        tap.publish(self._cell, transcripts.PROMPT, {"prompt": text, "password": is_password})

    def answered(self, echo: str) -> None:
        tap.publish(self._cell, transcripts.PROMPT, {"echo": echo})

    def _cleared(self) -> None:
        """The job has cleared the cell, and the run's place with it."""

    @property
    def _has_summary(self) -> bool:
        """A quick cell shows its own output and nothing else, as any cell does."""
        job = self._job
        if job.status.phase == "sending" and job.status.state == "failed":  # it was refused
            return self._drawn
        return (
            not job.description.is_cell
            or self._drawn
            or bool(job.status.bars or job.status.metrics or job.status.images)
        )

    def close(self) -> None:
        self._console.close()

    def _draw(self) -> None:
        raise NotImplementedError


class Text(Quiet):
    every = _TEXT_EVERY
    _speed_said = False

    def _draw(self) -> None:
        self._say(" | ".join([render.line(self._job), *self._console.latest(1)]))
        if not self._speed_said and (warning := Speed(self._job)._warning()):
            self._speed_said = True
            self._say(warning)

    def answered(self, echo: str) -> None:
        super().answered(echo)
        self._due = time.monotonic() + self.every  # no line of progress between a debugger's prompts

    def _say(self, text: str) -> None:
        self._console.print("stderr", f"{text}\n")
        self._console.flush()

    def close(self) -> None:
        super().close()
        if self._has_summary and not self._job.control.is_collected:
            self._say(render.text(self._job))
