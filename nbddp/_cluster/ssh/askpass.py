"""Brings ssh's questions to the notebook: a password, a second factor, or whether to trust a new host's key.

ssh runs a small script of ours, which talks to the kernel through two named pipes in a private folder.
"""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path

from nbddp._security import private_folders

_SCRIPT = """#!/bin/sh
printf '%s:%s\\0' "$SSH_ASKPASS_PROMPT" "$1" >"${0%/*}/question"
[ "$SSH_ASKPASS_PROMPT" = none ] && exit
IFS= read -r answer <"${0%/*}/answer" && printf '%s\\n' "$answer"
"""
_LASTING = re.compile(r"pass(word|phrase)", re.IGNORECASE)
_ONE_TIME = re.compile(r"one.time|otp|code|token|factor", re.IGNORECASE)
_OF_A_KEY = "Enter passphrase for key"  # ssh's own words; it puts the host's name before those of a server

_remembered: dict[tuple[str, str], str] = {}  # in memory only, by host and question


class NobodyToAsk(Exception):
    """The text is ssh's question."""


class Askpass:
    """For one connection."""

    def __init__(self, host: str) -> None:
        self._host, self._asked, self._unread = host, set[tuple[str, str]](), b""
        self._lock = threading.Lock()
        self._folder = Path(tempfile.mkdtemp(prefix="askpass-", dir=private_folders.runtime()))
        script = self._folder / "askpass"
        script.write_text(_SCRIPT)
        script.chmod(0o700)
        self._pipes: list[int] = []
        for name in ("question", "answer"):
            os.mkfifo(self._folder / name, 0o600)
            self._pipes.append(os.open(self._folder / name, os.O_RDWR | os.O_NONBLOCK))
        # Before 8.4, ssh asks a program only if there is a display.
        self.env = {
            "SSH_ASKPASS": str(script),
            "SSH_ASKPASS_REQUIRE": "force",
            "DISPLAY": os.environ.get("DISPLAY", ":"),
        }

    def serve(self, *, may_ask: bool) -> bool:
        """Answer the next question, if one is waiting, and say whether there was one."""
        with self._lock:
            with contextlib.suppress(BlockingIOError):
                self._unread += os.read(self._pipes[0], 1 << 16) if self._pipes else b""
            if b"\0" not in self._unread:
                return False
            question, _, self._unread = self._unread.partition(b"\0")
        kind, _, text = question.decode(errors="replace").partition(":")
        if kind == "none":  # as in "Confirm user presence"
            print(f"{self._host}: {text}", file=sys.stderr, flush=True)
            return True
        answer = self._answer(text, is_secret=kind != "confirm" and "(yes/no" not in text, may_ask=may_ask)
        with self._lock:
            for pipe in self._pipes[1:]:
                os.write(pipe, answer.partition("\n")[0].encode() + b"\n")
        return True

    def _answer(self, text: str, *, is_secret: bool, may_ask: bool) -> str:
        key = "" if text.startswith(_OF_A_KEY) else self._host, text
        if key in self._asked:  # so it was wrong
            _remembered.pop(key, None)
        self._asked.add(key)
        if key in _remembered:
            return _remembered[key]
        if not may_ask:
            raise NobodyToAsk(text)
        *before, last = text.strip().splitlines() or [""]
        print(*before, sep="\n", end="\n" if before else "", flush=True)
        try:
            answer = (getpass.getpass if is_secret else input)(f"{last} ")
        except (EOFError, NotImplementedError, OSError, RuntimeError):
            raise NobodyToAsk(text) from None
        if is_secret and _LASTING.search(last) and not _ONE_TIME.search(last):
            _remembered[key] = answer
        return answer

    def forget_answers(self) -> None:
        """After a login that failed."""
        for key in self._asked:
            _remembered.pop(key, None)

    def close(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder, ignore_errors=True)
            while self._pipes:
                os.close(self._pipes.pop())
