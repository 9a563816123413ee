"""What goes wrong on a real device: a stream that waits, and a context that an assert has broken."""

import threading
import time

import torch

queued = None  # while the stream is stalled, what it has yet to do
is_broken = False
capturing = None  # the graph that is being captured


def stall():
    """Until `resume`, events stay incomplete, and non-blocking copies to pinned memory do not arrive."""
    global queued
    queued = []


def resume():
    global queued
    waiting, queued = queued or [], None
    for action in waiting:
        action()


def in_order(action):
    if queued is None:
        action()
    else:
        queued.append(action)


class Event:
    def __init__(self, enable_timing=False, **_):
        self._done, self._is_timed = [True], enable_timing

    def record(self, stream=None):
        done = self._done = []
        in_order(lambda: done.append(time.perf_counter()))

    def query(self):
        check(), check_no_capture()
        return bool(self._done)

    def elapsed_time(self, end):
        """In milliseconds. As with CUDA, it does not wait."""
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._done[0] - self._done[0]) * 1000

    def synchronize(self):
        resume()


class Stream(torch.Stream):
    """All are one queue, so none has another to wait for. torch's own would take an `Event` for one of its kind."""

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event


def is_capturing():
    return capturing is not None and capturing.thread == threading.get_ident()


def check_no_capture():
    """As in CUDA's default mode, a wait or a query in any thread ruins a capture."""
    if capturing is not None:
        capturing.is_ruined = True
        raise RuntimeError("sim error: operation not permitted when stream is capturing")


def check():
    if is_broken:
        raise RuntimeError("sim error: device-side assert triggered")
