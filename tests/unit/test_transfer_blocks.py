"""What blocks must notice, what they must leave alone, and what a kernel keeps of them."""

import signal
import sys
import threading

import numpy as np
import pytest
import torch
from random_graphs import Sample, describe, pair

from nbddp._transfer.bulk import cache
from nbddp._transfer.bulk.identity import is_at, same_objects
from nbddp._transfer.table import delta, largest, paths
from nbddp._transfer.table.object_table import ObjectTable


def records(count=1100):
    return [{"label": 1, "ids": [n, 0.0], "x": torch.zeros(2, 2), "a": np.zeros(4, "f4")} for n in range(count)]


def test_a_data_set_takes_few_entries_and_one_change_few_bytes():
    kernel, rank = pair({"data": records()})
    assert len(kernel.table.entries()) == len(rank.table.entries()) == 5
    assert kernel.send_to(rank) < 100
    kernel.variables["data"][1099]["ids"].append(1)
    assert kernel.send_to(rank) < 300 and rank.variables["data"][1099]["ids"] == [1099, 0.0, 1]
    assert len(kernel.blocks()) == len(rank.blocks()) == 2


@pytest.mark.parametrize(
    "statement",
    [
        "row['label'] = True",
        "row['ids'][1] = -0.0",
        "row['b'] = row.pop('a')",
        "row['label'] = row.pop('label')",
        "row['ids'].insert(0, rows[4]['ids'].pop())",
        "row['x'].data[1, 1] = -0.0",
        "row['x'].t_()",
        "row['x'].resize_(9).zero_()",
        "row['x'].data = row['x'].view(torch.int32)",
        "row['x'].data = rows[4]['x']",
        "row['x'].grad = torch.ones(2, 2)",
        "row['a'].shape = 2, 2",
        "row['a'].flags.writeable = False",
        "variables['view'] = torch.from_numpy(row['a']); variables['view'][0] = 3",
        "variables['view'] = row['x'].numpy(); variables['view'][0] = 3",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_change_that_is_easy_to_miss(statement):
    def seen(variables):
        row, view = variables["data"][5], np.asarray(variables.get("view", [0]))
        shares = np.shares_memory(view, row["x"].numpy()), np.shares_memory(view, row.get("a", [0]))
        return repr((describe(variables), row["x"].grad, shares, "a" in row and row["a"].flags.writeable))

    kernel, rank = pair({"data": (rows := records(130))})
    before = seen(rank.variables)
    exec(statement, {"torch": torch, "rows": rows, "row": rows[5], "variables": kernel.variables})
    kernel.send_to(rank)
    assert seen(rank.variables) == seen(kernel.variables) != before


def test_small_tensors_arrive_with_storages_of_their_own_and_shared_strings_stay_shared():
    text = "a long context " * 100
    _, rank = pair({"data": [(torch.ones(3), text) for _ in range(1100)]})
    (first, one), *_, (_, other) = rank.variables["data"]
    assert one is other and first.untyped_storage().nbytes() == 12 and first.resize_(100).shape == (100,)


class Numbering:
    def __init__(self, rows):
        self.rows = rows

    def __setstate__(self, state):
        self.rows = state["rows"]
        self.rows[3].label += 1


def test_what_loading_does_to_the_data_is_no_change_of_the_ranks():
    rows = [Sample("", 0) for _ in range(130)]
    kernel, rank = pair({"rows": rows, "data": Numbering(rows)})
    rank.send_to(kernel)
    assert rows[3].label == 0 and rank.variables["data"].rows[3].label == 1


@pytest.mark.parametrize("start", ["the list", "the class", "another list"])
def test_a_class_may_lead_back_to_the_list_of_its_instances(start):
    class Row:
        pass

    sent = Row.everyone = [Row() for _ in range(130)]
    kernel, rank = pair({"root": {"the list": sent, "the class": Row, "another list": sent[::-1]}[start]})
    rows = Row.everyone if start == "the class" else rank.variables["root"]  # in one process there is one class
    assert kernel.blocks() and set(rows) == set(Row.everyone) and len(set(rows) - set(sent)) == 130


def test_what_cannot_be_sent_is_named_by_its_path():
    kernel, rank = pair({"data": records(130)})
    kernel.variables["data"][77]["lock"] = threading.Lock()
    with pytest.raises(paths.Unsendable) as caught:
        kernel.send_to(rank)
    assert paths.explain(kernel.table, kernel.variables, caught.value.entry) == "data[77]['lock'] -> _thread.lock"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one may land as a generator ends
def test_an_interrupt_anywhere_in_a_survey_loses_no_change(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def interrupt_at(count):
        def trace(frame, event, argument):
            nonlocal count
            if frame.f_code.co_filename.endswith(("walk.py", "rows.py")) and (count := count - 1) == 0:
                signal.raise_signal(signal.SIGINT)

        return trace

    interrupted = 0
    for count in (*range(1, 50), *range(50, 1500, 97)):
        kernel, rank = pair({"data": [[n] for n in range(130)], "more": [[n] for n in range(130)]})
        kernel.variables["data"][3].append([1])
        kernel.variables["more"] += [[n] for n in range(520)]
        tracing = sys.gettrace()
        try:
            sys.settrace(interrupt_at(count))
            kernel.table.survey([kernel.variables])
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(tracing)
        kernel.send_to(rank)
        assert rank.variables == kernel.variables, count
    assert interrupted > 50


def test_the_cache_keeps_within_its_limit_and_holds_nothing_that_the_notebook_dropped(monkeypatch):
    def launch(data):
        table = ObjectTable(in_kernel=True, watch=False)
        table.cache = kept
        with delta.Outbox(table) as outbox:
            outbox.pack(data, new=table.survey([data]).entries)
        table.clear()

    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    kept, lists = cache.Cache(), [[f"{n:400}" for n in range(count)] for count in (1000, 1000, 1000, 3000)]
    for number in (0, 1, 0, 2, 3):
        launch(lists[number])
    kept.tidy()
    assert [kept.find(each) is not None for each in lists] == [True, False, True, False]
    assert kept.nbytes <= 1 << 20
    lists[0].clear()
    del lists[2]
    kept.tidy()
    assert kept.nbytes == 0


def test_the_largest_variables_are_named_once_the_transfer_is_slow():
    model = torch.nn.Linear(1024, 1024, bias=False)
    variables = {"opt": {model.weight: torch.zeros(2 << 20)}, "model": model, "names": ["a"] * 100_000, "small": [1]}
    table, shown, now = ObjectTable(in_kernel=True), [], [0.0]
    entries = table.survey(variables.values()).entries
    meter = largest.Meter(shown.append, lambda: now[0])
    meter.name_with(lambda: largest.largest(table, variables, entries))
    meter.written(0, 12 << 20)
    assert not shown
    now[0] = 1
    meter.written(3 << 20, 12 << 20)
    meter.close()
    assert shown[0].text == "3 MiB of 12 MiB: names (100,000 items), opt (8 MiB), model (4 MiB)" and shown[1].closed


@pytest.mark.parametrize("count", [3, 300])
def test_objects_are_compared_by_identity(count):
    items = [float(n) for n in range(count)]
    assert same_objects(items, tuple(items)) and is_at(items[1:], items, 1, count - 1)
    assert not same_objects(items, [*items[:-1], count - 1.0]) and not same_objects(items, items[:-1])
