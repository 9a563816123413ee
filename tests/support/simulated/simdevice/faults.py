"""What goes wrong on a real device: a stream that waits, and a context that an assert has broken."""

queued = None  # while the stream is stalled, what it has yet to do
is_broken = False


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
    def __init__(self, **_):
        self._done = [True]

    def record(self, stream=None):
        done = self._done = []
        in_order(lambda: done.append(True))

    def query(self):
        check()
        return bool(self._done)

    def synchronize(self):
        resume()


def check():
    if is_broken:
        raise RuntimeError("sim error: device-side assert triggered")
