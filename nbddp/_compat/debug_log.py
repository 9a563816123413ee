"""The logger `nbddp`. With NBDDP_LOG set to a file, each process adds its story to that."""

from __future__ import annotations

import logging
import os

VARIABLE = "NBDDP_LOG"
log = logging.getLogger("nbddp")
log.setLevel(log.level or logging.INFO)  # a notebook that sets the root to DEBUG has not asked for this
_handlers: list[logging.FileHandler] = []


def switch(role: str) -> None:
    """Follow the variable. `role` names this process in each line."""
    while _handlers:
        log.removeHandler(old := _handlers.pop())
        old.close()
        log.setLevel(logging.INFO)
        log.propagate = True
    if name := os.environ.get(VARIABLE):
        # Other processes have other working directories.
        path = os.environ[VARIABLE] = os.path.abspath("nbddp.log" if name == "1" else os.path.expanduser(name))
        try:
            _handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            if role == "kernel":  # a node of a cluster need not have that folder
                raise OSError(f"{VARIABLE} must name a file that can be written: {error}") from None
            return
        _handlers[0].setFormatter(logging.Formatter(f"%(asctime)s {role} [%(process)d] %(message)s"))
        log.addHandler(_handlers[0])
        log.setLevel(logging.DEBUG)
        log.propagate = False
