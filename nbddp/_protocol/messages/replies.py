"""From a rank to the kernel, when a job has ended."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

Span = tuple[int, int]  # offset and length


@dataclass
class Weights:
    """State dicts by model name, and which of the models an optimizer stepped."""

    delta: Span
    trained: list[str]
    left_out: dict[str, str] = field(default_factory=dict)  # other models that the job made, each with the reason


@dataclass
class RemoteWeight:
    """In a cell's `Weights`, in place of a tensor that stays sharded on the ranks."""

    token: Any  # names it as it is now, in `Changes.stored`
    shape: Any
    dtype: Any


@dataclass
class Returned:
    """The function returned. Each part lies in the attached segment, or has the reason why not."""

    value: Span | str
    own_value: Span | None = None  # the same value, made of the notebook's own models and optimizers
    update: Span | str | None = None
    weights: Weights | str | None = None
    states: Span | None = None  # of the optimizers and their like, by name
    notes: list[str] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)
    stepped: set[str] = field(default_factory=set)  # the sent parameters that this rank's optimizers hold
    gpu_peak: int = 0  # bytes
    metric_states: Span | None = None  # of torchmetrics' metrics, from the other ranks
    refers_to: list[Span] = field(default_factory=list)  # in the segment that the kernel sent


@dataclass
class HoldsShards(Returned):
    """In place of the result, from a rank that has a sharded model. It runs no collective until `JoinShards`.

    As the answer to that, it says that the shards cannot be joined, and `value` has the reason.
    """

    has_group: bool = True  # or else the job has destroyed it


@dataclass
class StoredValue:
    """The attached segment is the return value as a file, unless there is a reason why not. `Returned` follows."""

    why_not: str | None = None
    is_none: bool = False


@dataclass
class StoredStates:
    """The same for the state dicts of what the job trained. `Returned` or `Salvaged` follows."""

    why_not: str | None = None
    steps: int = 0  # of the job's optimizers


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
    module: str = "builtins"  # of its type
    notes: list[str] = field(default_factory=list)


@dataclass
class GpuMemory:
    """Who holds the memory of a rank's GPU, in bytes."""

    total: int
    free: int
    own: int
    processes: dict[int, int]  # by process id, as far as the driver tells


@dataclass
class Raised:
    """The job raised. The rank stays alive, so that its peers do not fail in turn."""

    error: RemoteError
    at: float  # time.time()
    from_peer: bool  # it looks like a lost connection, which another rank's failure would explain
    fatal: bool  # the rank can run nothing more
    gpu: GpuMemory | None = None  # if it ran out of it
    broke_device: bool = False  # every call to it fails from now on


@dataclass
class Locals:
    """For each frame of the last `Raised`, its variables: where they lie, or the repr of one that stayed."""

    frames: list[dict[str, Span | str]]


@dataclass
class Salvaging:
    """The rank can reach its weights, so `Salvaged` follows, however long they take to write."""


@dataclass
class Salvaged:
    weights: Weights | str
    needs_all: bool = False  # they are sharded, so each rank must be asked


@dataclass
class Ended:
    """The cell is over on this rank. If it raised, `Raised` came first."""

    loaded: bool  # the rank took the notebook's changes
    collectives: dict[str, int]  # how many it has begun, by process group
    keeps_frames: bool = False  # of its failure, for the debugger
    has_shards: bool = False
    has_group: bool = True  # or else the cell has destroyed it


@dataclass
class Stays:
    """Why a variable's value is not sent, and what of the notebook's it leads to."""

    type_name: str
    why: str
    can_pull: bool
    keys: list[int]
    reads: list[str]
    is_unread: bool = False  # under --keep: its bytes were not hashed, so all of them count as changed


@dataclass
class Changes:
    """What a cell did to a rank's variables. Only rank 0 sends a delta."""

    digests: dict[str, int | None]  # of each variable that changed; None for one that was deleted
    added: set[int]
    dropped: set[int]
    memory: tuple[int, int]  # bytes held: of the CPU's, and of the GPU's
    delta: Span | str | None = None
    stays: dict[str, Stays] = field(default_factory=dict)
    withheld: dict[str, list[int]] = field(default_factory=dict)  # by variable: its changed objects that are not sent
    new_bytes: int = 0  # of the tensors and arrays in the delta that the notebook has no memory for yet
    # Variables of which the notebook gets what is inside, each with DDP's options if it is DDP that is left behind.
    wrapped: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    wrapped_in: list[tuple[int, Any, dict[str, Any]]] = field(default_factory=list)  # the same, by key and attribute
    sharded: dict[str, dict[str, Any] | None] = field(default_factory=dict)  # by variable: the keywords of `prepare`
    weight_digests: dict[str, int] = field(default_factory=dict)  # of the variables that are models or optimizers
    metric_states: dict[int, dict[str, Any]] = field(default_factory=dict)  # of torchmetrics' metrics, by key
    weights: Weights | str | None = None
    notes: list[str] = field(default_factory=list)
    moved: set[int] = field(default_factory=set)  # keys of memory that went to the device
    gpu_peak: int = 0  # bytes
    # The keys of all sharded tensors that the notebook has on the meta device, and whether each is on disk as it is.
    on_meta: dict[int, bool] = field(default_factory=dict)
    stored: Span | None = None  # where `Collect.stores` has put such tensors, by token


@dataclass
class Description:
    pid: int
    device: str
    memory: tuple[int, int]
    variables: list[tuple[str, str, int]]  # name, type, and bytes of tensors and arrays


@dataclass
class Leaving:
    """The exit handlers have run, and the process has nothing left to do but end."""


Response = (
    Returned
    | StoredValue
    | StoredStates
    | Raised
    | Locals
    | Salvaging
    | Salvaged
    | Ended
    | Changes
    | Description
    | Leaving
)
