"""What the kernel keeps of a cell's output, for a page that has missed it."""

import json
import time

import pytest

from nbddp._notebook.lab import transcripts
from nbddp._notebook.lab.transcripts import PROMPT, Transcript, Transcripts


class Kernel:
    def __init__(self):
        self.kept, self.count = Transcripts(), 0

    def run(self, cell, *, shows_a_run=True):
        self.count += 1
        self.kept.begin(Transcript(cell, {"msg_id": str(self.count)}, "source"))
        if shows_a_run:
            self.kept.keep(str(self.count), self.count)

    def send(self, kind, request=None, **content):
        self.kept.hear(str(request or self.count), kind, json.dumps(content).encode())

    def display(self, kind, display_id, text):
        self.send(kind, data={"text/plain": text}, transient={"display_id": display_id})

    def end(self):
        self.send("status", execution_state="idle")

    def texts(self, cell):
        (found,) = self.kept.wanted(None, [cell])
        contents = [content for _, content in found.replay()["messages"]]
        return [each.get("text") or each.get("prompt") or each.get("data", {}).get("text/plain") for each in contents]


@pytest.fixture
def kernel():
    return Kernel()


def test_a_transcript_is_what_a_notebook_would_show(kernel):
    kernel.run("a")
    kernel.send("stream", name="stdout", text="gone")
    kernel.send("clear_output", wait=True)
    assert kernel.texts("a") == ["gone", None]
    kernel.display("display_data", "view", "1")
    kernel.send("comm_msg", data={"text/plain": "no output"})
    kernel.send(PROMPT, prompt="(Pdb) ", password=False)
    assert kernel.texts("a") == ["1", "(Pdb) "]
    kernel.send(PROMPT, echo="(Pdb) c\n")
    kernel.end()
    kernel.run("b", shows_a_run=False)
    kernel.display("update_display_data", "view", "2")
    kernel.send("stream", request=1, name="stdout", text="from the background")
    kernel.send("stream", name="stdout", text="of another cell")
    assert kernel.texts("a") == ["2", "(Pdb) c\n", "from the background"]


def test_a_page_gets_only_the_cells_with_a_run_that_are_newer_than_its_own(kernel):
    for cell in ("saved", "plain", "run again"):
        kernel.run(cell, shows_a_run=cell != "plain"), kernel.end()
    kernel.run("run again", shows_a_run=False), kernel.end()
    kernel.run("at a prompt")

    def cells(*asked):
        return [each.cell for each in kernel.kept.wanted(*asked)]

    assert cells(0, []) == cells(time.time(), ["saved", "plain"]) == ["saved", "at a prompt"]
    assert cells(time.time(), []) == ["at a prompt"] and cells(None, []) == []


def test_memory_is_bounded_and_the_runs_view_outlasts_a_flood(kernel, monkeypatch):
    monkeypatch.setattr(transcripts, "_MOST_OF_A_CELL", 10_000)
    monkeypatch.setattr(transcripts, "_MOST_OF_ALL", 25_000)
    for cell in map(str, range(20)):
        kernel.run(cell)
        kernel.display("display_data", cell, "nbddp-live")
        for line in range(500):
            kernel.send("stream", name="stdout", text=f"line {line}")
        kernel.display("update_display_data", cell, "finished")
        kernel.end()
    note, view, *lines = kernel.texts("19")
    assert "left out" in note and view == "finished" and lines[-1] == "line 499"
    assert 0 < sum(each.size for each in kernel.kept.wanted(0, [])) <= 25_000
