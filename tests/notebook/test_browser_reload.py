"""What a run's cell shows when the page has missed some of it: unsaved, untrusted, disconnected or restarted."""

# ruff: noqa: F811
import json
import re

import pytest
from cell_code import cell_text
from test_browser import Lab, lab  # noqa: F401

pytestmark = [pytest.mark.browser, pytest.mark.timeout(400)]

# A connection that loses all messages and is then found to be broken, as when a laptop sleeps.
LOSSY_SOCKETS = """
    window.sockets = [];
    window.WebSocket = class extends WebSocket {
        constructor(...all) {
            super(...all);
            sockets.push(this);
            this.addEventListener("message", (event) => window.isDeaf && event.stopImmediatePropagation());
        }
    };
"""
RECONNECT = "() => { sockets.splice(0).forEach((each) => each.close(4000)); isDeaf = false }"
OLD = re.compile(r"snapshot from \d{4}-\d\d-\d\d \d\d:\d\d:\d\d.*python -m nbddp watch [0-9a-f]{8}")


@cell_text
def GATED():
    global gate, job, lingering, start
    import contextlib

    from nbddp._supervisor.decisions import stopping

    stopping._GIVE_UP_AFTER = 300  # so that a run stays at "stopping" for as long as it lingers

    def gate(name):
        while not os.path.exists(name):
            nbddp.log(waiting=1), time.sleep(0.1)

    def job(name):
        print("began", name, flush=True)
        gate(f"{name}-image")
        nbddp.log_image("sample", torch.rand(8, 8)), print("went on", flush=True)
        gate(f"{name}-debug")
        if nbddp.rank() == 1 and name == "second":
            breakpoint()
        nbddp.barrier()
        gate(f"{name}-end")
        assert name != "second", "bad batch"

    def lingering(name):
        try:
            job(name)
        finally:
            while not os.path.exists(f"{name}-end"):
                with contextlib.suppress(KeyboardInterrupt):
                    time.sleep(0.1)

    def start(fn, name, **options):
        return nbddp.notebook_launch(fn, (name,), nprocs=2, devices="cpu", **options)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def shows(lab, number, text):
    """On the screen, and not only in the page."""
    text = re.compile(text, re.S) if isinstance(text, str) else re.compile(text.pattern, re.S)
    expect(lab.output(number)).to_contain_text(text, use_inner_text=True)


def is_live(lab, number):
    view = lab.output(number).locator(".nbddp-live:visible")
    expect(view).not_to_have_attribute("data-taken", view.get_attribute("data-taken"))
    expect(view.locator(".nbddp-old")).to_be_hidden()


def is_old(lab, number):
    shows(lab, number, OLD)
    expect(lab.output(number).get_by_role("button")).to_have_count(0)


def let(lab, *gates):
    for name in gates:
        (lab.folder / name).touch()


def save(lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    return (lab.folder / "a.ipynb").read_text()


def reload(lab):
    """Without saving, and without waiting for the kernel."""
    lab.page.goto(f"{lab.url}lab/tree/a.ipynb?reset")
    lab.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel")


def edit_and_run(lab, number, source):
    script = "([at, text]) => jupyterapp.shell.currentWidget.model.cells.get(at).sharedModel.setSource(text)"
    lab.page.evaluate(script, [number, source])
    lab.run_cell(number)


def restart(lab):
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")


def test_with_the_extension_a_cell_shows_what_the_kernel_has(lab):
    lab.page.context.add_init_script(LOSSY_SOCKETS)
    let(lab, "first-image", "first-debug", "first-end")
    lab.open(GATED, "start(job, 'first');")
    lab.command("notebook:run-all-cells")
    shows(lab, 2, "job finished")
    save(lab)

    # The file has an earlier run's end.
    edit_and_run(lab, 2, "print('my own line')\nstart(job, 'second');")
    shows(lab, 2, "began second")
    reload(lab)
    shows(lab, 2, "my own line.*job running.*began second.*another version of the cell")
    is_live(lab, 2)
    expect(lab.cell(2).locator(".jp-InputPrompt")).to_have_text("[*]:")
    let(lab, "second-image")
    shows(lab, 2, "went on"), shows(lab, 2, "sample step 0")

    # The prompt was sent to a page that is gone.
    let(lab, "second-debug")
    box = lab.output(2).locator("input")
    box.fill("p name * 2"), box.press("Enter")
    shows(lab, 2, "'secondsecond'")
    assert "job: running" in save(lab)
    reload(lab)
    shows(lab, 2, r"rank 1 asked for input.*\(Pdb\) p name \* 2.*'secondsecond'")
    lab.screenshot(2, "prompt-after-reload")
    box.fill("c"), box.press("Enter")
    expect(box).to_have_count(0)

    # It fails while no page is open.
    lab.page.goto("about:blank")
    let(lab, "second-end")
    reload(lab)
    shows(lab, 2, "job failed.*bad batch.*Traceback.*AssertionError")
    expect(lab.cell(2).locator(".jp-InputPrompt")).to_have_text("[4]:")
    saved = save(lab)
    assert "job: failed" in saved and "job: running" not in saved and '"ename": "AssertionError"' in saved

    # A cell that was never saved, in a second tab.
    lab.page.evaluate("jupyterapp.shell.currentWidget.model.sharedModel.insertCell(3, {cell_type: 'code'})")
    edit_and_run(lab, 3, "run = start(lingering, 'third', background=True)\nrun")
    shows(lab, 3, "lingering running")
    tab = Lab(lab.page.context.new_page(), lab.url, lab.folder)
    tab.page.goto(f"{lab.url}lab/workspaces/other/tree/a.ipynb")
    expect(tab.cell(3)).to_contain_text("start(lingering, 'third'")
    is_live(tab, 3)
    assert not tab.page.evaluate("jupyterapp.shell.currentWidget.model.dirty")  # so only one of them autosaves
    tab.output(3).get_by_role("button", name="Stop").click()
    for each in (tab, lab):
        expect(each.output(3).get_by_role("button")).to_have_text("Kill")
    tab.page.close()

    # The end is lost on the way.
    lab.page.evaluate("isDeaf = true")
    let(lab, "third-end")
    is_old(lab, 3)
    lab.page.evaluate(RECONNECT)
    shows(lab, 3, "lingering stopped")
    expect(lab.output(3)).not_to_contain_text("running")

    # A notebook that is not trusted, with a live run and then without.
    edit_and_run(lab, 3, "run = start(job, 'fourth', background=True)")
    shows(lab, 3, "began fourth")
    untrusted = save(lab).replace("def gate(name)", "def gate(name,)")
    (lab.folder / "a.ipynb").write_text(untrusted)
    reload(lab)
    expect(lab.output(3).get_by_role("button")).to_have_text("Stop")
    is_live(lab, 3)
    lab.run_cell(3)
    shows(lab, 3, "An earlier run of this cell is still going.*began fourth")
    restart(lab)
    is_old(lab, 3)
    (lab.folder / "a.ipynb").write_text(untrusted)
    reload(lab)
    is_old(lab, 3)
    lab.screenshot(3, "old-untrusted")


def test_without_the_extension_a_saved_view_keeps_up_or_says_that_it_is_old(lab):
    lab.page.context.add_init_script(LOSSY_SOCKETS)
    lab.page.context.route("**/extensions/nbddp/*", lambda route: route.abort())
    lab.open(GATED, "start(job, 'second');", "run = start(lingering, 'third', background=True)")
    for number in range(3):
        lab.run_cell(number)
    shows(lab, 2, "began second")
    save(lab), reload(lab)
    let(lab, "second-image")
    shows(lab, 2, "went on"), shows(lab, 2, "sample step 0")
    let(lab, "second-debug")
    shows(lab, 2, "rank 1 asked for input.*interrupt the kernel")
    lab.screenshot(2, "prompt-without-extension")
    lab.command("notebook:interrupt-kernel")
    shows(lab, 2, "job stopped.*Interrupted")

    # The kernel drops a cell that comes before it is done with the error.
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestKernelInfo()")
    lab.run_cell(3)
    shows(lab, 3, "began third")
    mid_run = save(lab)
    reload(lab)
    button = lab.output(3).get_by_role("button")
    expect(button).to_have_text("Stop")
    lab.page.evaluate(RECONNECT)
    is_live(lab, 3)
    button.click()
    expect(button).to_have_text("Kill")
    let(lab, "third-end")
    shows(lab, 3, "lingering stopped")
    expect(button).to_have_count(0)

    edit_and_run(lab, 3, "run = start(job, 'fourth', background=True)")
    expect(button).to_have_text("Stop")
    restart(lab)
    is_old(lab, 3)
    lab.screenshot(3, "old")
    assert "This is a snapshot" in json.dumps(json.loads(mid_run)["cells"][3]["outputs"][0]["data"]["text/plain"])
    (lab.folder / "a.ipynb").write_text(mid_run)
    reload(lab)
    is_old(lab, 3)
