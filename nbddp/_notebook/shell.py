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
        self.header = getattr(self._publisher, "parent_header", None)  # of the request that executes it
        get_request = getattr(getattr(current(), "kernel", None), "get_parent", None)
        request = get_request("shell") if get_request else {}
        self.id: str | None = (request.get("metadata") or {}).get("cellId")  # the front end's

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """This thread's rich output goes to this cell. ipykernel 6 would put it into the one that ran last."""
        with contextlib.ExitStack() as afterwards:
            if self._publisher is not None and self.header and hasattr(self._publisher, "register_hook"):
                self._publisher.register_hook(self._address)
                afterwards.callback(self._publisher.unregister_hook, self._address)
            yield

    def display(self, bundle: dict[str, Any], display_id: str, *, update: bool) -> None:
        from IPython.display import publish_display_data

        with self.publishing():
            publish_display_data(bundle, transient={"display_id": display_id}, update=update)

    def write(self, stream: str, text: str) -> None:
        """ipykernel gives what a thread prints to the cell that started it, or before 6.29 to the latest."""
        file = getattr(sys, stream)
        is_astray = self.header and getattr(file, "parent_header", self.header) != self.header
        if is_astray and threading.current_thread() is not threading.main_thread():
            content = {"name": stream, "text": text}
            file.session.send(file.pub_thread, "stream", content=content, parent=self.header, ident=file.topic)
        else:
            file.write(text)

    def _address(self, message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": self.header}
