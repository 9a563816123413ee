"""No work is lost, and no kernel is stuck, when things are deleted, copied, suspended or clicked twice."""

import pathlib
import shutil
import subprocess
import time

import pytest
import scenarios
from cell_code import cell_text


@cell_text
def WAITS():
    global job

    def job():
        train(2), print("going")
        while not os.path.exists(GATE):  # noqa: F821
            time.sleep(0.01)
        nbddp.save({"model": model})


SLOW = ("copytree_drops_lock", "suspended_rank_blocks_kernel", "thread_launch_takes_cell_messages")


@scenarios.each_in(pathlib.Path(__file__).with_name("scenarios"), **dict.fromkeys(SLOW, pytest.mark.slow))
def test_scenario(nb, path):
    scenarios.run(nb, path)


def test_a_double_click_on_stop_is_one_interrupt(trainer):
    cell = trainer.start(f"GATE = 'gate'\n{WAITS}\nlaunch(lambda: (job(), train(10**9)), run_dir='run')")
    trainer.wait_for_output(cell, "going")
    trainer.interrupt(), time.sleep(0.1), trainer.interrupt()
    (trainer.folder / "gate").touch()  # only now, or the second click could find the launch over
    assert "are updated" in trainer.finish(cell).error["evalue"]


def test_an_interrupt_of_wait_leaves_the_run_going_and_says_so(trainer):
    first = trainer.run(f"GATE = 'gate'\n{WAITS}\nrun = launch(job, background=True)")
    trainer.read_until(lambda: "going" in first.stdout)
    cell = trainer.interrupt_in("run.wait()")
    assert "run.stop()" in cell.error["evalue"] and "threading" not in cell.traceback
    assert "nbddp/" not in cell.traceback
    (trainer.folder / "gate").touch()
    trainer.read_until(lambda: "run.wait() brings" in first.pages[-1])
    trainer.run("run.wait();")
    assert "finished" in first.pages[-1] and "run.wait()" not in first.pages[-1]


def test_a_working_directory_that_is_deleted(trainer):
    trainer.run(f"GATE = {str(trainer.folder / 'gate')!r}\nos.mkdir('work'), os.chdir('work')\n{WAITS}")
    cell = trainer.start("run = launch(lambda: (job(), 1 / 0))")
    trainer.wait_for_output(cell, "going")
    shutil.rmtree(trainer.folder / "work")
    (trainer.folder / "gate").touch()
    assert trainer.finish(cell).error["ename"] == "ZeroDivisionError"
    assert len(list(trainer.folder.glob("work/nbddp-runs/*/checkpoints/last.pt"))) == 1
    assert "%cd" in trainer.fail("launch(train)", "FileNotFoundError").error["evalue"]
    trainer.run(f"os.chdir({str(trainer.folder)!r}); launch(train)")


def test_cells_go_on_while_their_folders_disk_is_full(trainer):
    (disk := trainer.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("no small disk can be mounted here")
    try:
        trainer.run("%%ddp 2 --devices cpu --run-dir disk/run\ntrain()")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(1 << 20))
        (note,) = trainer.run("%%ddp\ntrain(); done = True").notes
        assert "Cannot write" in note and trainer.value("done")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_cell_that_cannot_be_sent_does_not_end_the_old_ranks(trainer):
    trainer.run("%%ddp 2 --devices cpu --keep model\nmine = nbddp.rank(); train()")
    trainer.run("import threading; lock = threading.Lock()")
    trainer.fail("%%ddp 3\nlock.locked()", "TypeError")
    trainer.run("%%ddp\nassert mine == nbddp.rank() and nbddp.world_size() == 2")


def test_a_display_that_raises_is_switched_off(trainer):
    trainer.run("from nbddp._notebook.views import page\nusual, page.html = page.html, lambda *_: 1 / 0")
    try:
        cell = trainer.run(
            "assert launch(lambda: (train(), time.sleep(0.6), print('still here'))).status == 'finished'"
        )
    finally:
        trainer.run("page.html = usual")
    assert len(cell.notes) == 1 and "ZeroDivisionError" in cell.notes[0] and cell.stdout == "still here\n"


def test_hard_links_of_an_earlier_release_are_parted_by_a_resume(trainer):
    @trainer.run
    def _():
        run = launch(lambda: nbddp.save({"epoch": 1}, score=1.0, mode="min"), run_dir="r")
        os.remove(run.checkpoints.best), os.link("r/checkpoints/last.pt", "r/checkpoints/best.pt")
        there = launch(lambda: nbddp.restore({}), run_dir="other", resume="r").checkpoints
        here = launch(lambda: nbddp.restore({}), run_dir="r", resume=True).checkpoints
        assert len({os.stat(path).st_ino for each in (here, there) for path in (each.last, each.best)}) == 4
