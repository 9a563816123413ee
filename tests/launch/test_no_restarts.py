"""Nothing that a notebook does makes the next launch need a kernel restart."""

import os
import sys

import pytest
from kernels import TRAINING, is_running, wait_until


def test_after_threaded_tensor_work_and_autograd(trainer):
    @trainer.run
    def _():
        def work():
            torch.set_num_threads(2)
            x = torch.randn(600, 600, requires_grad=True)
            (x @ x).sin().sum().backward()
            return x.grad.shape[0]

        work()
        assert launch(work).rank_values == [600, 600]


def test_after_a_failed_launch(trainer):
    trainer.fail("launch(lambda: 1 / 0)", "ZeroDivisionError")
    trainer.run("assert launch(train).status == 'finished'")


def test_after_redefining_a_class_old_and_new_instances_keep_their_own(nb):
    nb.run("class Thing:\n    def says(self): return 'old'\nold = Thing()\nlaunch(old.says)")
    nb.run("class Thing:\n    def says(self): return 'new'")
    assert nb.value("launch(lambda: (Thing().says(), old.says())).value") == ("new", "old")


@pytest.mark.slow
def test_after_the_fork_server_was_killed(trainer):
    trainer.run("launch(train)")
    for _ in range(2):
        (server,) = trainer.fork_servers()
        server.kill()
        trainer.run("assert launch(train).status == 'finished'")
        assert trainer.fork_servers() != [server]


@pytest.mark.slow
def test_from_two_kernels_at_once(new_kernel, tmp_path):
    kernels = [new_kernel(), new_kernel()]
    cells = []
    for number, kernel in enumerate(kernels):
        kernel.run(TRAINING)
        code = f"""
            def meet():
                open({str(tmp_path / str(number))!r}, "w").close()
                while not os.path.exists({str(tmp_path / str(1 - number))!r}):
                    time.sleep(0.01)
                train()
                return nbddp.gather({number})

            launch(meet).value
        """
        cells.append(kernel.start(code))
    for number, (kernel, cell) in enumerate(zip(kernels, cells, strict=True)):
        assert kernel.finish(cell).result == str([number, number])
        kernel.check_clean()


def test_the_fork_server_warms_at_import_unless_told_not_to(new_kernel):
    assert len(new_kernel(prelude="import nbddp").fork_servers()) == 1
    assert new_kernel({"NBDDP_WARM": "0"}, "%load_ext nbddp").fork_servers() == []


@pytest.mark.slow
@pytest.mark.forked
def test_the_fork_server_stays_unless_something_that_it_read_changes(new_kernel, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    kernel = new_kernel({"PYTHONPATH": os.pathsep.join([str(packages), *sys.path])})
    kernel.run("launch(int)")
    (server,) = kernel.fork_servers()
    kernel.run("import sklearn, torch._dynamo; os.environ['ANYTHING'] = '1'; launch(int)")
    assert kernel.fork_servers() == [server] and server.num_threads() == 1

    read_at_import = "lambda: sys.modules['tqdm'].tqdm(disable=False).mininterval"
    kernel.run("os.environ['TQDM_MININTERVAL'] = '7'")
    assert kernel.value(f"launch({read_at_import}).value") == 7
    assert not is_running(server)

    (server,) = kernel.fork_servers()
    (packages / "just_installed.py").write_text("")
    kernel.run("launch(int)")
    assert not is_running(server)
    kernel.check_clean()


@pytest.mark.slow
@pytest.mark.forked
def test_the_fork_server_makes_a_jobs_heavy_imports_but_never_the_users(new_kernel, tmp_path):
    kernel = new_kernel()
    (tmp_path / "kernel0" / "mine.py").write_text("import scipy.signal")
    (tmp_path / "kernel0" / "pandas.py").write_text("IS_MINE = True")

    @kernel.run
    def _():
        global job

        def job():
            had = [name in sys.modules for name in ("scipy.stats", "scipy.signal", "mine", "pandas")]
            import mine  # noqa: F401
            import pandas
            from scipy import stats  # noqa: F401

            return had, pandas.IS_MINE

    assert kernel.value("launch(job).value") == ([True, False, False, False], True)
    assert kernel.value("launch(job).value") == ([True, True, False, False], True)
    assert kernel.fork_servers()[0].num_threads() == 1


@pytest.mark.slow
@pytest.mark.forked
def test_no_rank_comes_from_a_fork_server_that_a_library_has_spoiled(new_kernel, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "timm.py").write_text("import os\nRANK = os.environ.get('RANK')")
    (packages / "einops.py").write_text("import threading\nthreading.Timer(0.5, int).start()")
    (packages / "peft.py").write_text("import os\n'NBDDP_RANK_OF' in dict(os.environ) or os.abort()")
    (packages / "seaborn.py").write_text("import os\nCOLOUR = os.environ['COLOUR']")
    kernel = new_kernel({"PYTHONPATH": os.pathsep.join([str(packages), *sys.path])})
    kernel.run("def had(name): return (name in sys.modules, __import__(name))[0]")
    kernel.run("def job():\n    import timm\n    return timm.RANK")
    assert kernel.value("launch(job).rank_values") == ["0", "1"]
    kernel.run("os.environ['COLOUR'] = 'red'")
    seen = "[launch(had, name).value for name in ('timm', 'einops', 'peft', 'seaborn')]"
    assert kernel.value(seen) == [False] * 4
    servers = kernel.fork_servers()
    assert kernel.value(seen) == [False, False, False, True] and kernel.fork_servers() == servers
    kernel.run("os.environ['COLOUR'] = 'blue'")
    assert kernel.value("launch(lambda: __import__('seaborn').COLOUR).value") == "blue"
    kernel.check_clean()


@pytest.mark.forked
def test_spares_see_the_notebook_as_it_is_at_the_launch_and_may_die(nb):
    def spares():
        others = set(nb.descendants() + nb.fork_servers())  # first, since a rank may be on its way out
        return {each.pid: each for each in set(nb.descendants(spares=True)) - others}

    nb.run("launch(print, nprocs=3), launch(print, nprocs=3)")  # what the first imported gets the spares replaced
    waiting = wait_until(lambda: len(found := spares()) >= 3 and found)
    nb.run("os.environ['LATE'] = 'yes'; os.mkdir('inner'); os.chdir('inner'); torch.set_default_dtype(torch.half)")
    job = "lambda: (os.getpid(), os.environ['LATE'], os.getcwd()[-5:], torch.ones(1).element_size())"
    seen = nb.value(f"launch({job}, nprocs=3, display='none').rank_values")
    assert {each[0] for each in seen} <= waiting.keys() and {each[1:] for each in seen} == {("yes", "inner", 2)}
    nb.run("torch.set_default_dtype(torch.float); del os.environ['LATE']")
    victim = next(iter(wait_until(spares).values()))
    victim.kill()
    wait_until(lambda: not victim.is_running())
    assert nb.value("launch(nbddp.rank, nprocs=3).rank_values") == [0, 1, 2]


@pytest.mark.slow
def test_the_import_loads_no_heavy_part_of_torch(new_kernel):
    kernel = new_kernel(prelude="import sys, torch, nbddp")
    assert kernel.value("'nbddp._api' in sys.modules, 'torch._dynamo' in sys.modules") == (True, False)
