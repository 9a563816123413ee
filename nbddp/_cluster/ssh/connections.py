"""One host's agent, behind one run of the system's ssh. It stays up until it is closed or lost."""

from __future__ import annotations

import os
import re
import shlex
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import wait
from typing import NamedTuple

from nbddp._cluster.base import Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import handshake, reservations
from nbddp._cluster.nodes.byte_streams import CommandTransport
from nbddp._cluster.nodes.node import Loss, Node
from nbddp._cluster.ssh.askpass import Askpass, NobodyToAsk

# No terminal, and none of the forwards or the command that the user's config has for working on that host by hand.
_SSH = ("ssh", "-T", "-x", "-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none")
_HOST = re.compile(r"(ssh://)?(\w[\w.@+-]*@)?[\w\[:][\w.:%+\[\]-]*", re.ASCII)
_LOGIN_WAIT = 60.0  # seconds since ssh was started or last answered, which may be spent on a phone


class Login(NamedTuple):
    """Clusters with an equal one share the connection."""

    host: str
    python: str
    timeout: float
    is_here: bool = False  # for a detached run's supervisor, which is on this host itself


def check_host(host: object) -> str:
    """ssh passes a host's name to the shell commands in its config, so it must have nothing that a shell would read."""
    if not isinstance(host, str) or not _HOST.fullmatch(host):
        raise ValueError(
            f'{host!r} is no host. Give it as for ssh, such as "gpu1", "me@gpu2" or "ssh://me@gpu2:2222", and put '
            "other options into ~/.ssh/config."
        )
    return host


def check_python(python: object) -> str:
    if not isinstance(python, (str, os.PathLike)):
        raise TypeError(f'python must be a path on the hosts, such as "~/venv/bin/python", not {python!r}.')
    path = str(os.fspath(python))
    if not path or path.startswith("-") or not path.isprintable() or "\\" in path:  # login shells differ on these
        raise ValueError(f'python must be a path on the hosts, such as "~/venv/bin/python", not {python!r}.')
    return path


def _quoted(path: str) -> str:
    """Only a home folder at its start is left to the host's shell."""
    home = re.match(r"~[\w.-]*/", path, re.ASCII)
    return shlex.quote(path) if home is None else home[0] + shlex.quote(path[home.end() :])


class Connection(reservations.Reservation):
    def __init__(self, login: Login) -> None:
        """Start ssh. `log_in` waits for it."""
        super().__init__(login, None)  # it costs nobody anything, and a new one may need a second factor
        self.login, self.askpass, self.quiet_since = login, Askpass(login.host), time.monotonic()
        command = [*_SSH, "--", login.host, f"exec {_quoted(login.python)} -c {shlex.quote(handshake.BOOT)}"]
        if login.is_here:
            command = [sys.executable, "-c", handshake.BOOT]
        transport = CommandTransport(command, {**os.environ, **self.askpass.env}, login.timeout)
        self.node = Node(login.host, transport, self._explain, timeout=login.timeout)
        self.node.ready.add_done_callback(lambda _: self.askpass.close())
        self.nodes = [self.node]

    def _explain(self, node: Node, loss: Loss) -> str:
        printed = f"\n{loss.last_words}" if loss.last_words else ""
        if not node.has_answered:
            self.askpass.forget_answers()
            return (
                f"ssh could not run {self.login.python} on {node.name}. See that `ssh {node.name}` works, and that "
                f"`python` is the path of a Python there.{printed}"
            )
        if not loss.had_started:
            return f"nbddp's agent did not start on {node.name}.{printed}"
        if loss.silent_for is not None:
            return f"the connection to {node.name} has been silent for {loss.silent_for:g} s."
        return f"the connection to {node.name} was closed.{printed}"


def open_all(logins: Sequence[Login], waiting: Waiting, *, may_ask: bool) -> list[Connection]:
    """Become a user of a connection to each host. Those that are missing are made side by side."""
    may_ask = may_ask and threading.current_thread() is threading.main_thread()
    opened: list[Connection] = []
    try:
        for login in logins:
            with reservations.one_at_a_time(login, waiting):
                opened.append(reservations.reuse(Connection, login, bool) or reservations.add(Connection(login)))
        while starting := [each for each in opened if not each.node.ready.done()]:
            for each in starting:
                _attend_to(each, may_ask=may_ask)
            if any(each.node.ready.done() and each.node.ready.exception() for each in opened):
                break
            wait([each.node.ready for each in starting], 0.02)
            waiting(None)
        for each in opened:
            if each.node.ready.done():
                each.node.ready.result()
    except BaseException as error:
        if isinstance(error, StartError) and logins[0].is_here:
            context = f"A detached run is supervised on {logins[0].host}, which must reach the other hosts by itself."
            error.args = (f"{context} There, {error}",)
        for each in opened:
            each.is_retired |= not each.node.ready.done()
            each.give_back()
        raise
    return opened


def _attend_to(connection: Connection, *, may_ask: bool) -> None:
    host = connection.login.host
    try:
        if connection.askpass.serve(may_ask=may_ask):
            for each in reservations.held(Connection):  # the others' questions have waited meanwhile
                each.quiet_since = time.monotonic()
    except NobodyToAsk as question:
        raise StartError(
            f"ssh to {host} has a question, and there is nobody to ask here. Set up a key for that host, and log in "
            f"to it once by hand. It asked:\n{question}"
        ) from None
    patience = max(_LOGIN_WAIT, connection.login.timeout)
    if not connection.node.has_answered and time.monotonic() > connection.quiet_since + patience:
        raise StartError(f"{host} has not answered within {patience:g} s. See that `ssh {host}` works.")
