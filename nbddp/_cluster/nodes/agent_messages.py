"""What the kernel and a node's agent say to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbddp._cluster.base import Request
from nbddp._protocol import messages

# To the agent, about a group of ranks. Each group has a number, and an agent serves any number at once.


class OpenGroup(NamedTuple):
    """Start ranks, and answer with a `Seat` or an exception, as `News`."""

    group: int
    request: Request  # its `gpus` are this node's
    address: str  # of the first node
    is_first: bool
    has_peers: bool
    notebook: Notebook | None


class Notebook(NamedTuple):
    """For a node that follows the notebook, as a batch job would."""

    cwd: str
    first_env: dict[str, str]  # from which the agent's own was made
    env: dict[str, str]


class Deliver(NamedTuple):
    group: int
    rank: int  # the local one
    order: bytes  # pickled, since loading it might need torch


class CloseGroup(NamedTuple):
    """Kill its ranks, and answer with `Closed`."""

    group: int


# From the agent


class News(NamedTuple):
    group: int
    content: Any


class Heard(NamedTuple):
    rank: int
    message: messages.FromRank


class Started(NamedTuple):
    pids: dict[int, int]


class Closed(NamedTuple):
    last_words: list[Heard]


class Terminating(NamedTuple):
    """The agent got SIGTERM, and goes on. That is how Slurm announces a preemption."""


# Questions to the agent, each of which has an answer or raises


class Question(NamedTuple):
    number: int
    content: Any


class Answer(NamedTuple):
    number: int
    value: Any
    error: Exception | None = None


class Greet(NamedTuple):
    """The first one. It gives a `NodeInfo`."""

    timeout: float | None  # of the stream
    spool: str | None
    outlasts_sigterm: bool


class Interface(NamedTuple):
    name: str
    address: str
    netmask: str


class NodeInfo(NamedTuple):
    host: str
    address: str | None  # by which others probably know it
    interfaces: list[Interface]
    cores: int
    sees_spool: bool


class ReadClock(NamedTuple):
    """Gives `time.time()`."""


class ListGpus(NamedTuple):
    """Gives those that torch can use there, as the variable that chooses them names them."""


class ClaimGpus(NamedTuple):
    """Gives the UUIDs of free ones, or else `Busy`. They are held until `ReleaseGpus`, or the agent's end."""

    claim: int
    least: int
    most: int


class Busy(NamedTuple):
    holders: list[str]  # a line on each GPU


class ReleaseGpus(NamedTuple):
    claim: int


class FileCall(NamedTuple):
    """A function of `host_files.py`, for a detached run's folder."""

    function: str
    arguments: tuple[Any, ...]
