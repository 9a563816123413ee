"""One output area per run: a widget, HTML that is updated, or lines of text."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import time
from typing import Any

from nbddp._launch.run import RunState
from nbddp._notebook import render, shell
from nbddp._protocol import messages

_FIRST_AFTER = 0.3  # seconds; a launch that is over by then has nothing to watch
_LIVE_EVERY = 0.2
_TEXT_EVERY = 5.0
_NO_WIDGETS = ("KAGGLE_KERNEL_RUN_TYPE", "SAGEMAKER_INTERNAL_IMAGE_URI")  # where they often fail to render


def choose(mode: str) -> type[Quiet]:
    if mode == "none":
        return Quiet
    if mode == "text" or not shell.has_front_end():
        return Text
    has_widgets = importlib.util.find_spec("ipywidgets") is not None
    if mode == "widget" and not has_widgets:
        raise ModuleNotFoundError('display="widget" needs ipywidgets: pip install ipywidgets, or use display="html".')
    unreliable = mode == "auto" and any(name in os.environ for name in _NO_WIDGETS)
    return Html if mode == "html" or unreliable or not has_widgets else Widget


class Quiet:
    """No progress. What the job prints, and nbddp's notes, still appear."""

    every = math.inf

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._due = state.started + _FIRST_AFTER if self.every < math.inf else math.inf
        self._drawn = False
        self._mid_line: set[tuple[int, str]] = set()
        self.result: messages.Show | None = None  # a cell's last value

    def refresh(self) -> None:
        now = time.monotonic()
        first_bar = bool(self._state.bars) and not self._drawn and self.every < math.inf
        if (now >= self._due or first_bar) and self._state.status == "running":
            self._due, self._drawn = now + self.every, True
            self._draw()

    def write(self, rank: int, stream: str, text: str) -> None:
        if len(self._state.shown) > 1:
            lines = text.splitlines(keepends=True)
            text = "".join(
                line if index == 0 and (rank, stream) in self._mid_line else f"[{rank}] {line}"
                for index, line in enumerate(lines)
            )
            (self._mid_line.discard if text.endswith("\n") else self._mid_line.add)((rank, stream))
        self._print(stream, text)

    def _print(self, stream: str, text: str) -> None:
        getattr(sys, stream).write(text)

    def note(self, text: str) -> None:
        self._print("stderr", f"nbddp: {text}\n")

    def remark(self, text: str) -> None:
        """A note that is no warning."""
        if shell.has_front_end():
            self.show(0, messages.Show({"text/html": render.remark_html(text), "text/plain": text}), labelled=False)
        else:
            self._print("stdout", f"{text}\n")

    def show(self, rank: int, output: messages.Show, *, labelled: bool = True) -> None:
        current = shell.current()
        if output.action == "result" and len(self._state.shown) == 1:
            self.result = output
        elif current is None:
            self.write(rank, "stdout", f"{output.data.get('text/plain', '')}\n")
        elif output.action == "clear":
            current.display_pub.clear_output(**output.metadata)
        else:
            if labelled and len(self._state.shown) > 1 and output.action != "update":
                self._print("stdout", f"[{rank}]\n")
            transient = {} if output.display_id is None else {"display_id": output.display_id}
            current.display_pub.publish(
                output.data, output.metadata, transient=transient, update=output.action == "update"
            )

    @property
    def _has_summary(self) -> bool:
        """A quick cell shows its own output and nothing else, as any cell does."""
        state = self._state
        return not state.is_cell or self._drawn or bool(state.bars or state.metrics)

    def close(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()

    def _draw(self) -> None:
        raise NotImplementedError


class Text(Quiet):
    every = _TEXT_EVERY

    def _draw(self) -> None:
        open_bars = (render.bar_text(bar) for bar in render.bars(self._state) if not bar.closed)
        print(" | ".join([render.status_text(self._state), *open_bars]), file=sys.stderr, flush=True)

    def close(self) -> None:
        sys.stdout.flush()
        if self._has_summary:
            print(render.text(self._state), file=sys.stderr, flush=True)


class Html(Quiet):
    every = _LIVE_EVERY

    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._handle: Any = None

    def _publish(self, bundle: dict[str, Any]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)

    def _static(self) -> dict[str, Any]:
        return {"text/html": render.html(self._state), "text/plain": render.text(self._state)}

    def _draw(self) -> None:
        self._publish(self._static())

    def _print(self, stream: str, text: str) -> None:
        if self._handle is None and self._has_summary:
            self._publish(self._static())  # the run's place is above what it prints
        super()._print(stream, text)

    def close(self) -> None:
        if self._has_summary:
            # With no trace of a widget, which a saved notebook would reopen as "model not found".
            self._publish(self._static())


class Widget(Html):
    def __init__(self, state: RunState) -> None:
        super().__init__(state)
        self._panel: Any = None

    def _draw(self) -> None:
        from nbddp._notebook.widget import Panel

        is_new = self._panel is None
        self._panel = self._panel or Panel()
        self._panel.show(self._state)
        if is_new:
            self._publish(
                {**self._static(), **self._panel.box._repr_mimebundle_(), "text/plain": render.text(self._state)}
            )

    def close(self) -> None:
        super().close()
        if self._panel is not None:
            self._panel.close()
