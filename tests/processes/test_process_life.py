"""Code that manages its process group, its threads and its exit itself."""

import os
import sys

import pytest
from cell_code import cell_text
from kernels import wait_until


@pytest.mark.parametrize("init", ["'gloo'", "backend='gloo', init_method='tcp://127.0.0.1:1', rank=rank, world_size=2"])
def test_code_that_manages_the_process_group_itself(trainer, init):
    trainer.run(f"""
        from torch.distributed import destroy_process_group, init_process_group

        def main_worker(rank):
            os.environ["MASTER_PORT"] = "1"
            for _ in range(2):
                init_process_group({init})
                fit(DDP(model), opt, 2)
                total = torch.ones(1)
                dist.all_reduce(total, group=dist.new_group([0, 1]))
                destroy_process_group()
                assert not dist.is_initialized()
            return total.item()

        assert nbddp.spawn(main_worker, nprocs=2, devices="cpu").rank_values == [2, 2]
        assert opt.state[model.head.bias]["step"] == 4
    """)


def test_a_wrong_world_size_in_the_users_own_init_is_an_error(nb):
    cell = nb.fail("launch(lambda: dist.init_process_group('gloo', world_size=8))", "ValueError")
    assert "nprocs" in cell.error["evalue"]


def test_exit_handlers_threads_and_open_files_are_seen_through(nb, tmp_path):
    @nb.run
    def _():
        import atexit
        import tempfile
        import threading
        from pathlib import Path

        def job():
            global log, folder
            folder = tempfile.TemporaryDirectory(dir=".")
            log = open("left_open", "w")
            log.write("flushed")
            atexit.register(Path("at_exit").touch)
            threading.Timer(0.2, Path("by_thread").touch).start()

        launch(job, nprocs=1)

    assert {file.name for file in tmp_path.iterdir()} == {"left_open", "at_exit", "by_thread"}
    assert (tmp_path / "left_open").read_text() == "flushed"


@pytest.mark.forked
@pytest.mark.slow
def test_a_temporary_folder_of_the_fork_servers_outlives_its_ranks_and_ends_with_it(new_kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, tempfile\n"
        "if 'nbddp._forkserver.server' in ' '.join(sys.orig_argv): folder = tempfile.TemporaryDirectory(prefix='own')"
    )
    kernel = new_kernel({"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    kernel.run("launch(lambda: __import__('weakref').finalize(torch, int) and None)")
    (first,) = kernel.temp.glob("own*")
    kernel.run("os.environ['TORCH_CPP_LOG_LEVEL'] = 'ERROR'\nlaunch(int)")  # which takes a new fork server
    (second,) = kernel.temp.glob("own*")
    assert second != first


@cell_text
def KILLS_THE_HOST():
    global os, sys
    import os
    import shutil
    import sys

    def die_if(moment, path):
        if os.path.basename(path).startswith("nbddp-") and os.path.exists(flag := os.path.join(HERE, moment)):
            os.remove(flag), os.kill(os.getpid(), 9)

    if "nbddp._forkserver.server" in " ".join(sys.orig_argv):
        HERE, mkdir, rmtree = os.path.dirname(__file__), os.mkdir, shutil.rmtree
        os.mkdir = lambda path, *args, **kwargs: mkdir(path, *args, **kwargs) or die_if("made", path)
        shutil.rmtree = lambda path, **kwargs: die_if("to be removed", path) or rmtree(path, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["made", "to be removed"])
def test_a_fork_server_killed_while_it_handles_a_groups_folder_leaves_none(new_kernel, tmp_path, moment):
    (tmp_path / "sitecustomize.py").write_text(KILLS_THE_HOST)
    (tmp_path / moment).touch()
    kernel = new_kernel({"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    kernel.finish(kernel.start("launch(int)"))
    wait_until(lambda: not (tmp_path / moment).exists())
    kernel.check_clean()
    assert kernel.value("launch(nbddp.rank).rank_values") == [0, 1]


def test_gloos_threads_do_not_preempt_and_the_jobs_own_are_as_ever(nb):
    @nb.run
    def _():
        import contextlib

        def policies():
            before = set(os.listdir("/proc/self/task"))
            dist.barrier(dist.new_group([0, 1]))
            started = []
            for each in set(os.listdir("/proc/self/task")) - before:
                with contextlib.suppress(ProcessLookupError):  # faulthandler's comes and goes
                    started.append(os.sched_getscheduler(int(each)))
            return started, os.sched_getscheduler(0)

        started, own = launch(policies).value
        assert started.count(os.SCHED_BATCH) >= 3 and own == os.SCHED_OTHER  # a reader and two workers
