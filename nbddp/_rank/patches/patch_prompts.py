"""Patches to `input`, `getpass` and `breakpoint`, in ranks only: a rank has no keyboard, so they ask the notebook."""

from __future__ import annotations

import builtins
import functools
import io
import pdb
import sys
import types
from typing import Any

from nbddp._compat import library_files
from nbddp._protocol import messages
from nbddp._rank import failure, imports
from nbddp._rank.link import Link
from nbddp._rank.loop.training_loop import Loop


def install(link: Link, loop: Loop) -> None:
    def ask(prompt: object = "", stream: Any = None, *, password: bool = False) -> str:
        try:
            return _ask(link, messages.Prompt(str(prompt), password=password))
        except KeyboardInterrupt:
            loop.interrupter.struck = True
            raise

    def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
        debugger = _InAJob(link, loop)
        if header is not None:
            debugger.message(header)
        debugger.set_trace(sys._getframe(1))

    def patch_getpass(module: types.ModuleType) -> None:
        vars(module)["getpass"] = lambda prompt="Password: ", stream=None: ask(prompt, password=True)

    vars(builtins)["input"] = functools.wraps(input)(ask)
    sys.breakpointhook = pdb.set_trace = set_trace
    imports.after_import("getpass", patch_getpass)


def _ask(link: Link, prompt: messages.Prompt) -> str:
    line: str | None = link.ask(prompt)
    if line is None:
        raise EOFError("Only a rank's own process can ask for input, and only during a job. Pass the value in.")
    return line


class Debugger(pdb.Pdb):
    """What it prints goes with its next prompt, so that several ranks' sessions do not mix."""

    def __init__(self, link: Link) -> None:
        self._link, self._printed = link, io.StringIO()
        super().__init__(stdin=self, stdout=self._printed, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.prompt = ""

    def readline(self) -> str:
        before = self._printed.getvalue()
        self._printed.seek(0)
        self._printed.truncate()
        try:
            return _ask(self._link, messages.Prompt("(Pdb) ", before)) + "\n"
        except KeyboardInterrupt:
            return "continue\n"  # on to where the job stops
        except EOFError:
            self.set_continue()
            raise

    def stop_here(self, frame: types.FrameType) -> bool:
        return super().stop_here(frame) and not failure.is_ours(frame)

    def get_stack(self, *args: Any) -> tuple[list[tuple[types.FrameType, int]], int]:
        """Without nbddp's frames, and those that started the rank."""
        stack, current = super().get_stack(*args)
        first = next((at for at, (frame, _) in enumerate(stack) if not library_files.is_library(_file_of(frame))), 0)
        shown = [
            at for at in range(min(first, current), len(stack)) if at == current or not failure.is_ours(stack[at][0])
        ]
        return [stack[at] for at in shown], shown.index(current) if shown else 0

    def post_mortem(self, error: BaseException) -> None:
        chain = None
        for frame, line in reversed(failure.user_frames(error)):
            chain = types.TracebackType(chain, frame, frame.f_lasti, line)
        self.reset()
        self.interaction(None, chain)


def _file_of(frame: types.FrameType) -> str:
    name = frame.f_code.co_filename
    return library_files.PACKAGE if name.startswith(("<string>", "<frozen")) else name


class _InAJob(Debugger):
    def __init__(self, link: Link, loop: Loop) -> None:
        super().__init__(link)
        self._loop = loop
        self._has_quit = False

    def readline(self) -> str:
        # The stop that `q` asks for may come while pdb still runs, which swallows it and prompts again.
        return "quit\n" if self._has_quit else super().readline()

    def do_quit(self, arg: str) -> bool | None:
        """q(uit): stop the job on all ranks, as an interrupt does."""
        if not self._has_quit:
            self._has_quit = True
            self._link.ask(messages.Quit())
        if self._loop.stopper.has_optimizer or self._loop.draws:
            return self.do_continue("")  # on to the next place between two iterations
        self._loop.interrupter.struck = True
        self.set_quit()
        return True

    do_q = do_exit = do_quit
