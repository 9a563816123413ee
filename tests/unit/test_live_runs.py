"""The registry of live runs, and a watcher's copy of a status."""

import random
import tempfile
import uuid

import pytest

from nbddp._kernel.gpus import gpu_holders
from nbddp._protocol.messages import GpuMemory
from nbddp._run.description import Description
from nbddp._run.status import Status
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.watching import registry, updates


@pytest.fixture
def runtime(monkeypatch):
    with tempfile.TemporaryDirectory() as path:
        monkeypatch.setenv(registry.VARIABLE, path)
        yield registry.folder()


def test_running_out_of_memory_names_the_detached_runs_on_that_gpu(runtime, monkeypatch):
    monkeypatch.setattr(gpu_holders.visible, "devices", lambda: ["4", "5"])
    entries = [
        registry.Entry(uuid.uuid4().hex, {"folder": f"/runs/{gpu}", "detached": True, "gpus": [gpu], "pids": [pid]})
        for gpu, pid in (("4", 40), ("5", 50))
    ]
    for processes in ({10: 2**30, 50: 6 * 2**30}, {}):  # in a container the driver names none
        text = gpu_holders.explain(GpuMemory(8 * 2**30, 0, 2**30, processes), 1, 0, {0: 10}, {}, here=True)
        assert text.count("the detached run in /runs/5") == 1 and "/runs/4" not in text
    entries[0].close()
    entries[1].listener.close()  # as a killed process would
    assert registry.detached_runs() == [] == list(runtime.iterdir())


def test_a_folder_that_others_can_enter_is_refused(runtime, monkeypatch):
    runtime.chmod(0o750)
    with pytest.raises(PermissionError, match=registry.VARIABLE):
        registry.folder()
    monkeypatch.setenv(registry.VARIABLE, str(runtime / ("long" * 20)))
    with pytest.raises(OSError, match="too long"):
        registry.folder()


@pytest.mark.parametrize("seed", range(10))
def test_a_copy_that_is_updated_at_any_moments_equals_the_status(seed, tmp_path):
    draw, status, copy, cursor = random.Random(seed), Status(2), Status(2), updates.Cursor()
    status.set_folder(RunFolder(tmp_path))
    for now in range(300):
        rank, luck = draw.randrange(2), draw.random()
        status.add_progress(rank, (), [(draw.choice("ab"), draw.randrange(40), draw.random(), now)])
        status.add_output(rank, f"{now}\n")
        if luck < 0.03:
            status.metrics._start(range(2), 2)
            status.metrics._rewind(dict.fromkeys(range(2), now - 20))
        if luck > 0.8 or now == 299:
            segment, _ = updates.dump(cursor.advance(Description("t", "", 2), status, {}, is_last=False))
            segment._closer.detach()
            updates.apply(updates.load(segment.fd), copy)
            assert copy.metrics == status.metrics
    assert all("".join(copy.output[rank]) == "".join(status.output[rank]) for rank in range(2))
