"""Launches from the notebook's own threads keep out of each other's way, and out of the cell's."""

import pytest


@pytest.fixture
def threaded(trainer):
    trainer.run("import threading, weakref\nfrom concurrent.futures import ThreadPoolExecutor")
    return trainer


def test_from_a_thread_that_then_ends(threaded):
    @threaded.run
    def _():
        with ThreadPoolExecutor(2) as pool:  # noqa: F821
            values = list(pool.map(lambda n: launch(nbddp.world_size, nprocs=n).value, [2, 3]))
        assert values == [2, 3], values
        launch(train)


def test_each_gets_its_own_run_if_another_begins_while_the_last_one_is_freed(threaded):
    @threaded.run
    def _():
        with ThreadPoolExecutor(1) as pool:  # noqa: F821
            others = []
            weakref.finalize(launch(int), lambda: others.append(pool.submit(launch, str).result()))  # noqa: F821
            ours = launch(nbddp.world_size)
        assert (ours.value, others[0].value) == (2, "")


def test_what_the_cell_assigns_while_a_result_loads_is_kept(threaded):
    @threaded.run
    def _():
        def wait_for_the_cell():
            sys.loading.set(), sys.assigned.wait()

        class SlowToLoad:
            def __reduce__(self):
                return wait_for_the_cell, ()

        sys.loading, sys.assigned, old = threading.Event(), threading.Event(), 1  # noqa: F821
        with ThreadPoolExecutor(1) as pool:  # noqa: F821
            future = pool.submit(launch, SlowToLoad, nprocs=1)
            sys.loading.wait()
            old, new = 2, 3
            sys.assigned.set()
        del sys.loading, sys.assigned
        assert (future.result().status, old, new) == ("finished", 2, 3)


def test_a_model_is_not_updated_while_another_launch_sends_it(threaded):
    @threaded.run
    def _():
        def job():
            while not os.path.exists("sending"):
                time.sleep(0.01)
            train()

        class Watch:
            def __reduce__(self):
                if not os.path.exists("sending"):
                    open("sending", "w").close()
                    while sys.first.status == "running":
                        time.sleep(0.01)
                    sys.waiting.join(1)
                    sys.overtaken = not sys.waiting.is_alive()
                return int, ()

        before, sys.first = snapshot(model), launch(job, background=True)
        sys.waiting = threading.Thread(target=sys.first.wait)  # noqa: F821
        sys.waiting.start()
        sent = launch(lambda _: snapshot(model), Watch(), in_place=False).value
        sys.waiting.join()
        assert not sys.overtaken and same(sent, before) and not same(snapshot(model), before)
        del sys.first, sys.waiting, sys.overtaken
