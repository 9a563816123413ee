"""From a rank to the kernel, while a job runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbddp._devices.random_states import Streams

# In the "stack" stream, after a dump: the rank runs Python again. A heartbeat cannot say so, since it takes another way
# and may be older than a dump that is read before it.
GOES_ON = "\0"


@dataclass
class Output:
    stream: str  # "stdout", "stderr", or "stack" for faulthandler's dump of a rank that crashed or holds the GIL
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
class Png:
    """A logged image. The supervisor counts the steps that are not given."""

    name: str
    step: int | None
    data: bytes
    time: float


@dataclass
class Alert:
    """A warning or an error that did not end the job. Those with the same key are shown once."""

    key: str
    text: str


@dataclass
class LogRecord:
    """For the notebook's own logging handlers."""

    fields: dict[str, Any]
    files: list[str]  # that the rank's handlers have written it to


@dataclass
class Prompt:
    """Ask the user for a line. `before` is what the debugger printed since its last prompt."""

    prompt: str
    before: str = ""
    password: bool = False


@dataclass
class Quit:
    """The user has quit the debugger in a running job. Stop that as an interrupt does, and answer."""


class Place(NamedTuple):
    file: str
    line: int
    function: str


@dataclass
class Usage:
    memory: int  # resident bytes
    gpu_memory: int | None = None
    gpu_load: int | None = None  # percent


class StepTime(NamedTuple):
    """The seconds of one iteration, and those of them in which the rank waited."""

    step: int
    total: float
    data: float
    waiting: float  # for the other ranks
    split: float | None = None  # with auto=True, those in which it worked on its own rows
    lead: float | None = None  # those before a DDP model's forward passes, apart from waits; batches are made there
    iterating: float = 0  # the share of the loop's time so far in which it was seen in a generator or an iterator


@dataclass
class Heartbeat:
    """A sign of life, several times a second."""

    iterations: int
    draws: int  # of batches
    collectives: dict[str, int]  # how many the rank has begun, by process group
    usage: Usage
    stack: list[Place]  # the job's, outermost first
    handling: str | None  # the exception that it is handling or passing on
    starting: bool = False  # it is setting up its device and its process group, or loading the job onto the device
    waits_in: str | None = None  # a helper of nbddp's that all ranks must call
    awaits_all: bool = False  # at its start, which no rank leaves before all have come
    step_times: list[StepTime] = field(default_factory=list)  # since the last heartbeat
    meetings: int = 0  # how many starts of such helpers it has come to in this job
    sends: dict[str, int] = field(default_factory=dict)  # how many of `collectives` were only sends or receives
    steps: int = 0  # of all optimizers, in this job


@dataclass
class Working:
    """The rank is still at what it was asked to do after a job, and has got further."""


@dataclass
class LastStep:
    """Whether every step that the rank has begun is done. After an abort, another would use unaveraged gradients."""

    is_sound: bool


@dataclass
class Inspection:
    pending: dict[str, str] | None  # by process group, the collective that has not ended; None if torch cannot tell
    sizes: dict[str, str] = field(default_factory=dict)  # of the tensors in each pending collective
    numbers: dict[str, int] = field(default_factory=dict)  # the place of each among its group's, unless it is a send


@dataclass
class Position:
    """The first count at which this rank can still stop: of optimizer steps, then of other batches since."""

    count: tuple[int, int]
    begun: bool  # the user's code has started
    iterates: bool  # it has an optimizer, or has drawn a batch


@dataclass
class Done:
    """The user's code has ended on this rank. Its results follow."""

    heartbeat: Heartbeat
    how: str  # "finished", "failed", "stopped" between two iterations, or "interrupted" elsewhere


@dataclass
class DrawnTo:
    """The state of the notebook's random generators, after a job with auto=True has drawn from them."""

    streams: Streams


@dataclass
class AskStanding:
    """Answer with the number of saves so far, the best score and its mode."""


@dataclass
class Store:
    """The attached segment is a checkpoint for the run's folder."""

    is_best: bool


@dataclass
class Fetch:
    """Answer with a checkpoint's path, and attach the file; or with None."""

    which: str


@dataclass
class Rewind:
    """The job went back to a checkpoint, which each rank saved at this time."""

    times: dict[int, float]


@dataclass
class AskPlace:
    """Make a folder for large tensors, and answer with its `Place` as a tuple."""

    kind: str  # "checkpoints" or "result" in the run's folder, "scratch", or "export" for the user's own folder
    folder: str = ""
    as_the_rank_sees_it: str = ""


@dataclass
class UseDisk:
    """Call a method of `Disk` for a rank that does not see the path. Bytes go in an attached segment, either way."""

    method: str
    path: str
    arguments: tuple[Any, ...]


@dataclass
class Ask:
    """For whoever hands out the job's work: a sweep or a map."""

    question: Any
    waits: bool = True  # for an `Answer`


FileRequest = AskPlace | UseDisk
FolderRequest = AskStanding | Store | Fetch | Rewind | FileRequest
Report = (
    Output
    | Show
    | Note
    | Progress
    | Png
    | Alert
    | LogRecord
    | Prompt
    | Quit
    | Heartbeat
    | Working
    | LastStep
    | Inspection
    | Position
    | Done
    | DrawnTo
    | AskStanding
    | Store
    | Fetch
    | Rewind
    | FileRequest
    | Ask
)
