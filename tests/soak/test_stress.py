"""A day's use of one kernel leaves no memory, descriptor or thread behind."""

import os

import pytest
from kernels import PRELUDE, TRAINING, wait_until

pytestmark = [pytest.mark.stress, pytest.mark.timeout(2500)]
SHARE = float(os.environ.get("TEST_STRESS_SHARE", 1))


def test_500_launches_and_2000_cells_leave_everything_flat(new_kernel):
    kernel = new_kernel(prelude=PRELUDE + TRAINING)

    @kernel.run
    def _():
        global ctypes, gc, job
        import ctypes
        import gc

        def job():
            train(), print("text")
            return torch.ones(100_000)

    def measure():
        kernel.run("%ddp stop\nlaunch(print)\ngc.collect(), ctypes.CDLL(None).malloc_trim(0);")
        kernel.check_clean()
        wait_until(lambda: len(kernel.descendants()) == 1 and len(kernel.descendants(spares=True)) == 3)
        both = (kernel.process, *kernel.fork_servers())
        return [(each.num_fds(), each.num_threads()) for each in both], [each.memory_full_info().uss for each in both]

    def use(launches, cells):
        for _ in range(launches):
            kernel.run("run = launch(job)")
        for number in range(cells):
            kernel.run(
                ["%%ddp 2 --devices cpu\nbig = job()", "%%ddp 2\nmine = nbddp.rank()", "%%ddp 2\ntrain(1)"][number % 3]
            )
            if number == cells // 2:
                halfway = [each.memory_info().rss for each in sorted(kernel.ranks(), key=lambda each: each.pid)]
        at_the_end = [each.memory_info().rss for each in sorted(kernel.ranks(), key=lambda each: each.pid)]
        return max(after - before for before, after in zip(halfway, at_the_end, strict=True))

    use(20, 60)
    counts, memory = measure()
    on_a_rank = use(int(500 * SHARE), int(2000 * SHARE))
    later_counts, later_memory = measure()
    growth = [after - before for before, after in zip(memory, later_memory, strict=True)]
    in_mib = [round(each / 2**20, 1) for each in (*growth, on_a_rank)]
    print(f"growth in MiB of the kernel, the fork server and a rank: {in_mib}")
    # IPython itself keeps each cell's text and output. One leaked result per run would be 400 MiB.
    assert later_counts == counts and growth[0] < 30 << 20 and max(growth[1], on_a_rank) < 5 << 20
