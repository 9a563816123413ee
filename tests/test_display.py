"""What the front end receives."""

import pytest

WIDGET = "application/vnd.jupyter.widget-view+json"

JOB = """
    from {module} import tqdm, trange

    def job():
        bar = trange(3, desc="<b>epochs", disable=None)
        for epoch in bar:
            for _ in tqdm(range(2), desc="inner", leave=False):
                time.sleep(0.15)
            bar.set_postfix(loss=epoch)
        tqdm.write(f"written by {{nbddp.rank()}}")
"""


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_rank_zeros_bar_is_one_widget_and_ends_as_static_html(nb, module):
    nb.run(JOB.format(module=module))
    cell = nb.run("run = launch(job)")
    assert len(cell.of("display_data")) == 1 and any(WIDGET in bundle for bundle in cell.displays)
    models = {each["comm_id"]: each["data"]["state"]["_model_name"] for each in cell.of("comm_open")}
    updates = [each for each in cell.of("comm_msg") if models[each["comm_id"]] == "FloatProgressModel"]
    assert len({each["data"]["state"]["value"] for each in updates}) > 1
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


def test_output_of_c_code_and_subprocesses(nb):
    cell = nb.run("""
        import ctypes, subprocess

        def job():
            subprocess.run(["echo", "from a child"])
            os.write(2, "é".encode()[:1]), os.write(2, "é".encode()[1:])
            ctypes.CDLL(None).printf(b"from C")

        run = launch(job)
    """)
    assert (cell.stdout, cell.stderr) == ("from a child\nfrom C", "é")


def test_a_bar_into_a_file_of_the_users_is_left_alone(nb):
    nb.run("""
        import io, tqdm

        def job():
            file = io.StringIO()
            list(tqdm.tqdm(range(2), file=file))
            return file.getvalue()

        assert "2/2" in launch(job).value
    """)
