"""What the kernel needs of a place where ranks run, be it this machine or a cluster."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from nbddp._compat import library_files
from nbddp._devices import nccl
from nbddp._protocol import messages

# Called while there is nothing to do but wait, with the reason if the user should know it. It may raise to give up.
Waiting = Callable[[str | None], None]

# All that still counts once ranks are killed.
LAST_WORDS = (messages.Output, messages.Progress, messages.Alert, messages.LogRecord, messages.Ask)


class Event(NamedTuple):
    rank: int
    message: messages.FromRank
    fd: int | None = None  # of a segment; the receiver closes it


class Request(NamedTuple):
    nprocs: int  # on each node
    gpus: list[str]  # of each node; a cluster chooses its own, and gives as many
    env: dict[str, str]  # the user's own, for the ranks
    inherited: dict[str, str]  # the notebook's, as it was at the launch
    imports: list[str]  # as in `messages.Preload`
    is_restart: bool
    side_by_side: int = 1  # groups like this one, of which more will follow
    claimed: tuple[tuple[str, ...], ...] = ()  # for devices="free" on a cluster, each node's GPUs
    cwd: str = ""  # the notebook's


class Home(NamedTuple):
    """What a machine other than the notebook's has of its own."""

    cwd: str
    path: list[str]
    env: dict[str, str]
    notebook_env: dict[str, str] | None = None  # if it follows that: the notebook's, as `env` has it
    sees_notebook: bool = False  # its working directory


def with_changes(env: Mapping[str, str], old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """A node's variables, with what the notebook has changed of its own. Which GPUs there are stays the node's."""
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)} - {*nccl.CHOOSING_DEVICES}
    kept = {name: value for name, value in env.items() if name not in changed}
    return {**kept, **{name: new[name] for name in changed & new.keys()}}


class Seat(NamedTuple):
    """One node, as its ranks find it."""

    network: dict[str, str]  # environment variables
    gpus: list[str]  # as the variable that chooses them names them
    cores: int
    workarounds: list[nccl.Workaround]
    home: Home | None = None
    store_address: tuple[str, int] | None = None  # on the first node, if there are several
    node: int = 0
    is_resident: bool = False  # its ranks are a script's own processes, which have their variables and see all GPUs

    def adapt(self, surroundings: messages.Surroundings) -> messages.Surroundings:
        if (home := self.home) is None:
            return surroundings
        cwd, path, env = home.cwd, home.path, home.env
        if home.notebook_env is not None:
            env = with_changes(env, home.notebook_env, surroundings.env)
        if home.sees_notebook:
            own = (entry for entry in surroundings.path if not library_files.is_library(os.path.join(entry, "_")))
            cwd, path = surroundings.cwd, [*own, *path]
        return dataclasses.replace(surroundings, cwd=cwd, path=path, env=env, argv=[""])


class Transfer(NamedTuple):
    """Bytes that are under way between the notebook and the nodes."""

    nodes: str  # their names
    is_outgoing: bool
    done: int
    total: int


class Eviction(NamedTuple):
    """The scheduler is taking the nodes away."""

    why: str  # a sentence
    seconds: float  # that are probably left; 0 once the ranks are lost
    is_time_limit: bool = False
    is_final: bool = False  # somebody meant the job to end, so it must not queue again


class Conditions(NamedTuple):
    """What is to be known of the ranks' place at this moment."""

    allocation: str = ""  # as in "job 12, 1:52:10 left"
    eviction: Eviction | None = None
    transfer: Transfer | None = None


class Ranks(Protocol):
    size: int
    alive: set[int]
    pids: dict[int, int]
    seats: list[Seat]  # by rank

    def send(self, rank: int, message: messages.Order, fd: int | None = None) -> None: ...

    def poll(self, timeout: float) -> list[Event]:
        """What the ranks said and printed. A rank's last words come before the news of its death."""

    def conditions(self) -> Conditions: ...

    def preload(self, modules: list[str]) -> None: ...

    def close(self) -> list[Event]:
        """Kill the ranks that are left, wait until they are gone, and give what they still printed."""


class Cluster(Protocol):
    @property
    def nodes(self) -> int: ...

    @property
    def _is_this_machine(self) -> bool: ...

    def _where(self) -> str:
        """As in "2 Slurm nodes". Empty for this machine."""

    def _gpus_per_node(self) -> int: ...

    def _start(self, request: Request, waiting: Waiting) -> Ranks: ...

    def _for_another_process(self) -> Cluster:
        """The same place, of which this process then keeps nothing reserved."""

    def close(self) -> None: ...
