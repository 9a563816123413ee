"""`devices="free"`, with real ranks on the simulated device, and a stub in place of NVML."""

import os
import pathlib
import uuid

import pytest
import stub_driver

pytestmark = pytest.mark.gpu(count=2, simulated=True)


@pytest.fixture
def stub(tmp_path):
    stub_driver.build(tmp_path)
    own = uuid.uuid4().hex[:8]
    yield {"LD_LIBRARY_PATH": str(tmp_path), "STUB_PROCESSES": str(tmp_path), "STUB_UUID": own}
    for lock in pathlib.Path("/tmp").glob(f"nbddp-GPU-{own}-*.lock"):
        lock.unlink()


def test_kernels_share_out_the_free_gpus(new_kernel, stub, tmp_path):
    first, second = new_kernel(stub), new_kernel(stub)
    (tmp_path / "0").write_text(str(os.getpid()))
    (tmp_path / "1").write_text(str(first.process.pid))  # a kernel does not wait for itself
    assert "1 rank on GPU 1" in first.value("repr(launch(nbddp.rank, nprocs=None, devices='free'))")
    assert "1 rank on GPU 1" in first.value("repr(nbddp.sweep(lambda x: x, {'x': [1, 2]}, devices='free')[1])")
    (tmp_path / "1.unlisted").write_text("512")
    cell = first.start("launch(nbddp.rank, nprocs=1, devices='free')")
    first.wait_for_output(cell, "GPU 1: processes out of sight, as in other containers, 0.5 GiB")
    (tmp_path / "1.unlisted").unlink()
    assert "1 rank on GPU 1" in first.finish(cell).result
    assert "only 2 are visible" in first.fail("launch(nbddp.rank, nprocs=3, devices='free')", "ValueError").traceback

    cell = first.start("nbddp.parallel_map(abs, [-1], nprocs=2, devices='free')")
    first.wait_for_output(cell, "2.0 GiB")
    assert "Waiting for 2 free GPUs" in cell.stderr and f"GPU 0: process {os.getpid()} (" in cell.stderr
    first.interrupt()
    assert "Nothing was started" in first.finish(cell).error["evalue"]

    cells = [each.start("%%ddp 1 --devices free\nmine = os.getpid()") for each in (first, second)]
    for name in "01":
        (tmp_path / name).unlink()
    for kernel, cell in zip((first, second), cells, strict=True):
        assert kernel.finish(cell).error is None
        kernel.run("%%ddp\nassert mine == os.getpid()")
    assert {each.run("%ddp status").stdout.split(",")[0] for each in (first, second)} == {
        "1 rank on GPU 0",
        "1 rank on GPU 1",
    }

    second.run("%ddp stop")
    cell = second.start("launch(nbddp.rank, devices='free')")
    second.wait_for_output(cell, "claimed by another")
    first.process.kill()
    assert "finished, 2 ranks on GPUs 0, 1" in second.finish(cell).result


@pytest.mark.slow
def test_a_detached_run_keeps_its_claim_when_its_kernel_is_killed(new_kernel, stub, registry):
    first, second = new_kernel({**stub, **registry.env}), new_kernel({**stub, **registry.env})
    first.run("%%ddp 1 --detach --devices free\nwhile True: time.sleep(0.01)")
    folder = first.value("str(nbddp.last_run().run_dir)")
    first.process.kill()
    assert "1 rank on GPU 1" in second.value("repr(launch(nbddp.rank, nprocs=None, devices='free'))")
    second.run(f"nbddp.load_run({folder!r}).stop()")
    assert "2 ranks on GPUs 0, 1" in second.value("repr(launch(nbddp.rank, devices='free'))")


def claimed(kernel, stub):
    return [each.path for each in kernel.process.open_files() if stub["STUB_UUID"] in each.path]


def refusal(kernel, cell):
    ended = kernel.finish(kernel.start(cell))
    return ended.traceback if ended.error else ended.stderr


def test_what_is_refused_keeps_no_claim_and_ends_no_ranks(new_kernel, stub):
    nb = new_kernel(stub)
    nb.run("reader = (each for each in ())")
    unsendable = "Cannot send this to the ranks"
    refused = {
        "%%ddp --devices free --keep typo\npass": "--keep names 'typo'",
        "%%ddp --devices free --ranks 2\npass": "--ranks has 2",
        "%%ddp --devices free --backend typo\npass": "no backend 'typo'",
        "%%ddp --devices free\nnext(reader)": unsendable,
    }
    for cell, why in {
        **refused,
        "%%ddp --devices free --detach --ranks 2\npass": "--ranks has 2",
        "%%ddp --devices free --detach\nnext(reader)": unsendable,
        "launch(next, reader, devices='free')": unsendable,
        "nbddp.parallel_map(next, [reader], devices='free')": unsendable,
        "nbddp.sweep(lambda x: x, {'x': [1]}, devices='free', backend='typo')": "no backend 'typo'",
        "nbddp.sweep(lambda x: x, {'x': [reader]}, devices='free')": unsendable,
    }.items():
        assert why in refusal(nb, cell) and not claimed(nb, stub), cell

    assert "Restarting" not in nb.run("%%ddp 1 --devices free\nmine = os.getpid()").stderr
    for cell, why in refused.items():
        assert why in refusal(nb, cell.replace("%%ddp", "%%ddp 2")) and len(claimed(nb, stub)) == 1, cell
        nb.run("%%ddp\nassert mine == os.getpid()")


def test_a_cell_waits_for_as_many_gpus_as_the_ranks_that_it_shows(new_kernel, stub, tmp_path):
    nb = new_kernel(stub)
    (tmp_path / "0").write_text(str(os.getpid()))
    cell = nb.start("%%ddp --devices free --ranks 1\nprint('on rank', nbddp.rank())")
    nb.wait_for_output(cell, "Waiting for 2 free GPUs")
    (tmp_path / "0").unlink()
    assert "on rank 1" in nb.finish(cell).stdout
