"""Finds the detached runs that a test has started."""

import contextlib
import pathlib
import shutil
import tempfile

import psutil
from kernels import is_running, wait_until


class Registry:
    """The live runs of one test."""

    def __init__(self):
        self.path = pathlib.Path(tempfile.mkdtemp(prefix="registry"))
        self.env = {"NBDDP_RUNTIME_DIR": str(self.path)}

    def entries(self):
        return sorted(each.suffix for each in self.path.iterdir())

    def supervisors(self):
        """They are nobody's children, and are known by their sockets."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                paths = (
                    [each.laddr for each in process.net_connections("unix")] if "nbddp-detach" in process.name() else []
                )
                found += [process] if any(path.startswith(str(self.path)) for path in paths) else []
        return found

    def processes(self):
        """Of the one detached run, with its supervisor first."""
        (supervisor,) = wait_until(self.supervisors)
        return [supervisor, *supervisor.children(recursive=True)]

    def check_gone(self, processes):
        wait_until(lambda: not any(map(is_running, processes)), 10)

    def close(self):
        left = self.supervisors()
        for each in left:
            each.kill()
        shutil.rmtree(self.path)
        assert not left
