"""What is asked of NVML, the CUDA driver and NCCL, and what follows from it. All three are stubs here."""

import ast
import os
import subprocess
import sys

import pytest
import stub_driver

from nbddp._devices import claims, nccl, nvidia, visible
from nbddp._kernel.gpus import free_gpus
from nbddp._kernel.returns import remote_errors

PRELUDE = """
import ctypes, shutil
from nbddp._devices import nccl, nvidia
ctypes.CDLL("libnccl.so.2")  # as torch does
usage = shutil.disk_usage("/")
def workarounds(free=8 << 30, gpus="01"):
    shutil.disk_usage = lambda _: usage._replace(free=free)
    return [each.env for each in nccl.workarounds(list(gpus))]
"""
NO_PEER_TO_PEER = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    stub_driver.build(folder := tmp_path_factory.mktemp("stubs"), ["libnvidia-ml.so.1", "libcuda.so.1", "libnccl.so.2"])
    return folder


@pytest.fixture
def ask(libraries, tmp_path):
    """Evaluates an expression in a process that has the stubs."""

    def evaluate(expression, **variables):
        own = {"LD_LIBRARY_PATH": libraries, "STUB_PROCESSES": tmp_path, "STUB_DRIVER_LOG": tmp_path / "started"}
        command, env = [sys.executable, "-c", f"{PRELUDE}print(repr(({expression})))"], os.environ | own | variables
        return ast.literal_eval(subprocess.check_output(command, env=env, text=True, timeout=60))

    return evaluate


@pytest.mark.parametrize(
    ("version", "cuda", "expected"),
    [
        ("22105", "12040", [{"NCCL_SHM_DISABLE": "1"}]),
        ("22304", "13000", [{"NCCL_SHM_DISABLE": "1"}]),
        ("22403", "12060", []),
        ("22705", "12040", [{}]),  # sockets would need more of it, so there is only a line
    ],
)
def test_with_dockers_dev_shm_only_old_nccl_is_sent_through_sockets(ask, version, cuda, expected):
    cases = "workarounds(64 << 20), workarounds(), workarounds(64 << 20, '0')"
    assert ask(cases, STUB_NCCL_VERSION=version, STUB_CUDA_VERSION=cuda) == (expected, [], [])


def test_nccls_error_about_dev_shm_blames_not_the_loader_and_advises_no_sockets():
    advice = remote_errors._advice_on("Error while creating shared memory segment /dev/shm/nccl-Xk2 (size 9637888)")
    assert "--shm-size" in advice and "NCCL_SHM_DISABLE=1" not in advice and "loader" not in advice


@pytest.mark.parametrize(
    ("name", "driver", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "535.104.05", [NO_PEER_TO_PEER]),
        ("NVIDIA GeForce RTX 4090", "550.40.07", []),
        ("Quadro RTX 4000", "535.104.05", []),
    ],
)
def test_rtx_40_cards_with_an_old_driver_get_no_peer_to_peer(ask, name, driver, expected):
    assert ask("workarounds()", STUB_GPU_NAME=name, STUB_DRIVER_VERSION=driver) == expected


def test_a_variable_of_the_users_replaces_only_itself():
    needed = [nccl.Workaround(NO_PEER_TO_PEER, "It hangs."), nccl.Workaround({}, "Mind this.")]
    notes = [each.note for each in nccl.apart_from({"NCCL_IB_DISABLE"}, needed)]
    assert notes == ["It hangs. The ranks have NCCL_P2P_DISABLE=1.", "Mind this."]
    assert nccl.apart_from(NO_PEER_TO_PEER, needed) == needed[1:]


def test_both_names_of_the_allocators_settings_are_read_at_the_start():
    late = {"PYTORCH_ALLOC_CONF": "a", "PYTORCH_CUDA_ALLOC_CONF": "b"}
    assert nccl.read_at_start({**late, "OTHER": "c"}) == late


def test_memory_that_no_listed_process_holds_makes_a_gpu_busy(ask, tmp_path):
    (tmp_path / "0.unlisted").write_text("300")
    (tmp_path / "1.desktop").write_text("77")
    assert ask("[nvidia.occupancy(name)[1:] for name in '01']") == [({}, 303 << 20), ({}, 0)]


@pytest.mark.parametrize(("order", "expected"), [("FASTEST_FIRST", ("1", {})), ("PCI_BUS_ID", ("0", {77: 2 << 30}))])
def test_among_mixed_cards_an_index_means_what_it_does_to_cuda(ask, tmp_path, order, expected):
    (tmp_path / "0").write_text("77")
    question = "(gpu := nvidia.occupancy('0')).uuid[-1], gpu.processes, nvidia.driver_started()"
    assert ask(question, STUB_FASTER_GPU="A100", CUDA_DEVICE_ORDER=order) == (*expected, False)


def test_ranks_get_a_free_gpu_by_its_uuid_even_if_another_kernel_never_ends_its_turn(monkeypatch, tmp_path):
    monkeypatch.setattr(claims, "_FOLDER", str(tmp_path))
    monkeypatch.setattr(free_gpus, "_TURN_WAIT", 0.05)
    monkeypatch.setattr(visible, "devices", lambda: ["3", "5"])
    monkeypatch.setattr(nvidia, "occupancy", lambda name: nvidia.Occupancy(f"GPU-{name}", {}, (name == "3") << 30))
    with claims.turn():
        assert free_gpus.take(1, 2).names == {1: "GPU-5"}
