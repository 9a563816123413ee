"""`SSHCluster`."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import wait

from nbddp._cluster.base import Request, Waiting
from nbddp._cluster.nodes import agent_messages as wire
from nbddp._cluster.nodes import reservations
from nbddp._cluster.nodes.node import Node, gpus_of, numbers, results
from nbddp._cluster.nodes.remote_cluster import Place, RemoteCluster, TrialPlace, check_seconds
from nbddp._cluster.ssh import connections
from nbddp._cluster.ssh.connections import Login
from nbddp._devices.claims import Claim


class SSHCluster(RemoteCluster):
    """Machines that you reach by ssh: `notebook_launch(fn, nprocs=4, cluster=SSHCluster(["gpu1", "me@gpu2"]))`.

    In a cell it is `%%ddp 4 --cluster NAME`. `nprocs` is per host. It runs the system's ssh, so your config, agent,
    jump hosts and known hosts hold, and a password is asked for in the notebook. The hosts need no nbddp, and no
    shared disk. The connections stay up until `close()` or the kernel's end.

    hosts: one or several, each as for ssh. A detached run lives on the first.
    python: the path of a Python on the hosts, of the notebook's version, with torch and nbddp's dependencies.
    timeout: seconds of silence after which a connection counts as lost, and the ranks end.
    """

    __module__ = "nbddp"
    _assigns_gpus = False

    def __init__(
        self, hosts: str | Sequence[str], *, python: str | os.PathLike[str] = "python3", timeout: float = 30.0
    ) -> None:
        listed = [hosts] if isinstance(hosts, str) else hosts
        if not isinstance(listed, (list, tuple)) or not listed:
            raise TypeError(f'hosts must be a host or a list of them, such as ["gpu1", "me@gpu2"], not {hosts!r}.')
        self.hosts = tuple(map(connections.check_host, listed))
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("hosts has one of them twice. List each once: nprocs says how many ranks each gets.")
        self.nodes, self.python = len(self.hosts), connections.check_python(python)
        self._logins = [Login(host, self.python, check_seconds("timeout", timeout, 1)) for host in self.hosts]
        if shutil.which("ssh") is None:
            raise FileNotFoundError("SSHCluster needs OpenSSH's ssh on the PATH. Install it, as openssh-client.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SSHCluster) and self._logins == other._logins

    def __hash__(self) -> int:
        return hash(self.hosts)

    def __repr__(self) -> str:
        return f"SSHCluster({list(self.hosts)!r}, python={self.python!r})"

    def close(self) -> None:
        """End the connections. One that has ranks up ends with them, and detached runs go on. It stays usable."""
        reservations.retire(lambda each: each.key in self._logins)

    def _where(self, node: int | None = None) -> str:
        hosts = self.hosts if node is None else [self.hosts[node]]
        return ", ".join(hosts) if len(hosts) <= 3 else f"{len(hosts)} hosts"

    @contextlib.contextmanager
    def _connected(self, count: int | None = None) -> Iterator[list[Node]]:
        """The agents of all hosts, or of the first so many. In the main thread this may ask the user."""
        opened = connections.open_all(self._logins[:count], lambda _: None, may_ask=not self._logins[0].is_here)
        try:
            yield [each.node for each in opened]
        finally:
            for each in opened:
                each.give_back()

    def _reach(self) -> None:
        with self._connected():
            pass

    def _gpus_per_node(self) -> int:
        with self._connected() as nodes:
            return min(map(len, gpus_of(nodes)))

    def _for_trials(self, nprocs: int, gpus: int | None, most: int | None, count: int) -> list[TrialPlace]:
        if gpus is not None:
            return self._shares((gpus or self._gpus_per_node()) // nprocs, most, count)
        with self._connected() as nodes:
            return self._shares(most or min(node.info.cores for node in nodes) // nprocs, most, count)

    def _reserve(self, request: Request, waiting: Waiting, node: int | None) -> list[Place]:
        logins = self._logins if node is None else [self._logins[node]]
        return [(each, each.node) for each in connections.open_all(logins, waiting, may_ask=False)]

    def _claim_free(self, node: int, least: int, most: int, claim: Claim) -> dict[int, str] | list[str]:
        """Add free GPUs of one host to a claim, and give their UUIDs by index. Or else a line on each that is held."""
        with self._connected() as nodes:
            agent, number = nodes[node], next(numbers)
            claim.elsewhere.append(lambda: agent.stream.send(wire.ReleaseGpus(number)))
            (found,) = results([agent.ask(wire.ClaimGpus(number, least, most))])
        return [f"{agent.name}, {line}" for line in found.holders] if isinstance(found, wire.Busy) else dict(found)

    def _tell_the_first_host(self, function: str, *arguments: object) -> None:
        """Call one of `host_files.py` if there is a connection, and wait only briefly."""
        for each in reservations.held(connections.Connection):
            if each.key == self._logins[0]:
                wait([each.node.ask(wire.FileCall(function, arguments))], timeout=1)

    def _for_another_process(self) -> SSHCluster:
        """For a process on the first host."""
        other = copy.copy(self)
        other._logins = [self._logins[0]._replace(is_here=True), *self._logins[1:]]
        return other
