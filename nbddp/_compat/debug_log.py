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
    # Other threads log meanwhile, so the level is never DEBUG while lines go on to the root's handlers.
    old, new = _handlers[:], []
    try:
        new = _open(role)
    finally:
        if new:
            log.propagate = False
            log.addHandler(new[0])
            log.setLevel(logging.DEBUG)
        elif old:
            log.setLevel(logging.INFO)
            log.propagate = True
        _handlers[:] = new
        for handler in old:
            log.removeHandler(handler)
            handler.close()


def _open(role: str) -> list[logging.FileHandler]:
    if not (name := os.environ.get(VARIABLE)):
        return []
    # Other processes have other working directories.
    path = os.environ[VARIABLE] = os.path.abspath("nbddp.log" if name == "1" else os.path.expanduser(name))
    try:
        handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        if role == "kernel":  # a node of a cluster need not have that folder
            raise OSError(f"{VARIABLE} must name a file that can be written: {error}") from None
        return []
    handler.setFormatter(logging.Formatter(f"%(asctime)s {role} [%(process)d] %(message)s"))
    return [handler]
