"""A job as one value: what to run, and all that the user asked of it."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._supervisor import trackers
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options

Watch = Callable[[Job], Observer]
Executor = Literal["foreground", "background", "detached"]  # the supervisor is in this thread, another, or a process


class Invocation(NamedTuple):
    """A function with its arguments."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    roots: dict[str, Any]  # the user's function and arguments, by the names that messages use
    bring_back: bool | Sequence[str] = False
    pass_rank: bool = False


@dataclass(frozen=True)
class OnRanks:
    """A function of the ranks' side, by name, since the kernel's side does not import it."""

    name: str

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.name} runs on ranks only")

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


@dataclass(frozen=True)
class JobSpec:
    """A launch, a map, a cell, or what all trials of a sweep share. Its options have been checked."""

    title: str
    options: Options
    watch: Watch  # makes the display
    call: Invocation | None = None  # a cell has none: its code goes with the changes to the notebook's variables
    folder: FolderOptions = field(default_factory=FolderOptions)
    executor: Executor = "foreground"
    shown: Collection[int] = (0,)  # the ranks whose output appears in the cell
    max_restarts: int = 0
    log_to: Sequence[trackers.Target] = ()
    independent: bool = False  # the ranks' models are meant to differ
    auto: bool = False  # all ranks run one process's program, and nbddp splits its models' calls

    def describe(self) -> Description:
        ranks, in_background = self.options, self.executor != "foreground"
        return Description(
            self.title, ranks.where, ranks.size, ranks.gpus, self.shown, self.call is None, in_background
        )


def check_auto(auto: bool, independent: bool) -> bool:
    if auto and independent:
        raise ValueError("With auto all ranks train one model, and with independent each its own. Choose one of them.")
    return auto
