"""`parallel_map`."""

import pytest
from kernels import wait_until


@pytest.mark.anywhere
def test_every_kind_of_items_comes_back_in_order(trainer):
    @trainer.run
    def cell():
        import dataclasses
        import functools

        import pandas as pd

        where = {"cluster": globals()["nodes_2"], "nprocs": 1} if "nodes_2" in globals() else {"nprocs": 2}
        each = functools.partial(nbddp.parallel_map, devices="cpu", **where)

        @dataclasses.dataclass
        class Row:
            at: int

        def embed(batch):
            net = nbddp.prepare(model)
            assert net is nbddp.prepare(model) and not isinstance(net, DDP) and nbddp.gather(1) == [1]
            assert len(nbddp.loader(X, 16)) == 10
            return {"out": net(batch[0]), "y": batch[1].bfloat16()}

        joined = each(embed, torch.utils.data.TensorDataset(X, Y), batch_size=7, cat=True)
        assert_close(joined, {"out": model(X).detach(), "y": Y.bfloat16()})
        assert not joined["out"].requires_grad
        assert each(Row, iter(range(30_000))) == list(map(Row, range(30_000))) == nbddp.last_run().value
        frame = pd.DataFrame({"a": range(9)}, index=range(9, 0, -1))
        assert each(lambda rows: rows + 1, frame, batch_size=4, cat=True).equals(frame + 1)
        assert each(lambda row: int(row["a"]), frame) == list(range(9))
        assert each(lambda rows: rows * 2, np.arange(5), batch_size=2, cat=True).tolist() == [0, 2, 4, 6, 8]
        rows = each(lambda row: row, X)
        assert torch.equal(torch.stack(rows), X) and rows[0].untyped_storage().nbytes() == 24
        assert each(abs, []) == []

    assert "30000/30000" in "".join(cell.pages) and not cell.notes


def test_ranks_take_work_as_they_fall_free_and_an_error_names_its_item(nb):
    @nb.run
    def _():
        global job

        def job(item):
            if item == "slow":
                while not os.path.exists("last"):  # which the other rank must reach alone
                    time.sleep(0.01)
            if item == "last":
                open("last", "w").close()
            return item.upper()

        items = ["slow", *"abcdefgh" * 5, "last"]
        assert nbddp.parallel_map(job, items, nprocs=2, devices="cpu") == [each.upper() for each in items]

    cell = nb.fail(
        "nbddp.parallel_map(job, ['slow'] + ['a'] * 20 + [1.5, 'z'], nprocs=1, devices='cpu')", "AttributeError"
    )
    assert "item 21: 1.5" in cell.traceback and "21 results" in cell.traceback
    assert nb.value("nbddp.last_run().value") == {0: "SLOW", **dict.fromkeys(range(1, 21), "A")}
    cell = nb.fail(
        "nbddp.parallel_map(lambda x: x if x < 3 else open('f', 'w'), range(5), nprocs=1, devices='cpu')",
        "TypeError",
    )
    assert "result for item 3: 3 cannot be sent" in cell.traceback and nb.value("nbddp.last_run().value") == {
        0: 0,
        1: 1,
        2: 2,
    }
    assert "at item 0" in nb.fail("nbddp.parallel_map(os._exit, [1], devices='cpu')", "WorkerError").traceback
    assert "Give a list" in nb.fail("nbddp.parallel_map(len, 'text')", "TypeError").traceback


def test_an_interrupt_keeps_each_finished_item(nb, tmp_path):
    @nb.start
    def cell():
        def job(at):
            if at >= 500:
                open(f"stuck-{nbddp.rank()}", "w").close()
                time.sleep(100)
            open("finished", "a").write(f"{at}\n")
            return -at

        nbddp.parallel_map(job, range(1000), nprocs=2, devices="cpu")

    wait_until(lambda: len(list(tmp_path.glob("stuck-*"))) == 2)
    nb.interrupt()
    assert nb.finish(cell).error["ename"] == "Interrupted"
    finished = list(map(int, (tmp_path / "finished").read_text().split()))
    assert nb.value("nbddp.last_run().value") == {at: -at for at in finished} and sorted(finished) == list(range(500))


@pytest.mark.gpu(count=2)
def test_results_come_back_on_the_cpu(trainer):
    @trainer.run
    def _():
        def embed(rows):
            out = nbddp.prepare(model)(rows.to(nbddp.device()))
            assert out.device.type == KIND
            return out

        assert_close(nbddp.parallel_map(embed, X, batch_size=8, cat=True), model(X).detach())
        assert "2 ranks on GPUs 0, 1" in repr(nbddp.last_run()) and model.head.weight.is_cpu


def test_a_result_that_cannot_be_loaded_or_sent_costs_only_itself(nb):
    @nb.run
    def _():
        global Skipped

        class Skipped(Exception):
            def __init__(self, path, line):
                super().__init__(f"{path}:{line}")

        def parse(at):
            return {40: Skipped("a.csv", 7), 70: (each for each in "ab")}.get(at, {"at": at})

        with pytest.raises(TypeError, match=r"missing 1 required(?s:.*)item 40, 70 (?s:.*)the 98 results"):
            nbddp.parallel_map(parse, range(100), nprocs=2, devices="cpu")
        assert nbddp.last_run().value == {at: {"at": at} for at in range(100) if at not in (40, 70)}

        def hopeless(at):
            open("calls", "a").write("x")
            return (each for each in "ab")

        with pytest.raises(TypeError, match="item 0: 0 cannot be sent"):
            nbddp.parallel_map(hopeless, range(10_000), nprocs=1, devices="cpu")
        assert os.path.getsize("calls") < 100
