"""Everything that the kernel, the host and the ranks say to each other.

Messages are small. Objects travel in a shared-memory segment whose descriptor comes with the message,
and a `Span` says where in the segment they lie.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Span = tuple[int, int]  # offset and length

# Kernel to host


@dataclass
class OpenGroup:
    """Serve a group of ranks on the attached channel, if the host's imports still fit `env`."""

    env: dict[str, str]


@dataclass
class StartRank:
    """Attached: the rank's channel, stdout, stderr and, for rank 0, the store's listening socket."""

    rank: int


@dataclass
class Preload:
    """A job imported these modules; the next one probably will too."""

    modules: list[str]


# Host to kernel


@dataclass
class GroupOpened:
    scratch: str  # a folder that is removed with the group


@dataclass
class HostStale:
    """A variable that was read during the host's imports has changed."""


@dataclass
class RankStarted:
    rank: int
    pid: int


@dataclass
class RankExited:
    rank: int
    code: int | None  # negative for a signal; None when the host was lost with the rank
    detail: str = ""


# Kernel to rank


@dataclass
class UserModule:
    """One of the user's own modules, which a rank reads from disk."""

    file: str
    settings: dict[tuple[str, ...], Any]  # what the notebook set on it, by attribute path


@dataclass
class Surroundings:
    """The state of the kernel's process that code depends on."""

    cwd: str
    path: list[str]
    argv: list[str]
    env: dict[str, str]
    torch_settings: dict[str, Any]
    warning_filters: list[tuple[str, str, str, str, int]]
    modules: dict[str, UserModule]


@dataclass
class Setup:
    """A rank's first message: who it is."""

    rank: int
    local_rank: int
    world_size: int
    gpu: int | None  # among the GPUs that `env` makes visible
    backend: str
    timeout: float | None
    seed: int
    deterministic: bool
    threads: int | None
    env: dict[str, str]  # on top of the kernel's
    surroundings: Surroundings


@dataclass
class Call:
    """Call the function in the attached segment."""

    parcel: Span
    pass_rank: bool
    in_place: bool


@dataclass
class Salvage:
    """The job will not finish: send the weights as they are."""


@dataclass
class Exit:
    """Run the exit handlers and end."""


# Rank to kernel


@dataclass
class Output:
    stream: str  # "stdout" or "stderr"
    text: str


@dataclass
class Bar:
    """One tqdm bar."""

    id: int
    label: str
    done: float
    total: float | None
    stats: str
    closed: bool = False
    leave: bool = True


@dataclass
class Progress:
    bars: list[Bar]
    metrics: list[tuple[str, int, float, float]]  # name, step, value, time


@dataclass
class Weights:
    """State dicts by model name, and which of the models an optimizer stepped."""

    parcel: Span
    trained: list[str]


@dataclass
class Returned:
    """The function returned. Each part lies in the attached segment, or has the reason why not."""

    value: Span | str
    own_value: Span | None = None  # the same value, made of the notebook's own models and optimizers
    update: Span | str | None = None
    weights: Weights | str | None = None
    notes: list[str] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    first_line: int  # the function's
    module: str


@dataclass
class RemoteError:
    """An exception, in a form that survives even if its object does not."""

    forms: list[Span]  # from the whole object down to its class and text; the first that loads is used
    type_name: str
    text: str
    frames: list[Frame]
    cause: RemoteError | None
    explicit_cause: bool


@dataclass
class Raised:
    """The job raised. The rank stays alive, so that its peers do not fail in turn."""

    error: RemoteError
    at: float  # time.time()
    from_peer: bool  # it looks like a lost connection, which another rank's failure would explain


@dataclass
class Salvaged:
    weights: Weights | str
