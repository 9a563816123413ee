"""Ranks start while the kernel packs, and are used only if they fit what was packed."""

import pytest
from cell_code import cell_text
from kernels import wait_until


@cell_text
def WITNESS():
    global Waits, connected, ahead
    import contextlib

    import psutil

    def connected():
        found = set()
        for each in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if each.name() != "nbddp-spare" and any(link.raddr for link in each.net_connections("tcp")):
                    found.add(each.pid)
        return found

    class Waits:
        """Packing gets past this only once two ranks have met."""

        def __init__(self, then=tuple):
            self.then = then

        def __reduce__(self):
            deadline = time.monotonic() + 60
            while len(ranks := connected()) < 2:
                assert time.monotonic() < deadline, "no ranks have started"
                time.sleep(0.01)
            ahead.update(ranks)
            self.then()
            return int, ()

    ahead = set()
    for _ in range(2):  # the second comes after all that the first has the fork server import
        launch(lambda: psutil.__name__)


def as_witness(nb):
    nb.run(WITNESS)
    nb.run("from nbddp._cluster import fork_server")
    wait_until(lambda: nb.value("fork_server.is_ready_for(())"))
    return nb


@pytest.fixture
def witness(nb):
    return as_witness(nb)


@pytest.mark.parametrize("devices", ["cpu", pytest.param([0, 1], marks=pytest.mark.gpu(count=2))])
def test_a_launch_runs_on_the_ranks_that_met_during_its_packing(witness, devices):
    witness.run(f"run = launch(lambda _: (os.getpid(), torch.initial_seed()), Waits(), devices={devices!r})")
    assert witness.value("ahead") == witness.value("{pid for pid, _ in run.rank_values}")
    assert witness.value("[seed - run.seed for _, seed in run.rank_values]") == [0, 1]


def test_so_does_the_first_cell(witness):
    witness.run("slow = Waits()")
    witness.run("%%ddp 2 --devices cpu --seed 7\nseen = nbddp.gather((os.getpid(), torch.initial_seed(), slow))")
    assert witness.value("ahead") == witness.value("{each[0] for each in seen}")
    assert witness.value("[each[1] for each in seen]") == [7, 8]


def test_so_does_a_map(witness):
    witness.run("pids = nbddp.parallel_map(lambda _: os.getpid(), [Waits(), 0, 0], nprocs=2, devices='cpu')")
    witness.run("assert len(pids) == 3 and ahead.issuperset(pids)")


@pytest.mark.slow
@pytest.mark.forked
def test_they_are_replaced_by_ranks_that_have_the_job_s_library(new_kernel):
    witness = as_witness(new_kernel())

    @witness.run
    def _():
        global Waits, ahead

        def job(_):
            had = "pandas" in sys.modules
            import pandas  # noqa: F401

            return os.getpid(), had

        found = dict(launch(job, Waits()).rank_values)
        assert len(ahead) == 2 and ahead.isdisjoint(found) and list(found.values()) == [True, True]


def test_what_packing_changes_still_reaches_the_ranks(witness):
    @witness.run
    def _():
        global Waits, ahead
        try:
            run = launch(lambda _: (os.getpid(), os.getenv("LATE")), Waits(lambda: os.environ.update(LATE="yes")))
        finally:
            del os.environ["LATE"]
        assert [value for _, value in run.rank_values] == ["yes"] * 2 and ahead.isdisjoint(dict(run.rank_values))


@pytest.mark.parametrize("call", ["launch(id, slow)", "%%ddp 2 --devices cpu\nid(slow)"])
def test_a_job_that_is_refused_ends_them_and_draws_no_seed(witness, call):
    witness.run("slow, before = Waits(lambda: 1 / 0), torch.get_rng_state()")
    assert "Cannot send" in witness.fail(call, "TypeError").traceback
    witness.run("assert ahead and not connected() and torch.equal(before, torch.get_rng_state())")


@pytest.mark.forked
def test_ranks_that_were_spares_show_no_trace_of_their_rehearsal(nb):
    nb.run("launch(int)")
    wait_until(lambda: not nb.ranks() and len(nb.descendants(spares=True)) >= 3)  # with the fork server
    cell = nb.run("launch(int)")
    assert cell.stdout == cell.stderr == ""
