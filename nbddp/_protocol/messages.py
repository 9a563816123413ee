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
    library_settings: dict[tuple[str, str], Any]  # such as PIL.ImageFile's LOAD_TRUNCATED_IMAGES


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
class Forget:
    """The notebook no longer has these variables, or the objects under these keys."""

    names: list[str]
    keys: list[int]


@dataclass
class RunCell:
    """Take the changes in the attached segment, and run the cell that is the parcel's value."""

    parcel: Span
    round: int
    reached: list[str]  # the variables that the cell may use
    surroundings: Surroundings | None  # if they changed
    seed: int | None
    shows: bool  # whether this rank's rich output is wanted


@dataclass
class Interrupt:
    """Raise KeyboardInterrupt in the job. With `unblock`, also break the collectives that it may wait in."""

    unblock: bool


@dataclass
class Collect:
    """The cell has ended on all ranks: report what it changed."""

    recover: bool = False  # it ended early, so first make the replicas equal
    regroup: bool = False  # and before that, replace the process group


@dataclass
class Pull:
    """Send one variable, whatever its size. Ranks other than 0 send a copy."""

    name: str


@dataclass
class Retract:
    """The kernel could not load the last `Changes`."""


@dataclass
class Describe:
    """Answer with a `Description`."""


@dataclass
class Shown:
    """The last `Show` is on the page, so what the rank prints next comes after it."""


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
class Show:
    """Rich output, as IPython's `display` makes it."""

    data: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    action: str = "display"  # or "update", "clear", or "result" for a cell's last expression


@dataclass
class Note:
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
    fatal: bool  # the rank can run nothing more


@dataclass
class Salvaged:
    weights: Weights | str


@dataclass
class Ended:
    """The cell is over on this rank. If it raised, `Raised` came first."""

    loaded: bool  # the rank took the notebook's changes
    collectives: dict[str, int]  # how many it has begun, by process group


@dataclass
class Stays:
    """Why a variable's value is not sent, and what of the notebook's it leads to."""

    type_name: str
    why: str
    can_pull: bool
    keys: list[int]
    reads: list[str]


@dataclass
class Changes:
    """What a cell did to a rank's variables. Only rank 0 sends a parcel."""

    digests: dict[str, int | None]  # of each variable that changed; None for one that was deleted
    added: set[int]
    dropped: set[int]
    memory: tuple[int, int]  # bytes held: of the CPU's, and of the GPU's
    parcel: Span | str | None = None
    stays: dict[str, Stays] = field(default_factory=dict)
    withheld: dict[int, str] = field(default_factory=dict)  # changed objects that are not sent, and who holds each
    wrapped: list[str] = field(default_factory=list)  # variables of which the notebook gets the bare model
    weights: Weights | str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Description:
    pid: int
    device: str
    memory: tuple[int, int]
    variables: list[tuple[str, str, int]]  # name, type, and bytes of tensors and arrays
