"""Long lists of Python objects: kept between launches, loaded by spare ranks, and shown while they travel."""

import contextlib
import os

import psutil
import pytest
from cell_code import cell_text
from kernels import wait_until


@cell_text
def RECORDS():
    global records, pairs

    records = [{"text": f"line {n}", "ids": [n, n + 1]} for n in range(20_000)]
    pairs = [(torch.full((64,), float(n)), n) for n in range(2000)]


def descriptors(process):
    links = []
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                links.append(os.readlink(entry))
    return links


def kept(nb):
    return sum("kept-by-nbddp" in link for link in descriptors(nb.process))


def waiting_spares(nb):
    """Those that have loaded what the kernel offers hold its pipe, and sleep."""
    pipes, found = {link for link in descriptors(nb.process) if link.startswith("pipe:")}, 0
    for each in nb.descendants(spares=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_idle = each.name() == "nbddp-spare" and each.status() == "sleeping"
            found += is_idle and not pipes.isdisjoint(descriptors(each))
    return found


@pytest.mark.forked
def test_unchanged_data_is_kept_and_loaded_ahead_until_it_changes_or_goes(nb):
    nb.run(RECORDS)

    @nb.run
    def _():
        global read

        def read():
            records[7]["ids"].append("only here")
            return records[7]["ids"][:-1], pairs[7][0][0].item(), len(records)

        assert launch(read).value == ([7, 8], 7, 20_000)

    assert kept(nb) == 2
    wait_until(lambda: waiting_spares(nb) == 2)

    @nb.run
    def cell():
        from nbddp._transfer.bulk import cache

        # With the packed form spoilt, only ranks that loaded it as spares can have the data.
        for data in (records, pairs):
            os.pwrite(cache.of_launches.find(data).segment.fd, bytes(64), 0)
        del data
        assert launch(read).rank_values == [([7, 8], 7, 20_000)] * 2

    assert any("Rank 0 changed records[7]['ids']," in note for note in cell.notes)

    nb.run("records[7]['ids'][0] = True; pairs[7][0].data[0] = 9")
    assert nb.value("[repr(each[:2]) for each in launch(read).rank_values]") == ["([True, 8], 9.0)"] * 2
    nb.run("one = records[7]; launch(read, bring_back=['records']); assert one['ids'][-1] == 'only here'")

    nb.run("launch(read); del pairs")
    assert kept(nb) == 1
    wait_until(lambda: waiting_spares(nb) == 2)
    nb.run("%ddp stop")
    assert kept(nb) == 0
    wait_until(lambda: waiting_spares(nb) == 0)


@pytest.mark.forked
def test_spares_give_the_memory_back_at_a_stop(nb):
    def largest():
        spares = (each for each in nb.descendants(spares=True) if each.name() == "nbddp-spare")
        return max(each.memory_full_info().uss for each in spares) >> 20

    nb.run("data = [torch.full((2000,), float(n)) for n in range(8000)]\nlaunch(lambda: len(data));")  # 61 MiB
    wait_until(lambda: waiting_spares(nb) >= 2)
    loaded = largest()
    nb.run("%ddp stop")
    wait_until(lambda: largest() < loaded - 50, 10)


@pytest.mark.slow
def test_cells_keep_the_rules_for_what_is_inside_a_data_set(nb):
    nb.run(RECORDS)
    nb.run("one = records[600]")
    cell = nb.run("""
        %%ddp 2 --devices cpu
        records[600]["ids"].append(5)
        part, mine, equal = records[:1000], [[nbddp.rank()] for _ in range(600)], [[n] for n in range(600)]
        if nbddp.rank():
            alias = equal[3]
        large = [torch.zeros(4000) for _ in range(17_000)] if nbddp.rank() == 0 else None
    """)
    shown = "".join(each["data"]["text/plain"] for each in cell.of("display_data")) + cell.stdout
    assert "rank 0's): alias, mine." in shown and "Stay on the ranks: large." in shown
    nb.run("assert one['ids'] == [600, 601, 5] and part[600] is one and part[3] is records[3]")
    nb.run("del large; mine[5].append(7); equal[3].append(1); part[3]['text'] = 'new'")
    nb.run("%%ddp --keep pairs\nseen = nbddp.gather((mine[5], equal[3], records[3]['text'])); pairs[0][0].add_(1);")
    nb.run("assert seen == [([0, 7], [3, 1], 'new')] * 2")
    assert "pairs" in nb.run("%ddp status").stdout
    nb.run("assert pairs[0][0][0] == 1")
    nb.run("%%ddp\nif nbddp.rank(): records[9999]['text'] = 'its own'")
    nb.run("%ddp push records")
    nb.run("%%ddp\nassert records[9999]['text'] == 'line 9999' and part[3] is records[3]")


def test_a_slow_transfer_names_the_largest_variables_both_ways(nb):
    nb.run(RECORDS)

    @nb.run
    def cell():
        global model, job

        class Slow:
            def __getstate__(self):
                return time.sleep(0.2)

        model = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(3))
        for layer in model:
            layer.slow = Slow()

        def job():
            for layer in model:
                layer.weight.data.add_(len(records))
                layer.slow = Slow()

        launch(job)

    assert any("sending" in page and "model (12 MiB), records (20,000 items)" in page for page in cell.pages)
    assert any("bringing back" in page for page in cell.pages)
    assert "sending" not in cell.pages[-1] and "bringing back" not in cell.pages[-1]
