"""What a job gave back. Only the code that loads it for the user writes here."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

StateDicts = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Lost:
    """Stands for a result that did not reach the notebook."""

    why: str
    what: str = "sent"  # that could not be done to it

    def __repr__(self) -> str:
        return f"<lost: {self.why}>"


@dataclass
class Result:
    values: dict[int, Any] = field(default_factory=dict)  # by rank
    weights: StateDicts | Lost = Lost("the run did not get far enough")  # by the model's name
    others: dict[str, Any] = field(default_factory=dict)  # the states of optimizers and their like, by name
    trained: list[str] = field(default_factory=list)  # the models that an optimizer stepped
    left_out: dict[str, str] = field(default_factory=dict)  # what the job had and this lacks, by name, with the reason
    addendum: str = ""  # to the status's outcome, on what became of the notebook's objects
