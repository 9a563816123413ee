"""The IPython shell, if this process has one. Asking never imports IPython."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def current() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython is not None and hasattr(ipython, "get_ipython") else None


def has_front_end() -> bool:
    """A kernel, as opposed to a terminal."""
    return hasattr(current(), "kernel")


class Cell:
    """The one that is running as this is made."""

    def __init__(self) -> None:
        self._publisher = current().display_pub if has_front_end() else None
        self._header = getattr(self._publisher, "parent_header", None)

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """This thread's rich output goes to this cell. ipykernel 6 would put it into the one that ran last."""
        with contextlib.ExitStack() as afterwards:
            if self._publisher is not None and self._header and hasattr(self._publisher, "register_hook"):
                self._publisher.register_hook(self._address)
                afterwards.callback(self._publisher.unregister_hook, self._address)
            yield

    def _address(self, message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": self._header}
