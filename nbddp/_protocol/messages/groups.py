"""Between the kernel and the fork server."""

from __future__ import annotations

from dataclasses import dataclass

# To the fork server


@dataclass
class OpenGroup:
    """Serve a group of ranks on the attached channel, if the fork server's imports still fit `env`. Preload first."""

    env: dict[str, str]
    modules: list[str]


@dataclass
class StartRank:
    """Attached: the rank's channel, pipes for stdout, stderr and stack dumps and, if it serves the store, a socket."""

    rank: int


@dataclass
class Detach:
    """On a group's channel: start a process that outlives the kernel. It gets the attached channel."""

    entry: str  # `module:function`, which is given that channel's descriptor and its own fork server, if it has one


@dataclass
class Preload:
    """Import these once no group is open. Each is a module's name, or `module:name` for `from module import name`."""

    modules: list[str]


@dataclass
class KeepSpares:
    """Whenever no group is open, have this many ranks forked ahead of time."""

    count: int
    meanwhile: bool = False  # also while groups are open, as for a sweep's next trials


# From the fork server


@dataclass
class GroupOpened:
    scratch: str  # a folder that is removed with the group


@dataclass
class Importing:
    """If the fork server ends before its next such message, this library is unfit to preload. None is for "done"."""

    library: str | None


@dataclass
class ServerStale:
    """A variable that was read during the fork server's imports has changed."""


@dataclass
class Detached:
    """The attached channel of `Detach` has arrived."""


@dataclass
class RankStarted:
    rank: int
    pid: int


@dataclass
class RankExited:
    rank: int
    code: int | None  # negative for a signal; None when the fork server was lost with the rank
    detail: str = ""
    node: str = ""  # its name, on a cluster
