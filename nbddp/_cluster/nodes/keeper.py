"""A small script beside the kernel, for what must happen even when the kernel is busy or dead.

    keeper.py relay KERNEL SECONDS COMMAND...   pass frames on to COMMAND, with heartbeats; end it with the kernel
    keeper.py guard KERNEL COMMAND...           run COMMAND once the kernel has died

A thread of the kernel's could not send the heartbeats: any cell may hold the GIL for minutes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time

_HEADER = 16  # as in `frames.py`
_HEARTBEAT = b"%016x\n" % 1
_LOOK_EVERY = 0.1
_GRACE = 1.5  # seconds for the command to end by itself, and again after SIGTERM


def relay(kernel: int, beats_every: float, command: list[str]) -> int:
    reading, writing = os.pipe()
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
    child = subprocess.Popen(command, stdin=reading)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.close(reading)
    os.dup2(nowhere, 1)  # so that the kernel sees the command's output end
    lock, is_over = threading.Lock(), False

    def write(*parts: bytes) -> None:
        with lock:
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(writing, rest) :]

    def beat() -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(beats_every)
                write(_HEARTBEAT)

    def pass_on() -> None:
        heart = threading.Thread(target=beat, daemon=True)
        with contextlib.suppress(OSError), open(0, "rb") as source:
            while len(header := source.read(_HEADER)) == _HEADER:
                write(header, source.read(int(header, 16)))
                if heart.ident is None:  # the first frame is for Python itself, which knows no heartbeats
                    heart.start()
        finish()

    def finish(*_: object) -> None:
        nonlocal is_over
        is_over = True

    signal.signal(signal.SIGTERM, finish)
    threading.Thread(target=pass_on, daemon=True).start()
    while not is_over and os.getppid() == kernel and child.poll() is None:
        time.sleep(_LOOK_EVERY)
    os.dup2(nowhere, writing)
    for end in (child.terminate, child.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE)
        end()
    return child.wait()


def guard(kernel: int, command: list[str]) -> int:
    while os.getppid() == kernel:
        time.sleep(5 * _LOOK_EVERY)
    return subprocess.call(command)


if __name__ == "__main__":
    if sys.argv[1] == "relay":
        os._exit(relay(int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]) % 256)
    os._exit(guard(int(sys.argv[2]), sys.argv[3:]))
