"""Replaces a library's functions for the length of one job."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from nbddp._compat import internals
from nbddp._transfer.state import code

Around = Callable[..., Any]  # gets the original, and then its arguments


class _Function:
    """Whoever keeps one gives the notebook the original."""

    def __init__(self, path: str, original: Any, around: Around) -> None:
        functools.update_wrapper(self, original)
        self._path, self._original, self._around = path, original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """As in `os.stat in os.supports_dir_fd`."""
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


class StandIns(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.is_open = True

    def close(self) -> None:
        self.is_open = False
        super().close()

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def function(self, module: Any, name: str, around: Around) -> None:
        """Also where the notebook has imported it by name. One that this version lacks is left out."""
        if not self.is_open or (original := getattr(module, name, None)) is None:
            return
        stand_in = _Function(f"{module.__name__}:{name}", original, around)
        self.set(module, name, stand_in)
        _rebind(original, stand_in)
        self.callback(_rebind, stand_in, original)

    def method(self, cls: Any, name: str, around: Around) -> None:
        is_private = name.startswith("_") and not name.endswith("__")
        original = internals.find(cls, name) if is_private else getattr(cls, name, None)
        if not self.is_open or original is None:
            return

        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(cls, name, staticmethod(stand_in) if inspect.ismethod(original) else stand_in)


def _rebind(old: Any, new: Any) -> None:
    namespace = code.namespace()
    namespace.update({name: new for name, value in namespace.items() if value is old})
