"""A sweep's side of being watched. It says where its folder is and how it ended, and takes requests to stop.

All else is read from its folder, and from its trials.
"""

from __future__ import annotations

import contextlib
from typing import Any

from nbddp._compat.debug_log import log
from nbddp._protocol.channel import Channel
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.watching import registry, updates
from nbddp._supervisor.watching.service import send_or_drop

News = tuple[str, dict[str, Any]]  # the folder, and the facts of sweep.json that have changed


class SweepService:
    def __init__(self, facts: dict[str, Any], interrupts: Interrupts, starter: Channel) -> None:
        """`starter` leads to the kernel that started the sweep."""
        self._interrupts = interrupts
        self._public = {"detached": facts["detached"], "gpus": [], "pids": [], "is_sweep": True}
        self._public.update({name: facts[name] for name in ("title", "where", "started", "origin") if name in facts})
        self._watchers: dict[Channel, News | None] = {starter: None}  # with what each was last told
        self._entry: registry.Entry | None = None
        try:
            self._entry = registry.Entry(facts["id"], {})
        except OSError as error:
            log.debug("other kernels can follow the sweep only by its files: %s", error)

    def refresh(self, news: News) -> None:
        """Serve the watchers, without waiting for any."""
        if self._entry is not None:
            with contextlib.suppress(OSError):  # on a full disk
                self._entry.publish({**self._public, "folder": news[0]})
            with contextlib.suppress(BlockingIOError):
                while True:
                    self._watchers[Channel(self._entry.listener.accept()[0])] = None
        for channel in list(self._watchers):
            for message, _ in channel.drain():
                match message:
                    case (updates.STOP, int(count)):
                        self._interrupts.insist(count)
                    case (updates.NEXT,):
                        self._watchers[channel] = None
            if self._watchers[channel] != news:
                self._watchers[channel] = news
                send_or_drop(channel, news, [])
            if channel.ended:
                del self._watchers[channel]
                channel.close()

    def close(self) -> None:
        if self._entry is not None:
            self._entry.close()
        for channel in self._watchers:
            channel.close()
