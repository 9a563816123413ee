"""Nodes whose agents are up. They are kept between runs, so that only the first launch waits.

They belong to the process and not to a cluster object, so that one made anew for each launch still starts warm.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from nbddp._cluster.base import Conditions, Request, Waiting
from nbddp._cluster.nodes.agent_messages import Notebook
from nbddp._cluster.nodes.node import Node

IDLE = 600.0  # seconds for which nodes stay reserved after a run

_R = TypeVar("_R", bound="Reservation")


class Reservation:
    """Each kind of cluster has a subclass, which fills `nodes`."""

    def __init__(self, key: Hashable, idle: float | None) -> None:
        """Clusters with the same `key` can use it. It is released after `idle` seconds without a user."""
        self.key = key
        self.nodes: list[Node] = []
        self.users = 1  # whoever makes it is the first
        self.is_retired = False  # it takes no more users, and ends with the last
        self.idle = idle
        self._timer: threading.Timer | None = None

    def is_usable(self) -> bool:
        return not self.is_retired and all(node.is_up for node in self.nodes)

    def conditions(self) -> Conditions:
        return Conditions()

    def check(self) -> None:
        """In the supervisor's thread, before each look at the ranks."""

    def why_over(self) -> str | None:
        """For a rank that was killed: the reason, if its scheduler has taken the nodes away."""
        return None

    def notebook_for(self, request: Request) -> Notebook | None:
        """Unless the nodes keep their own environment and working directory."""
        return None

    def release(self) -> None:
        for node in self.nodes:
            node.close()

    def join(self) -> None:
        self.users += 1
        if self._timer is not None:
            self._timer.cancel()

    def give_back(self) -> None:
        with _lock:
            self.users -= 1
            if not self.users and self.is_usable() and self.idle is not None:
                self._timer = threading.Timer(self.idle, retire, [lambda each: each is self and not self.users])
                self._timer.daemon = True
                self._timer.start()
        retire(lambda each: not each.is_usable())


_lock = threading.RLock()
_held: list[Reservation] = []
_being_made: set[Hashable] = set()


def held(kind: type[_R]) -> list[_R]:
    with _lock:
        return [each for each in _held if isinstance(each, kind)]


def retire(which: Callable[[Reservation], bool]) -> list[Reservation]:
    """Release these, each as soon as it has no user. Gives those that still have one."""
    with _lock:
        chosen = list(filter(which, _held))
        for each in chosen:
            each.is_retired = True
        unused = [each for each in chosen if not each.users]
        for each in unused:
            _held.remove(each)
            each.join()  # which stops its timer
    for each in unused:
        each.release()
    return [each for each in chosen if each not in unused]


def reuse(kind: type[_R], key: Hashable, fits: Callable[[_R], bool]) -> _R | None:
    """Become a user of one that is held. If none fits, the idle ones are released: they may hold what is needed."""
    with _lock:
        for each in held(kind):
            if each.key == key and each.is_usable() and fits(each):
                each.join()
                return each
    retire(lambda each: each.key == key and not each.users)
    return None


def add(reservation: _R) -> _R:
    with _lock:
        _held.append(reservation)
    return reservation


@contextlib.contextmanager
def one_at_a_time(key: Hashable, waiting: Waiting, why: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """So that runs which start side by side share one reservation."""
    pause = threading.Event()
    while True:
        with _lock:
            if key not in _being_made:
                _being_made.add(key)
                break
        pause.wait(0.02)
        waiting(why())
    try:
        yield
    finally:
        _being_made.discard(key)


def _forget_in_child() -> None:
    global _lock, _held, _being_made
    _lock, _held, _being_made = threading.RLock(), [], set()


os.register_at_fork(after_in_child=_forget_in_child)
