"""Listens to what the kernel publishes, as one more subscriber, and answers the pages that have missed some of it.

It all happens in ipykernel's IOPub thread, which runs while a cell does. So an answer has its place among the kernel's
messages: it holds all that came before it, and nothing that comes after.

A page asks with a `kernel_info_request` on the control channel, whose header has an entry `nbddp`. Any kernel takes
that without complaint, and it shows here as the parent of a status message.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

from nbddp._compat.debug_log import log
from nbddp._notebook import shell
from nbddp._notebook.lab.transcripts import Transcript, Transcripts

_CELLS = "nbddp_cells"  # the answer
_OTHER_FRONT_ENDS = ("COLAB_RELEASE_TAG", "DATABRICKS_RUNTIME_VERSION", "KAGGLE_KERNEL_RUN_TYPE")


class Tap:
    def __init__(self, kernel: Any, kernel_id: str) -> None:
        self.kernel_id = kernel_id
        self.on_button: Callable[[str, str], None] | None = None  # gets the key of a view, and its button's label
        self._kernel, self._session, self._thread = kernel, kernel.session, kernel.iopub_thread
        self._transcripts = Transcripts()
        self._socket: Any = None
        self._pid = os.getpid()
        self._later(self._subscribe)

    def _later(self, action: Callable[[], None]) -> None:
        """Do something in the IOPub thread, in order with the messages that this thread has sent."""
        if os.getpid() == self._pid:  # a forked child has no such thread
            self._thread.schedule(lambda: self._guarded(action))

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception:  # it would be printed, and so come back here
            log.debug("cannot keep the cells' output for other pages", exc_info=True)

    def _subscribe(self) -> None:
        import zmq
        from zmq.eventloop.zmqstream import ZMQStream

        address = f"inproc://nbddp-{uuid.uuid4().hex}"
        self._thread.socket.bind(address)
        socket = self._thread.socket.context.socket(zmq.SUB)
        socket.linger = socket.rcvhwm = 0  # it drops nothing, and never holds up the kernel's exit
        socket.subscribe(b"")
        socket.connect(address)
        self._thread.socket.getsockopt(zmq.EVENTS)  # makes the publisher take the subscription now
        # The loop closes the socket as it ends.
        self._socket, self._stream = socket, ZMQStream(socket, self._thread.io_loop)
        self._stream.on_recv(lambda frames: self._guarded(lambda: self._catch_up(frames)))

    def begin_cell(self, *_: object) -> None:
        """Called as a cell starts. Nobody knows yet whether it will show a run."""
        request = self._kernel.get_parent("shell")
        if request and (cell := (request.get("metadata") or {}).get("cellId")):
            transcript = Transcript(cell, request["header"], request["content"].get("code", ""))
            self._later(lambda: self._transcripts.begin(transcript))

    def keep(self, request: dict[str, Any], count: int | None) -> None:
        """The execution with this header shows a run. Tell all pages, of which only one knows its cell."""

        def announce() -> None:
            self._catch_up()
            if (transcript := self._transcripts.keep(request["msg_id"], count)) is not None:
                self._send(_CELLS, {"cells": [transcript.replay()]}, {})

        self._later(announce)

    def publish(self, kind: str, content: dict[str, Any], request: dict[str, Any]) -> None:
        self._later(lambda: self._send(kind, content, request))

    def _send(self, kind: str, content: dict[str, Any], request: dict[str, Any]) -> None:
        self._session.send(self._thread.socket, kind, content, parent=request, ident=kind.encode())

    def _catch_up(self, first: list[bytes] | None = None) -> None:
        """Hear all that has been published, and only then answer."""
        import zmq

        asking = [] if first is None else [self._hear(first)]
        with contextlib.suppress(zmq.Again):
            while True:
                asking.append(self._hear(self._socket.recv_multipart(zmq.NOBLOCK)))
        for request in filter(None, asking):
            self._answer(request)

    def _hear(self, frames: list[bytes]) -> dict[str, Any] | None:
        """Gives the header of a page's request, if this message ends one."""
        header, parent, _, content = self._session.feed_identities(frames)[1][1:5]
        kind, request = json.loads(header)["msg_type"], json.loads(parent)
        self._transcripts.hear(request.get("msg_id"), kind, content)
        is_request = kind == "status" and isinstance(request.get("nbddp"), dict) and b"idle" in content
        return request if is_request else None

    def _answer(self, request: dict[str, Any]) -> None:
        asked = request["nbddp"]
        if "button" in asked and self.on_button is not None:  # not in this thread, since it may have to reach a host
            press = str(asked["button"]), str(asked.get("label"))
            threading.Thread(target=self.on_button, args=press, name="nbddp-button", daemon=True).start()
        wanted = self._transcripts.wanted(asked.get("since"), asked.get("cells", ()))
        self._send(_CELLS, {"cells": [each.replay() for each in wanted]}, request)
        for each in self._transcripts.busy():  # or the page would take the kernel for idle
            self._send("status", {"execution_state": "busy"}, each.header)


current: Tap | None = None  # in the kernel of a Jupyter server


def start(ipython: Any) -> None:
    global current
    kernel = getattr(ipython, "kernel", None)
    connection_file = getattr(getattr(kernel, "parent", None), "connection_file", "")
    kernel_id = re.search(r"kernel-([0-9a-f-]{36})\.json$", connection_file)
    is_other = "google.colab" in sys.modules or any(name in os.environ for name in _OTHER_FRONT_ENDS)
    is_usable = hasattr(getattr(kernel, "iopub_thread", None), "io_loop") and hasattr(kernel, "get_parent")
    if kernel_id and is_usable and not is_other and "JPY_SESSION_NAME" in os.environ:
        current = Tap(kernel, kernel_id[1])
        ipython.events.register("pre_run_cell", current.begin_cell)
        current.begin_cell()  # the one that imports nbddp


def keep(cell: shell.Cell) -> None:
    """Keep a cell's output, all of it, for the pages that come later."""
    if current is not None and cell.header:
        current.keep(cell.header, shell.current().displayhook.prompt_count)


def publish(cell: shell.Cell, kind: str, content: dict[str, Any]) -> None:
    """Send a message of nbddp's own among a cell's, for the pages that follow it."""
    if current is not None and cell.header:
        current.publish(kind, content, cell.header)
