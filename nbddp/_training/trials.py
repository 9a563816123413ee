"""A sweep's trial, on its ranks."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from nbddp._rank import context
from nbddp._storage import returned_numbers
from nbddp._storage.returned_numbers import as_number

_METHODS = ("report", "set_user_attr")
_PROPERTIES = ("number", "params", "distributions", "user_attrs", "datetime_start")


def run(fn: Callable[..., Any], trials: list[dict[str, Any]] | None) -> Any:
    """`trials` is None for an Optuna study."""
    rank = context.current
    assert rank is not None
    try:
        value = fn(StudyTrial(rank)) if trials is None else fn(**trials[rank.ask(("index",))])
    except Exception as error:
        if trials is not None or not isinstance(error, getattr(sys.modules.get("optuna"), "TrialPruned", ())):
            raise
        rank.tell(("pruned",))
        return None
    if rank.rank == 0 and isinstance(value, dict):
        rank.tell(("value", returned_numbers.in_dict(value, rank.ask(("metric",)))))
    elif rank.rank == 0:
        several = trials is None and isinstance(value, (list, tuple))
        rank.tell(("value", list(map(as_number, value)) if several else as_number(value)))
    return value


class StudyTrial:
    """Stands for the kernel's `optuna.Trial`. All ranks get the same answers, and what rank 0 reports counts."""

    def __init__(self, rank: context.Context) -> None:
        self._rank = rank
        self._prune_checks = 0

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return self._rank.ask(("read", name))
        if name in _METHODS or name.startswith("suggest_"):
            return lambda *args, **kwargs: self._call(name, args, kwargs)
        raise AttributeError(
            f"A trial on a rank has no {name!r}, since the study stays in the kernel. It has suggest_*, should_prune, "
            f"{', '.join([*_METHODS, *_PROPERTIES])}."
        )

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "report":  # a tensor may be on a device
            args = (*map(_as_float, args[:1]), *args[1:])
            kwargs = {key: _as_float(each) if key == "value" else each for key, each in kwargs.items()}
        if name == "suggest_categorical":
            return self._choose(*args, **kwargs)
        return self._rank.ask(("call", name, args, kwargs)) if self._rank.rank == 0 or name not in _METHODS else None

    def _choose(self, name: str, choices: Any) -> Any:
        """A class or a function among the choices is known to the study by its name."""
        own = list(choices)
        named = [getattr(each, "__qualname__", each) for each in own]
        if len(set(map(repr, named))) < len(set(map(repr, own))):
            named = [each if each is own[at] else f"{each} {at}" for at, each in enumerate(named)]
        chosen = self._rank.ask(("call", "suggest_categorical", (name, named), {}))
        return next((mine for mine, each in zip(own, named, strict=True) if repr(each) == repr(chosen)), chosen)

    def should_prune(self) -> bool:
        self._prune_checks += 1
        with context.waiting("trial.should_prune"):
            while (answer := self._rank.ask(("prune", self._prune_checks))) is None:
                time.sleep(0.005)  # until rank 0 has reported and asked
        return bool(answer)


def _as_float(value: Any) -> Any:
    return value if (number := as_number(value)) is None else number
