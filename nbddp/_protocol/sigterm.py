"""Whether nbddp's processes on a node outlast a SIGTERM.

Slurm announces a preemption by sending one to every process of the job. They must live on, to stop between two steps.
"""

from __future__ import annotations

import os
import signal

VARIABLE = "NBDDP_OUTLASTS_SIGTERM"  # the agent sets it


def is_outlasted() -> bool:
    return VARIABLE in os.environ


def outlast() -> None:
    """By a handler, since a program that this process starts would inherit an ignored or a blocked signal."""
    signal.signal(signal.SIGTERM, ignore)
    signal.siginterrupt(signal.SIGTERM, False)


def ignore(*_: object) -> None:
    pass
