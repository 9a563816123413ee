import signal
import threading
from concurrent.futures import Future

import pytest

from nbddp._compat import interruptible


def test_a_wait_says_whether_the_event_came():
    event = threading.Event()
    assert not interruptible.wait(event, 0) and not interruptible.wait(event, 0.02)
    threading.Timer(0.02, event.set).start()
    assert interruptible.wait(event) and interruptible.wait(event, 0)


def test_a_future_gives_its_value_or_its_error_or_times_out():
    good, bad = Future(), Future()
    with pytest.raises(TimeoutError):
        interruptible.result(good, 0.02)
    threading.Timer(0.02, good.set_result, [3]).start()
    assert interruptible.result(good) == 3
    bad.set_exception(KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        interruptible.result(bad)


def test_interrupts_in_a_block_reach_the_handler_once_and_after_it():
    order = []
    before = signal.signal(signal.SIGINT, lambda *_: order.append("handler"))
    try:
        with interruptible.uninterrupted():
            signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT)
            order.append("block")
    finally:
        signal.signal(signal.SIGINT, before)
    assert order == ["block", "handler"]
