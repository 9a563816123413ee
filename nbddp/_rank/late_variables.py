"""Notices variables that a job sets as a script would, but that were read as the rank started."""

from __future__ import annotations

import os
import threading

from nbddp._devices import nccl
from nbddp._protocol import messages
from nbddp._rank.link import Link


class LateVariables:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._known = nccl.read_at_start(os.environ)
        self._checking = threading.Lock()

    def check(self) -> None:
        """Any thread may call. A job that hangs for want of one must hear of it too."""
        with self._checking:
            old, new = self._known, nccl.read_at_start(os.environ)
            self._known = new
        changed = {name: value for name, value in new.items() if value is not None and value != old.get(name)}
        if not changed:
            return
        options = {name: value for name, value in changed.items() if name not in nccl.CHOOSING_DEVICES}
        remedies = []
        if options:
            flags = " ".join(f"--env {name}={value}" for name, value in options.items())
            remedies.append(f"Pass env={options} to the launch, or start the cell with %%ddp {flags}.")
        if len(options) < len(changed):
            remedies.append("Choose the GPUs with devices=[...], or in a cell with --devices.")
        self._link.post(
            messages.Note(
                f"Setting {', '.join(changed)} has no effect on ranks that are up, since their device and their "
                f"process group start before your code. {' '.join(remedies)}"
            )
        )
