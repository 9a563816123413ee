"""From a rank to the kernel, about what must be the same on all ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass
class Evidence:
    """What a rank saw, to be compared with what the others saw under the same kind and key, in order."""

    kind: str
    key: Any
    subject: str
    facts: Any


@dataclass
class RollCall:
    """Answer with every rank's facts once all have sent this key, or with None once one is known to be elsewhere."""

    key: Any
    facts: Any
    collectives: dict[str, int]  # how many the rank has begun, by process group, without sends and receives
    meetings: int  # as in a heartbeat
    main_only: bool = False  # only rank 0's facts are wanted, and rank 0 waits for no answer


class WeightSample(NamedTuple):
    """Enough of one parameter to tell two copies apart."""

    values: list[float]
    total: float = 0.0
    norm: float = 0.0


class Training(NamedTuple):
    """One rank's training of one model, or of the parameters of an optimizer that are in no model."""

    labels: list[str]  # of the sampled parameters
    first: list[WeightSample]  # before the job's first step; empty if they were not taken
    now: list[WeightSample]
    steps: int
    first_rates: list[float]
    rates: list[float]  # at the latest step
    step_line: tuple[str, int] | None  # the user's `optimizer.step()`
    plateau_line: tuple[str, int] | None  # where a ReduceLROnPlateau stepped
    rate_line: tuple[str, int] | None  # where the code around the step sets a learning rate
    writes: tuple[int, int]  # the version of one parameter, at the latest step and now
    is_wrapped: bool  # in DDP, or averaged along with a model that is
    is_beside: bool = False  # its optimizer also steps a wrapped model
    is_from_notebook: bool = False
    on_shares: bool = False  # it trained on a sharded loader
    dataset: int | None = None  # the digest of the unsharded dataset that it trained on


class Conduct(NamedTuple):
    """What one rank's job has done that tells whether its models are meant to differ from the other ranks'."""

    names_rank: bool  # its code mentions a rank
    has_collectives: bool  # since it began to train
    has_sends: bool
    manual_seed: int | None
    saved: dict[str, tuple[str, int]]  # the paths given to `torch.save` since it began to train, each with its line
    is_cell: bool
    is_over: bool = False
    returns: bool = False  # a value other than None


class Replicas(NamedTuple):
    """The facts of the evidence "replicas". Ranks are compared on the keys that all of them have."""

    trainings: dict[Any, Training]
    conduct: Conduct
