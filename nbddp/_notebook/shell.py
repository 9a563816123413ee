"""The IPython shell, if this process has one. Asking never imports IPython."""

from __future__ import annotations

import contextlib
import sys
import threading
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

    def write(self, stream: str, text: str) -> None:
        """Before 6.29, ipykernel gives what any thread prints to the cell that ran last."""
        file = getattr(sys, stream)
        is_astray = self._header and getattr(file, "__dict__", {}).get("parent_header", self._header) != self._header
        if is_astray and threading.current_thread() is not threading.main_thread():
            content = {"name": stream, "text": text}
            file.session.send(file.pub_thread, "stream", content=content, parent=self._header, ident=file.topic)
        else:
            file.write(text)

    def _address(self, message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": self._header}
