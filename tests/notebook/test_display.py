"""What the front end receives."""

import re

import pytest

WIDGET = "application/vnd.jupyter.widget-view+json"

JOB = """
    from {module} import tqdm, trange

    def job():
        bar = trange(3, desc="<b>epochs", disable=None)
        for epoch in bar:
            for _ in tqdm(range(2), desc="inner", leave=False):
                time.sleep(0.25)
            bar.set_postfix(loss=epoch)
        tqdm.write(f"written by {{nbddp.rank()}}")
"""


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
@pytest.mark.anywhere
def test_rank_zeros_bar_is_one_widget_and_ends_as_static_html(nb, module):
    nb.run(JOB.format(module=module))
    cell = nb.run("run = launch(job)")
    assert len(cell.of("display_data")) == 1 and any(WIDGET in bundle for bundle in cell.displays)
    models = {each["comm_id"]: each["data"]["state"]["_model_name"] for each in cell.of("comm_open")}
    assert "ButtonModel" not in models.values()
    assert len(set(re.findall(r"[012]/3", "".join(cell.pages)))) > 1 and any("inner" in page for page in cell.pages)
    assert {each["comm_id"] for each in cell.of("comm_close")} == set(models)
    final = cell.displays[-1]
    assert WIDGET not in final and "inner" not in final["text/html"]
    assert final["text/html"].count("&lt;b&gt;epochs") == 1 and "loss=2" in final["text/html"]
    assert "finished, 2 ranks on the CPU" in final["text/plain"] and "100% 3/3" in final["text/plain"]
    assert (cell.stdout, cell.stderr) == ("written by 0\n", "")
    assert nb.value("run.output(1)") == "written by 1\n"


def test_html_text_and_none(nb):
    nb.run(JOB.format(module="tqdm"))
    html = nb.run("launch(job, display='html');")
    assert len(html.displays) > 2 and not html.of("comm_open") and "3/3" in html.displays[-1]["text/html"]
    text = nb.run("launch(job, display='text');")
    assert not text.displays and "job: finished" in text.stderr and "<b>epochs: 100% 3/3" in text.stderr
    none = nb.run("os.environ['NBDDP_DISPLAY'] = 'none'; launch(job); del os.environ['NBDDP_DISPLAY']")
    assert (none.displays, none.stderr, none.stdout) == ([], "", "written by 0\n")


@pytest.mark.anywhere
def test_output_of_c_code_and_subprocesses(nb):
    @nb.run
    def cell():
        global run
        import ctypes
        import subprocess

        def job():
            subprocess.run(["echo", "from a child"])
            os.write(2, "é".encode()[:1]), os.write(2, "é".encode()[1:])
            ctypes.CDLL(None).printf(b"from C")

        run = launch(job)

    assert (cell.stdout, cell.stderr) == ("from a child\nfrom C", "é")


def test_a_bar_into_a_file_of_the_users_is_left_alone(nb):
    @nb.run
    def _():
        import io

        import tqdm

        def job():
            file = io.StringIO()
            list(tqdm.tqdm(range(2), file=file))
            return file.getvalue()

        assert "2/2" in launch(job).value


def test_all_modes_carry_the_same_facts_and_names_stay_text(nb):
    @nb.run
    def _():
        global job
        from tqdm import trange

        def job():
            opt = torch.optim.SGD([nn.Parameter(torch.ones(1))])
            for step in trange(20, desc="<script>a</script>"):
                opt.step(), time.sleep(0.03)
                nbddp.log({"<script>b</script>": step + nbddp.rank()})
                nbddp.log(loss=float("nan") if step == 7 else float("inf") if step == 9 else (-1) ** step * 1.7e308)

    for mode in ("widget", "html", "text"):
        cell = nb.run(f"launch(job, display={mode!r});")
        shown = cell.stderr if mode == "text" else cell.pages[-1]
        facts = ("finished", "2 ranks on the CPU", "20/20", "19.5", "nan at step 7", "rank 1", "steps/s", "MiB RAM")
        assert all(fact in shown for fact in facts), shown
        assert not any("<script" in page or re.search(r'points="[^"]*(nan|inf)', page) for page in cell.pages)
        assert shown.count("<script>" if mode == "text" else "&lt;script&gt;") >= 2


def test_auto_chooses_by_where_it_runs(nb):
    @nb.run
    def cell():
        os.environ["KAGGLE_KERNEL_RUN_TYPE"] = "Interactive"
        launch(time.sleep, 0.6)
        del os.environ["KAGGLE_KERNEL_RUN_TYPE"]

    assert len(cell.displays) > 1 and not cell.of("comm_open")


@pytest.mark.slow
def test_a_flood_reaches_the_run_whole_and_the_cell_in_bounds(nb):
    @nb.run
    def cell():
        global run

        def job():
            for number in range(200_000):
                print("line", number)
            for step in range(1_000_000 * nbddp.is_main()):
                nbddp.log(loss=1000 if step == 654_321 else 1)

        run = launch(job)

    lines = cell.stdout.splitlines()
    assert lines[:1000] == [f"line {number}" for number in range(1000)] and lines[-1] == "line 199999"
    assert len(lines) < 1100 and "198,950 lines left out" in cell.stdout
    sent = [
        message for message in cell.messages if message["msg_type"] in ("stream", "comm_msg", "update_display_data")
    ]
    seconds = (sent[-1]["header"]["date"] - sent[0]["header"]["date"]).total_seconds()
    assert len(sent) <= 10 * seconds + 10 and max(map(len, cell.pages)) < 30_000
    heights = [float(point.split(",")[1]) for point in re.search(r'<polygon points="(.*?)"', cell.pages[-1])[1].split()]
    assert sorted(set(heights)) == [3, 53] and heights.count(3) == 1
    assert nb.value("run.output(1).count('\\n'), len(run.metrics['loss'])") == (200_000, 1_000_000)


def test_one_endless_line_is_bounded_too(nb):
    cell = nb.run("run = launch(lambda: [print('x' * 1000, end='') for _ in range(3000)] and None)")
    assert len(cell.stdout) < 120_000 and "left out" in cell.stdout and nb.value("len(run.output())") == 3_000_000


def test_sending_a_large_payload_shows_progress(nb):
    cell = nb.run("""
        class Slow:
            def __getstate__(self):
                return time.sleep(0.15)

        parts = [(Slow(), torch.zeros(1 << 20)) for _ in range(4)]
        launch(lambda: len(parts));
    """)
    assert any("sending" in page and "of 16 MiB" in page for page in cell.pages) and "sending" not in cell.pages[-1]


@pytest.mark.anywhere
def test_warnings_and_errors_of_any_rank_come_once_with_the_ranks(nb):
    @nb.run
    def cell():
        global run
        import logging
        import threading
        import warnings

        def job():
            warnings.warn("from all")
            logging.info("info of %d", nbddp.rank())
            logging.root.handle(logging.makeLogRecord(dict(levelno=20, msg="chat", pathname=os.__file__)))
            for _ in range(3 * bool(nbddp.rank())):
                logging.getLogger("mine").error("from two")
            if nbddp.rank() == 2:
                os.write(2, b"[W1224 10:00:00 Reducer.cpp:1] from C\nchatter\n")
                threading.Thread(target=lambda: 1 / 0).start()

        run = launch(job, nprocs=3)

    for pattern in (r"\[ranks 0, 1, 2\] .*UserWarning: from all", r"\[ranks 1, 2\] .*from two", r"\[rank 2\] .*from C"):
        assert len(re.findall(pattern, cell.stderr)) == 1, cell.stderr
    assert [cell.stderr.count(text) for text in ("from two", "ZeroDivision", "info of 0", "info of", "chat")] == [
        1,
        1,
        1,
        1,
        0,
    ]
    assert nb.value("run.output(1).count('from two'), 'info of 1' in run.output(1)") == (3, True)


def test_the_notebooks_and_the_jobs_own_logging_set_up_hold(nb):
    cell = nb.run("""
        import logging
        logging.getLogger("quiet").setLevel(logging.ERROR)

        def job():
            logging.basicConfig(level=logging.DEBUG, format="%(process)d own format %(message)s")
            logging.debug("a"), logging.warning("b"), logging.getLogger("quiet").warning("c")

        launch(job);
    """)
    assert re.fullmatch(r"\d+ own format a\n\[ranks 0, 1\] \d+ own format b\n", cell.stderr), cell.stderr


@pytest.mark.parametrize("mode", ["widget", "html"])
def test_the_run_is_shown_again_after_the_job_has_cleared_the_cell(nb, mode):
    cell = nb.run(f"""
        def job():
            from IPython.display import clear_output
            nbddp.log(loss=1), time.sleep(0.5), clear_output(wait=True), time.sleep(0.5)

        launch(job, display={mode!r});
    """)
    kinds = [message["msg_type"] for message in cell.messages]
    after = cell.messages[kinds.index("clear_output") :]
    shown = next(each["content"] for each in after if each["msg_type"] == "display_data")
    assert "running" in shown["data"]["text/plain"]
    assert cell.of("update_display_data")[-1]["transient"] == shown["transient"]


def test_a_run_that_is_shown_gives_its_display(trainer):
    assert (
        "text/html" not in trainer.run("run = launch(train)\nrun").of("execute_result")[0]["data"]
    )  # it is just above
    shown = trainer.run("run").of("execute_result")[0]["data"]
    assert "finished" in shown["text/html"] and "<polyline" in shown["text/html"] and "<Run" in shown["text/plain"]

    first = trainer.run("run = launch(lambda: train(10**6), background=True)")
    cell = trainer.run("run")

    def live_widgets():
        """A thread's updates count as those of either cell."""
        sent = (*first.of("comm_msg"), *cell.of("comm_msg"))
        updated = [each["comm_id"] for each in sent if "loss" in each["data"].get("state", {}).get("value", "")]
        return {each for each in updated if updated.count(each) > 1}

    trainer.read_until(lambda: len(live_widgets()) == 2 and any(WIDGET in each for each in cell.displays))
    trainer.run("run.stop();")
    assert "Stopped between two iterations" in cell.pages[-1] and WIDGET not in cell.displays[-1]


def test_a_widgets_stop_button_is_disabled_while_a_cell_runs(trainer):
    trainer.run("import ipywidgets, gc\nrun = launch(lambda: train(10**6), background=True)")
    busy = trainer.run("pass")
    states = [each["data"].get("state", {}).get("disabled") for each in busy.of("comm_msg")]
    assert [state for state in states if state is not None] == [True, False]
    trainer.run("run.stop();")


@pytest.mark.parametrize("mode", ["html", "text"])
def test_a_late_metric_that_is_not_finite_shows_and_long_names_stay_apart(nb, mode):
    cell = nb.run(f"""
        values = {{f"validation/per_class_accuracy_{{at}}": 1.0 for at in range(20)}}
        launch(lambda: (nbddp.log(values), nbddp.log(last=float("nan"))), display={mode!r});
    """)
    shown = cell.pages[-1] if mode == "html" else cell.stderr
    assert "nan at step 0" in shown and "per_class_accuracy_10" in shown and "and 9 more" in shown
    assert mode == "text" or re.search(r"#d29922[^<]*</span> <b>", shown)


def test_the_loss_gets_a_curve_after_many_metrics_and_a_long_label_gets_an_ellipsis(nb):
    @nb.run
    def cell():
        from tqdm import trange

        def job():
            for _ in trange(1, desc="label " * 20):
                nbddp.log({f"loss_of_layer_{at}": 1.0 for at in range(20)}, loss=2.0)

        print(launch(job, nprocs=1).metrics)

    assert ">loss</span><b>2</b>" in cell.pages[-1] and "label\N{HORIZONTAL ELLIPSIS}<" in cell.pages[-1]
    assert "1 step," in cell.stdout
