"""From the kernel to a rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._devices.random_states import Streams
from nbddp._protocol.messages.peeks import Peek
from nbddp._protocol.messages.replies import Span


@dataclass
class UserModule:
    """One of the user's own modules, which a rank reads from disk unless its source comes along."""

    file: str
    settings: dict[tuple[str, ...], Any]  # what the notebook set on it, by attribute path
    source: bytes | None = None
    load: int = 0  # when the kernel last ran it, counted over all such modules
    is_autoreloaded: bool = False


@dataclass
class Surroundings:
    """The state of the kernel's process that code depends on."""

    cwd: str
    cwd_inode: int  # another one means that the folder was deleted and made again
    path: list[str]
    argv: list[str]
    env: dict[str, str]
    torch_settings: dict[str, Any]
    warning_filters: list[tuple[str, str, str, str, int]]
    modules: dict[str, UserModule]
    library_settings: dict[tuple[str, str], Any]  # as in `_transfer/library_settings.py`
    log_levels: dict[str, int]  # by logger; "" is the root
    handled_loggers: list[str]  # those that have a handler in the notebook that is not the console


@dataclass
class Setup:
    """A rank's first message: who it is."""

    rank: int
    local_rank: int
    world_size: int
    gpu: int | None  # among the GPUs that `env` makes visible
    backend: str
    timeout: float | None
    deterministic: bool
    threads: int | None
    env: dict[str, str]  # on top of the kernel's
    surroundings: Surroundings
    authkey: bytes | None  # the kernel's, which a multiprocessing.Manager asks for
    store_address: tuple[str, int] | None  # where rank 0 serves the store, if there are several nodes
    secret: bytes = field(repr=False)  # of this group of ranks, with which they sign what they send each other


@dataclass
class Call:
    """Call the function in the attached segment."""

    delta: Span
    seed: int
    pass_rank: bool = False
    independent: bool = False  # the ranks' models are meant to differ
    auto: bool = False
    streams: Streams | None = None  # the notebook's, for such a job to go on with
    in_place: bool = False
    stores: bool = False  # the result for the run's folder: see `StoredValue` and `StoredStates`
    sends_back: bool = True  # the result for the kernel


@dataclass
class Forget:
    """The notebook no longer has these variables, or the objects under these keys."""

    names: list[str]
    keys: list[int]


@dataclass
class RunCell:
    """Take the changes in the attached segment, and run the cell that is the delta's value."""

    delta: Span
    round: int
    reached: list[str]  # the variables that the cell may use
    surroundings: Surroundings | None  # if they changed
    seed: int | None
    shows: bool  # whether this rank's rich output is wanted
    next_steps: dict[str, int]  # for `log`, where new ranks go on in a folder that has metrics
    has_code: bool  # a push has none


@dataclass
class Hold:
    """Answer with a `Position`, and wait at the next place between two iterations."""


@dataclass
class StopAt:
    """Go on to the first place between two iterations that is at or past this count, and stop there."""

    count: tuple[int, int]


@dataclass
class Inspect:
    """Answer with an `Inspection`."""


@dataclass
class CheckLastStep:
    """Begin no further step, and answer with a `LastStep`. All ranks do so before any aborts, which frees them all."""


@dataclass
class Interrupt:
    """Raise KeyboardInterrupt in the job. With `unblock`, also break the collectives that it may wait in."""

    unblock: bool


@dataclass
class Collect:
    """The cell has ended on all ranks: report what it changed."""

    recover: bool = False  # it ended early, so first make the replicas equal
    regroup: bool = False  # and before that, replace the process group
    stopped: bool = False  # by the user, so all gradients are cleared
    source: int = 0  # the rank whose state the replicas take
    keep: Sequence[str] = ()  # the variables that stay on the ranks
    why_shards_disagree: str | None = None  # so they are not brought back
    has_shards: bool = False  # on any rank
    may_catch_up: bool = False  # a rank whose shards are a step behind makes that step
    # For sharded tensors that the notebook has on the meta device:
    brings: Sequence[str] = ()  # these variables get their values from now on
    stores: bool = False  # write them to disk


@dataclass
class Pull:
    """Send one variable, whatever its size. Of a part, and from ranks other than 0, it is a copy."""

    name: str
    steps: Sequence[tuple[bool, Any]] = ()  # to the part: whether each is an attribute, and its name or key


@dataclass
class HelpGather:
    """Another rank has been sent a `Pull`, and may need this one's shards."""

    rank: int


@dataclass
class Settle:
    """Rank 0's value of a variable that was kept on the ranks is pulled. Take yours as agreed too."""

    name: str


@dataclass
class Repair:
    """A launch has returned after a stop. Take the state of this rank, and return again."""

    source: int


@dataclass
class JoinShards:
    """All ranks have ended a launch's function. Help each other with its sharded models, and return again."""

    regroup: bool  # first replace the process group


@dataclass
class Retract:
    """The kernel could not load the last `Changes`."""


@dataclass
class Describe:
    """Answer with a `Description`."""


@dataclass
class Answer:
    """For a message that the rank waits on. After a `Show`, what the rank prints next comes below it."""

    value: Any = None
    refusal: BaseException | None = None  # for the rank to raise
    fd: int | None = None  # of an attached file, once the message has arrived


@dataclass
class SendLocals:
    """Send the variables of the frames in which the job failed."""


@dataclass
class Debug:
    """Open the debugger on the frames in which the last cell failed, and answer with `Ended`."""


@dataclass
class Salvage:
    """The job will not finish: send the weights as they are."""

    place: tuple[Any, ...] | None = None  # for a sharded model: all ranks get this, and write their parts there


@dataclass
class Exit:
    """Run the exit handlers and end."""


@dataclass
class Abandon:
    """As `Exit`, and without waiting for a job that still runs."""


@dataclass
class Dismiss:
    """To a script's own process: the launch has no further attempt, so go on with the script."""


Order = (
    Setup
    | Call
    | Forget
    | RunCell
    | Hold
    | StopAt
    | Inspect
    | CheckLastStep
    | Interrupt
    | Collect
    | Pull
    | HelpGather
    | Settle
    | Repair
    | JoinShards
    | Retract
    | Describe
    | Answer
    | SendLocals
    | Debug
    | Salvage
    | Peek
    | Exit
    | Abandon
    | Dismiss
)
