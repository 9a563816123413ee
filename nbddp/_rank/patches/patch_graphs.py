"""Patches to torch's CUDA graphs, in ranks only.

A replay runs no Python, so no hook sees the step or the `log` that is in it. And during a capture, no other thread may
touch the device.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from nbddp._devices import accelerator, graphs
from nbddp._rank.loop.training_loop import Loop


def install(loop: Loop) -> None:
    device = accelerator.current()
    if accelerator.is_device(device):
        for cls in graphs.classes(device):
            _patch(cls, loop)


def _patch(cls: Any, loop: Loop) -> None:
    begin, end, replay = cls.capture_begin, cls.capture_end, cls.replay
    captures: weakref.WeakKeyDictionary[Any, graphs.Capture] = weakref.WeakKeyDictionary()

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        try:
            captures[graph] = loop.begin_capture()
            begin(graph, *args, **kwargs)
        except BaseException:
            loop.end_capture()
            raise

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        try:
            end(graph)
        finally:
            loop.end_capture()

    @functools.wraps(replay)
    def followed_replay(graph: Any) -> None:
        if (capture := captures.get(graph)) is None:
            return replay(graph)  # type: ignore[no-any-return]
        with loop.replaying(capture):
            replay(graph)

    cls.capture_begin, cls.capture_end, cls.replay = capture_begin, capture_end, followed_replay
