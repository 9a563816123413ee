"""What `log_to` may name."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["tensorboard", "wandb", "callable"]
_NAMES: tuple[Kind, ...] = ("tensorboard", "wandb")
_CHOICES = '"tensorboard", "wandb", a SummaryWriter, a wandb run, a callable (values, step), or a list of them'


@dataclass(frozen=True)
class Target:
    kind: Kind
    given: Any = None  # the notebook's own object

    @property
    def by_name(self) -> bool:
        """If so, it can be pickled, and any process can open it."""
        return self.given is None

    @property
    def label(self) -> str:
        if self.kind == "callable":
            return f"The tracker {getattr(self.given, '__name__', type(self.given).__name__)}"
        return "TensorBoard" if self.kind == "tensorboard" else "wandb"


def check(log_to: Any) -> list[Target]:
    given = [] if log_to is None else log_to if isinstance(log_to, (list, tuple)) else [log_to]
    targets = map(_target, given)
    return list({(each.kind, id(each.given)): each for each in targets}.values())


def check_names(names: Iterable[str], namespace: Mapping[str, Any]) -> list[Target]:
    """For `--log-to`. The two names come before variables, since a notebook with `import wandb` has that one."""
    given: list[Any] = []
    for name in (name for each in names for name in each.split(",")):
        if name not in (*_NAMES, *namespace):
            raise ValueError(f"--log-to takes tensorboard, wandb or a variable, and the notebook has no {name!r}.")
        value = name if name in _NAMES else namespace[name]
        given += value if isinstance(value, (list, tuple)) else [value]
    return check(given)


def _target(given: Any) -> Target:
    if isinstance(given, str):
        if given not in _NAMES:
            raise ValueError(f"log_to takes {_CHOICES}, not {given!r}.")
        if importlib.util.find_spec(given) is None:
            raise ModuleNotFoundError(f"log_to={given!r} needs {given}: pip install {given}", name=given)
        return Target("tensorboard" if given == "tensorboard" else "wandb")
    if given is None or inspect.isclass(given) or inspect.ismodule(given):
        raise TypeError(f"log_to takes {_CHOICES}, not {given!r}.")
    if hasattr(given, "add_scalar") and hasattr(given, "add_image"):
        return Target("tensorboard", given)
    if hasattr(given, "define_metric") and hasattr(given, "log"):
        return Target("wandb", given)
    if not callable(given):
        raise TypeError(f"log_to takes {_CHOICES}, not a {type(given).__name__}.")
    try:
        inspect.signature(given).bind({}, 0, **({"run": ""} if takes_the_run(given) else {}))
    except TypeError as error:
        raise TypeError(f"A callable in log_to is called with (values, step), but {given!r}: {error}.") from None
    except ValueError:  # it has no signature
        pass
    return Target("callable", given)


def takes_the_run(function: Any) -> bool:
    try:
        return "run" in inspect.signature(function).parameters
    except ValueError:
        return False
