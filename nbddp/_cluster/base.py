"""What the kernel needs of a place where ranks run, be it this machine or a Ray cluster."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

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


class Home(NamedTuple):
    """What a machine other than the notebook's has of its own."""

    cwd: str
    path: list[str]
    env: dict[str, str]


class Seat(NamedTuple):
    """One node, as its ranks find it."""

    network: dict[str, str]  # environment variables
    gpus: list[str]  # as the variable that chooses them names them
    cores: int
    workarounds: list[nccl.Workaround]
    home: Home | None = None
    store_address: tuple[str, int] | None = None  # on the first node, if there are several

    def adapt(self, surroundings: messages.Surroundings) -> messages.Surroundings:
        return (
            surroundings if self.home is None else dataclasses.replace(surroundings, **self.home._asdict(), argv=[""])
        )


class Ranks(Protocol):
    size: int
    alive: set[int]
    pids: dict[int, int]
    seats: list[Seat]  # by rank

    def send(self, rank: int, message: messages.Order, fd: int | None = None) -> None: ...

    def poll(self, timeout: float) -> list[Event]:
        """What the ranks said and printed. A rank's last words come before the news of its death."""

    def preload(self, modules: list[str]) -> None: ...

    def close(self) -> list[Event]:
        """Kill the ranks that are left, wait until they are gone, and give what they still printed."""


class Cluster(Protocol):
    nodes: int
    _is_this_machine: bool

    def _gpus_per_node(self) -> int: ...

    def _start(self, request: Request, waiting: Waiting) -> Ranks: ...

    def _for_another_process(self) -> Cluster:
        """The same place, of which this process then keeps nothing reserved."""

    def close(self) -> None: ...
