"""A kernel that is held up reads a rank's older heartbeats together with its newer stack, and must keep the stack."""

import contextlib
import re

import psutil
import pytest
from cell_code import cell_text
from kernels import is_running, wait_until


@cell_text
def HELD_UP():
    global ctypes, while_the_kernel_stands_still
    import ctypes
    import pathlib

    def while_the_kernel_stands_still():
        pathlib.Path(f"{os.getpid()}.rank").touch()
        while not os.path.exists("go"):
            time.sleep(0.01)
        time.sleep(0.5)  # two heartbeats


@contextlib.contextmanager
def held_up(kernel):
    """Gives the rank that called `while_the_kernel_stands_still`."""
    (sign,) = wait_until(lambda: list(kernel.folder.glob("*.rank")))
    rank = psutil.Process(int(sign.stem))
    kernel.process.suspend()
    try:
        (kernel.folder / "go").touch()
        yield rank
    finally:
        kernel.process.resume()


def test_a_crash_is_shown_with_its_stack(nb):
    nb.run(HELD_UP)
    cell = nb.start("def job():\n    while_the_kernel_stands_still()\n    ctypes.string_at(0)\n\nlaunch(job, nprocs=1)")
    with held_up(nb) as rank:
        wait_until(lambda: not is_running(rank))
    assert "line 3, in job\n    ctypes.string_at(0)" in nb.finish(cell).error["evalue"]


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_not_called_frozen(nb):
    nb.run(HELD_UP)
    cell = nb.start("""
        def job():
            while_the_kernel_stands_still()
            ctypes.PyDLL(None).system(b"sleep 2.5; touch dumped; until [ -e seen ]; do sleep 0.05; done")
            while not os.path.exists("seen again"): time.sleep(0.01)

        launch(job, nprocs=1);
    """)
    with held_up(nb):
        wait_until((nb.folder / "dumped").exists)
    notice = re.search(r"No progress for \d+ s: (.*?)\.<", nb.wait_for_page(cell, "No progress"))[1]
    (nb.folder / "seen").touch()
    try:
        assert re.fullmatch(r"rank 0 is at Cell In\[\d+\], line 3, in C code that holds the GIL", notice)
        nb.wait_for_page(cell, "line 4.<")
    finally:
        (nb.folder / "seen again").touch()
    assert nb.finish(cell).error is None


def test_the_crash_of_a_ranks_child_is_not_taken_for_the_ranks(nb):
    @nb.raises("WorkerError")
    def cell():
        def job():
            if not (child := os.fork()):
                os.abort()
            os.waitpid(child, 0)
            os._exit(3)

        launch(job, nprocs=1)

    cause, printed = cell.error["evalue"].partition("Its last output")[0], nb.value("nbddp.last_run().output(0)")
    assert "status 3" in cause and "stack" not in cause and "Fatal Python error: Aborted" in printed
