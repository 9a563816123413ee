"""The byte stream to a node's agent, and the one that a command such as ssh or srun gives."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from nbddp._cluster.nodes import frames, keeper

BEATS_PER_TIMEOUT = 6
_LAST_BYTES = 4000


class Transport(Protocol):
    """It leads to a Python that was started with `-c handshake.BOOT`. The user of the two descriptors closes them."""

    reading: int
    writing: int

    def last_words(self) -> str:
        """The end of what was printed to stderr."""

    def close(self) -> None:
        """End what was started. It does not wait."""


def start_keeper(mode: str, *arguments: object, **options: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-IS", keeper.__file__, mode, str(os.getpid()), *map(str, arguments)]
    return subprocess.Popen(command, start_new_session=True, **options)  # out of reach of the kernel's interrupts


class CommandTransport:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], timeout: float) -> None:
        """The agent gives up after `timeout` seconds without a heartbeat."""
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115
        (self.reading, their_output), (their_input, self.writing) = os.pipe(), os.pipe()
        for pipe in (self.reading, self.writing):
            frames.widen(pipe)
        pipes = {"stdin": their_input, "stdout": their_output, "stderr": self._printed}
        try:
            self._keeper = start_keeper("relay", timeout / BEATS_PER_TIMEOUT, *command, env=env, **pipes)
        finally:
            os.close(their_input)
            os.close(their_output)

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(0.5)
        size = os.fstat(self._printed.fileno()).st_size
        return (
            os.pread(self._printed.fileno(), _LAST_BYTES, max(0, size - _LAST_BYTES)).decode(errors="replace").strip()
        )

    def close(self) -> None:
        self._keeper.terminate()
        threading.Thread(target=self._keeper.wait, name="nbddp-reaper", daemon=True).start()

    def __del__(self) -> None:
        self._printed.close()
