"""Tells whether code has drawn from a global random generator. This imports neither NumPy nor torch."""

from __future__ import annotations

import contextlib
import random
import sys

_UNDRAWN = 624  # the position of NumPy's generator after seeding


def state() -> list[object]:
    """A generator that nothing has drawn from counts as none, so that importing its library is no draw."""
    found: list[object] = [hash(random.getstate()[1])]
    with contextlib.suppress(KeyError, AttributeError):  # not imported, or only half
        _, keys, position, *_ = sys.modules["numpy.random"].get_state()
        found += [] if position == _UNDRAWN else [keys.tobytes(), position]
    with contextlib.suppress(KeyError, AttributeError):
        torch = sys.modules["torch"]
        now, fresh = torch.get_rng_state(), torch.Generator().manual_seed(torch.initial_seed()).get_state()
        found += [] if torch.equal(now, fresh) else [bytes(now.tolist())]
    return found
