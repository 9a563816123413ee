"""%%ddp is a normal cell, and its ranks are cheap to keep."""

import os
import re
import sys
import time

import IPython
import pexpect
import pytest
from kernels import is_running

DDP = "%%ddp 2 --devices cpu\n"


def test_last_expression_display_and_figures_in_order(nb):
    nb.run(f"{DDP}import matplotlib.pyplot as plt, pandas as pd\nfrom IPython.display import HTML, display as show")

    @nb.run
    def cell():
        # %%ddp --display none
        print("one")
        display(pd.DataFrame({"a": [1]}))  # noqa: F821
        print("two")
        show(HTML("<i>three</i>"))  # noqa: F821
        plt.plot([1, 2])  # noqa: F821
        plt.show()  # noqa: F821
        plt.figure()  # noqa: F821
        {"rank": nbddp.rank()}

    kinds = [each["msg_type"] for each in cell.messages if each["msg_type"] in ("stream", "display_data")]
    assert kinds == ["stream", "display_data", "stream", "display_data", "display_data", "display_data"]
    assert "<table" in cell.displays[0]["text/html"] and cell.displays[1]["text/html"] == "<i>three</i>"
    assert all("image/png" in bundle for bundle in cell.displays[2:]) and cell.result == "{'rank': 0}"
    # On a busy machine no cell is sure to be over within the usual time.
    nb.run("from nbddp._notebook.views import plain\nusual, plain._FIRST_AFTER = plain._FIRST_AFTER, 60")
    quiet = nb.run("%%ddp\n1 + 1;")
    nb.run("plain._FIRST_AFTER = usual")
    assert (quiet.result, quiet.displays, quiet.stdout) == (None, [], "")


def test_magics_shell_commands_imports_and_definitions(nb):
    nb.run("word, n, count = 'hello', 3, 2")
    cell = nb.run("""
        %%ddp $count --devices cpu
        %time total = n * nbddp.world_size()
        !echo $word
        lines = !echo {n}
        import xml.dom.minidom as dom
        def plus(x): return x + n
        class Made:
            size = plus(1)
        made = Made()
    """)
    assert "Wall time" in cell.stdout and "hello" in cell.stdout
    nb.run("n = 10")
    assert nb.value("total, list(lines), dom.__name__, plus(1), type(made) is Made, len(In) > 3") == (
        (6, ["3"], "xml.dom.minidom", 11, True, True)
    )
    assert "Wall time" in nb.run("%%ddp\n%%time\nn + 1").stdout


def test_a_command_at_the_top_level_runs_once_on_a_machine_and_all_ranks_wait(nb):
    nb.fail("%%ddp 3 --devices cpu\n1 / nbddp.rank()\n!echo never >> log", "ZeroDivisionError")
    nb.run("""
        %%ddp 3 --devices cpu
        half = nbddp.rank() // 2
        !sleep 0.2; echo once >> log
        first = open("log").read()
        !echo {half} >> log
        pid = !echo $$$$
        if nbddp.rank() == 2:
            !echo inside >> log
            assert open("log").read().endswith("inside\\n")
        seen = nbddp.gather((first, pid.s))
    """)
    nb.run("%%ddp\n%%bash\necho bash >> log")
    assert nb.value("len(set(seen)), seen[0][0]") == (1, "once\n")
    assert sorted((nb.folder / "log").read_text().split()) == ["0", "1", "bash", "inside", "once"]


def test_errors_show_the_cells_own_lines(nb):
    cell = nb.fail(f"{DDP}\nx = 1\ny = (", "SyntaxError")
    assert re.search(r'(In\[\d+\]|"), line 4', cell.traceback) and not nb.ranks()  # IPython 7 names a file
    cell = nb.fail(f"{DDP}def f():\n    return 1 / 0\nf()", "ZeroDivisionError")
    count = cell.of("execute_input")[0]["execution_count"]
    assert f"Cell In[{count}], line 4" in cell.traceback or IPython.version_info < (8,)
    assert re.search(r"-> 3 +return 1 / 0", cell.traceback)
    assert "nbddp/" not in cell.traceback


@pytest.mark.parametrize(
    "cell",
    [
        *(f"%%ddp {line}\npass" for line in ("four", "0", "--bogus", "2 --ranks 5", "--devices gpu", "--seed -1", "'")),
        *(f"%ddp {line}" for line in ("frob", "pull", "stop now", "4", "pull x --discard")),
    ],
)
def test_a_bad_option_gets_a_usage_message(nb, cell):
    done = nb.finish(nb.start(cell))
    assert "UsageError" in done.stderr and re.search(r"usage: \S*%", done.stderr) and not nb.ranks()


def test_below_a_comment_it_says_where_it_belongs(nb):
    assert "must be the cell's first line" in nb.finish(nb.start("# train\n%%ddp 2\npass")).stderr


def test_help(nb):
    help_text = nb.value("get_ipython().object_inspect_text('%%ddp', 0)")
    assert "--fresh" in help_text and "%ddp pull" in help_text


def test_whose_output_is_shown(nb):
    assert nb.run("%%ddp 3 --devices cpu --ranks 1\nprint(nbddp.rank())\nnbddp.rank()").stdout == "1\n"
    cell = nb.run("%%ddp --ranks all\nprint('from', nbddp.rank())")
    assert sorted(cell.stdout.splitlines()) == ["[0] from 0", "[1] from 1", "[2] from 2"]


def test_ranks_stay_until_the_options_change(nb):
    nb.run(f"{DDP}sys.mark = 1")
    first = set(nb.ranks())
    assert nb.run("%%ddp\nsys.mark").result == nb.run("%%ddp 2\nsys.mark").result == "1"
    draws = [nb.run("%%ddp --seed 4\ntorch.rand(())").result for _ in range(2)]
    assert draws[0] == draws[1] and set(nb.ranks()) == first
    for line, count in (("3", 3), ("--fresh", 3)):
        cell = nb.run(f"%%ddp {line}\nassert not hasattr(sys, 'mark')\nsys.mark = 1")
        assert "Restarting" in cell.notes[0] and len(nb.ranks()) == count
    assert not any(map(is_running, first))


def test_a_refused_restart_shows_no_frame_of_ours(nb):
    nb.run(f"{DDP}pass")
    nb.run("reader = (each for each in ())")
    shown = nb.fail("%%ddp --fresh\nnext(reader)", "TypeError").traceback
    assert "reader -> generator" in shown and not re.search(r"\w\.py:\d", shown)


def test_idle_ranks_status_a_launch_beside_them_and_stop(trainer):
    assert trainer.run("%ddp status").stdout == "No ranks are up.\n"
    trainer.run(f"{DDP}net, mine, file = nbddp.prepare(model), nbddp.rank(), open(os.devnull)\ntrain()")
    ranks = trainer.ranks()
    status = trainer.run("%ddp status").stdout
    assert all(f"process {rank.pid}" in status for rank in ranks)
    assert re.search(r"X +Tensor +3.8 KiB", status) and re.search(r"mine +int +differs", status)
    assert re.search(r"file .*only on the ranks", status)

    used = lambda: [sum(rank.cpu_times()[:2]) for rank in ranks]  # noqa: E731, RUF100
    before, start = used(), time.monotonic()
    cell = trainer.run("launch(lambda: (train(), time.sleep(4)))")
    assert all(after - first < 0.01 * (time.monotonic() - start) for first, after in zip(before, used(), strict=True))
    assert "%ddp stop" in cell.notes[0]
    trainer.run("%%ddp\n_there = snapshot(net)")
    trainer.run("assert same(_there, snapshot(model))")
    assert "file" in trainer.run("%ddp stop").stdout and not any(map(is_running, ranks))


@pytest.mark.slow
def test_load_ext_under_nbclient(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    sources = ["%load_ext nbddp", "x = 20", f"{DDP}import os\ny = x + int(os.environ['WORLD_SIZE'])\ny", "y + 1"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    assert [cell.outputs[-1].data["text/plain"] for cell in notebook.cells[2:]] == ["22", "23"]


def test_in_terminal_ipython(tmp_path):
    env = {**os.environ, "IPYTHONDIR": str(tmp_path), "TERM": "dumb"}
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor"]
    with pexpect.spawn(sys.executable, arguments, env=env, cwd=tmp_path, encoding="utf-8", timeout=120) as terminal:
        terminal.sendline("import nbddp; x = 20")
        terminal.sendline(f"{DDP}y = x + nbddp.world_size()\nprint('rank', nbddp.rank(), 'here'); y\n\n")
        terminal.expect("rank 0 here")
        terminal.expect(r"Out\[\d\]: 22")
        terminal.sendline("y + 1")
        terminal.expect(r"Out\[\d\]: 23")
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)


def test_what_ipython_does_for_a_plain_cell(nb, tmp_path):
    (tmp_path / "inner").mkdir()
    assert nb.run("%%ddp 2 --devices cpu\n1;  # a remark").result is None
    assert nb.run("%%ddp\n1  # a remark;").result == "1"
    assert nb.run("%%ddp\n%cd -q inner\nos.path.basename(os.getcwd())").result == "'inner'"
    nb.run("%%ddp\n%%capture caught\nprint('inside')\n1")
    assert nb.run("%%ddp\nprint(caught.stdout)").stdout.startswith("inside\n")
    nb.run("flags = get_ipython().compile.flags")
    nb.run("from __future__ import annotations")
    nb.run("%%ddp\nclass Node:\n    def copy(self) -> Node: ...")
    nb.run("get_ipython().compile.flags = flags")
