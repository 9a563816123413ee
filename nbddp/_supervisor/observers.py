"""Those who are told what a job does: the display, the recorder, the user's log handlers. None can harm the job."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._run.images import LoggedImage
from nbddp._run.metrics import Record


class Observer:
    """Each overrides what it needs."""

    label = "The display"

    def refresh(self, *, at_once: bool = False) -> None:
        """The status may have changed."""

    def output(self, rank: int, text: str) -> None:
        """All that any rank prints."""

    def write(self, rank: int | None, stream: str, text: str) -> None:
        """The part of that which the user is to see. `rank` is None for text that names its ranks itself."""

    def note(self, text: str) -> None:
        """A warning of nbddp's."""

    def remark(self, text: str) -> None:
        """A note that is no warning."""

    def show(self, rank: int, output: messages.Show) -> None: ...

    def prompt(self, text: str, *, is_password: bool) -> None:
        """The user is about to be asked for a line of input, and the supervisor stands still until they answer."""

    def answered(self, echo: str) -> None:
        """That prompt is over. `echo` is what a terminal would now show of it."""

    def log_record(self, record: messages.LogRecord) -> None: ...

    def metrics(self, rank: int, logged: list[Record]) -> None: ...

    def png(self, image: messages.Png) -> None:
        """An image as it was logged."""

    def image(self, image: LoggedImage) -> None:
        """The same, once it is in the run's folder."""

    def attempt(self) -> None:
        """Ranks are about to run the job, for the first time or after a restart."""

    def rewind(self, times: dict[int, float]) -> None:
        """As in `messages.Rewind`."""

    def drawn_to(self, message: messages.DrawnTo) -> None: ...

    def failure(self, text: str) -> None: ...

    def close(self) -> None: ...


class Observers:
    def __init__(self, *observers: Observer) -> None:
        self._on = list(observers)

    def add(self, observer: Observer) -> None:
        self._on.append(observer)

    def tell(self, news: Callable[[Observer], None]) -> None:
        for observer in self._on:
            try:
                news(observer)
            except Exception as error:
                self._switch_off(observer, error)

    def note(self, text: str) -> None:
        log.debug("note: %s", text)
        self.tell(lambda each: each.note(text))

    def refresh(self) -> None:
        self.tell(lambda each: each.refresh())

    def _switch_off(self, observer: Observer, error: Exception) -> None:
        if observer in self._on:
            self._on = [each for each in self._on if each is not observer]
            log.debug("%s raised", observer.label, exc_info=error)
            self.note(f"{observer.label} failed ({type(error).__name__}: {error}), so it is off. The run goes on.")

    def close(self) -> None:
        """The first, which is the display, goes last, and can say what the others met."""
        with contextlib.ExitStack() as in_reverse:
            for observer in self._on:
                in_reverse.callback(self._close, observer)
        del self._on[1:]  # they refer to this, and that cycle would keep a dropped run's weights

    def _close(self, observer: Observer) -> None:
        try:
            observer.close()
        except Exception as error:
            self._switch_off(observer, error)
