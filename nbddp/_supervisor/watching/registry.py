"""This user's live runs on this machine: a socket and a small file for each, in a folder that nobody else can enter.

A run is alive if its socket takes a connection. So no process id is trusted, and what a killed run left is removed by
the next to look.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbddp._security import private_folders
from nbddp._storage import files

VARIABLE = private_folders.RUNTIME_VARIABLE
_LONGEST = 60  # of the folder's path; with a run's id, a socket's path may have 103 bytes


def folder() -> Path:
    path = private_folders.runtime()
    if len(os.fsencode(path)) > _LONGEST:
        raise OSError(f"{path} is too long a path for sockets. Set {VARIABLE} to one of at most {_LONGEST} bytes.")
    return path


class Entry:
    def __init__(self, run_id: str, facts: dict[str, Any]) -> None:
        self._socket_file = folder() / f"{run_id}.sock"
        self._facts: dict[str, Any] = {}
        self.listener = socket.socket(socket.AF_UNIX)
        _open.add(self.listener)
        early = self._socket_file.with_suffix(".new")  # until it listens, it would pass for a dead run's
        early.unlink(missing_ok=True)
        self.listener.bind(os.fspath(early))
        self.listener.listen(128)
        self.listener.setblocking(False)
        early.replace(self._socket_file)
        self.publish(facts)

    def publish(self, facts: dict[str, Any]) -> None:
        if facts != self._facts:
            self._facts, early = facts, self._socket_file.with_suffix(".new")
            early.write_text(json.dumps(facts))
            early.replace(self._socket_file.with_suffix(".json"))

    def close(self) -> None:
        _remove(self._socket_file)
        self.listener.close()


def _remove(socket_file: Path) -> None:
    for suffix in (".json", ".new", ".sock"):
        socket_file.with_suffix(suffix).unlink(missing_ok=True)


def connect(run_id: object) -> socket.socket | None:
    """None if the run is not alive here. Raises BlockingIOError if it is, but has long stopped answering."""
    if not isinstance(run_id, str) or not re.fullmatch("[0-9a-f]{32}", run_id):
        return None
    path = folder() / f"{run_id}.sock"
    with contextlib.ExitStack() as unless_connected:
        connection = unless_connected.enter_context(socket.socket(socket.AF_UNIX))
        connection.setblocking(False)
        try:
            connection.connect(os.fspath(path))
        except ConnectionRefusedError:
            _remove(path)
        except FileNotFoundError:
            pass
        else:
            unless_connected.pop_all()
            return connection
    return None


def facts_of(run_id: object) -> dict[str, Any] | None:
    """Those of a run that is alive here."""
    with contextlib.suppress(BlockingIOError):
        if (connection := connect(run_id)) is None:
            return None
        connection.close()
    return files.read_json(folder() / f"{run_id}.json")


def live(is_wanted: Callable[[dict[str, Any]], bool] = lambda _: True) -> dict[str, dict[str, Any]]:
    """The facts of the runs that are alive here, by id. Only the sockets of the wanted ones are tried."""
    paths = sorted(folder().glob("*.sock"))
    wanted = (path.stem for path in paths if is_wanted(files.read_json(path.with_suffix(".json"))))
    return {run_id: facts for run_id in wanted if (facts := facts_of(run_id))}


def detached_runs() -> list[dict[str, Any]]:
    return [facts for facts in live().values() if facts.get("detached")]


_open: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    """A kernel's loader workers would make its run look alive."""
    for listener in list(_open):
        listener.close()


os.register_at_fork(after_in_child=_close_in_child)
