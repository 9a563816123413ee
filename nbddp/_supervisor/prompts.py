"""Puts the ranks' prompts to the user, one at a time."""

from __future__ import annotations

import getpass
import sys

from nbddp._protocol import messages
from nbddp._run.status import Clock
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observers

_FLOOR = 0.5  # seconds for which the rank that asked last may ask again, before another gets its turn


class Prompts:
    def __init__(self, size: int, interrupts: Interrupts, clock: Clock, observers: Observers) -> None:
        self._clock, self._observers = clock, observers
        self.waiting: dict[int, messages.Prompt] = {}
        self._size = size
        self._interrupts = interrupts
        self._last, self._answered_at = -1, 0.0

    def next_rank(self) -> int | None:
        if self._last in self.waiting:
            return self._last
        return min(self.waiting) if self.waiting and self._clock() > self._answered_at + _FLOOR else None

    def ask(self, rank: int) -> messages.Answer:
        question = self.waiting.pop(rank)
        if self._interrupts.count:
            return messages.Answer(refusal=KeyboardInterrupt())
        if self._interrupts.in_background:
            return messages.Answer(refusal=_no_input("a background run cannot ask for it"))
        text, typed = f"[rank {rank}] {question.prompt}" if self._size > 1 else question.prompt, ""
        print(question.before, end="")
        sys.stdout.flush()
        self._observers.tell(lambda each: each.prompt(text, is_password=question.password))
        try:
            with self._interrupts.raising():
                self._interrupts.check()
                typed = (getpass.getpass if question.password else input)(text)
                return messages.Answer(typed)
        except KeyboardInterrupt:
            return messages.Answer(refusal=KeyboardInterrupt())
        except (EOFError, NotImplementedError, OSError, RuntimeError):
            return messages.Answer(refusal=_no_input("there is nobody to ask here"))
        finally:
            self._last, self._answered_at = rank, self._clock()
            self._observers.tell(lambda each: each.answered(f"{text}{'' if question.password else typed}\n"))


def _no_input(why: str) -> EOFError:
    return EOFError(f"The job wants input, but {why}. Pass the value in, and take out any breakpoint().")
