import contextlib
import pathlib
import shutil
import tempfile

import psutil
import pytest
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


@pytest.fixture
def registry():
    own = Registry()
    yield own
    left = own.supervisors()
    for each in left:
        each.kill()
    shutil.rmtree(own.path)
    assert not left


@pytest.fixture
def nb(nb, registry):
    nb.run(f"os.environ.update({registry.env})")
    yield nb
    nb.run("del __import__('os').environ['NBDDP_RUNTIME_DIR']")
