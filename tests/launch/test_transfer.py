"""Tensors and arrays go to the ranks and back exactly as they are."""

import pathlib

import pytest


@pytest.mark.parametrize("seed", range(4))
def test_random_nests_there_and_back(nb, seed):
    nb.run((pathlib.Path(__file__).parent / "nests.py").read_text())
    nb.run(f"""
        nests = [make_nest(random.Random({seed} * 100 + number)) for number in range(40)]
        expected = [describe(nest) for nest in nests]
        run = launch(lambda: ([describe(nest) for nest in nests], nests))
        for seen_there, returned in run.rank_values:
            for number, wanted in enumerate(expected):
                assert seen_there[number] == wanted, (number, seen_there[number], wanted)
                assert describe(returned[number]) == wanted, number
    """)


def test_views_stay_views_and_each_rank_writes_to_its_own_copy(nb):
    @nb.run
    def _():
        array = np.zeros((300, 300), "f4")
        tensor = torch.from_numpy(array)
        row, column = tensor[1], array[:, 2]

        def job():
            row[2] = nbddp.rank() + 1
            nbddp.barrier()
            return float(array[1, 2]), float(column[1]), tensor.sum().item()

        assert launch(job).rank_values == [(1, 1, 1), (2, 2, 2)] and not array.any()


def test_ranks_hold_a_dataset_once(nb):
    @nb.run
    def _():
        import psutil

        data = torch.ones(64 << 20)

        def private_memory():
            assert data[::1024].sum() == 64 << 10
            nbddp.barrier()
            memory = psutil.Process().memory_full_info().uss
            nbddp.barrier()
            return memory

        forked = os.environ.get("NBDDP_START_METHOD") != "exec"  # or else each rank has a torch of its own
        empty = 0 if forked else launch(lambda: psutil.Process().memory_full_info().uss).value
        assert max(launch(private_memory, nprocs=3).rank_values) - empty < data.nbytes / 2


def test_a_small_result_does_not_keep_the_dataset_in_memory(nb):
    @nb.run
    def _():
        def mapped_segments():
            # The bytes that they keep in memory, whether this process has touched them or not.
            paths = [each.path for each in os.scandir("/proc/self/map_files") if "memfd:nbddp" in os.readlink(each)]
            return sum(os.stat(path).st_blocks * 512 for path in paths)

        data, table = torch.ones(64 << 20), torch.ones(10_000)
        launch(int), __import__("gc").collect()  # an earlier test's results may still be mapped
        before = mapped_segments()
        run = launch(lambda: (data.sum(), table)[1])
        assert table.nbytes <= mapped_segments() - before < data.nbytes / 2 and run.value.sum() == 10_000
