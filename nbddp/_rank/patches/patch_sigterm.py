"""Under Slurm, a rank and its loader workers outlast the SIGTERM that announces a preemption.

Slurm sends it to every process of the job. A worker would die of it, and its loader would then raise in the middle of a
step. Torch itself ends workers by SIGTERM, so they still obey one from their parent.
"""

from __future__ import annotations

import os
import signal
import threading

from nbddp._compat import internals
from nbddp._protocol import sigterm


def install() -> None:
    if not sigterm.is_outlasted():
        return
    import torch.utils.data

    sigterm.outlast()
    os.register_at_fork(after_in_child=_obey_again)
    handling = internals.find(torch.utils.data, "_utils.signal_handling")
    if (set_handlers := internals.find(handling, "_set_worker_signal_handlers")) is None:
        return

    def in_a_worker() -> None:
        set_handlers()
        sigterm.outlast()  # for a thread that was started earlier
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_the_parent, name="nbddp-sigterm", daemon=True).start()

    setattr(handling, "_set_worker_signal_handlers", in_a_worker)  # noqa: B010


def _obey_again() -> None:
    """A pool ends its processes by SIGTERM."""
    if signal.getsignal(signal.SIGTERM) is sigterm.ignore:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _obey_the_parent() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
