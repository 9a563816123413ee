"""What people see, in real JupyterLab and chromium."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
from cell_code import cell_text
from kernels import ROOT, is_running, wait_until

pytestmark = pytest.mark.browser

SCREENSHOTS = ROOT / "build"


@cell_text
def SETUP():
    global data, model, nbddp, os, time, train
    import os
    import time

    import torch
    from tqdm.auto import tqdm

    import nbddp

    torch.manual_seed(0)
    x = torch.randn(4096, 16)
    data = torch.utils.data.TensorDataset(x, (x[:, 0] * x[:, 1] > 0).long())
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    opt = torch.optim.AdamW(model.parameters(), 3e-3)

    def train(epochs):
        net, batches = nbddp.prepare(model), nbddp.loader(data, 32, shuffle=True)
        for _ in tqdm(range(epochs), desc="epochs"):
            for x, y in tqdm(batches, desc="batches", leave=False):
                out = net(x)
                loss = torch.nn.functional.cross_entropy(out, y)
                opt.zero_grad()
                loss.backward()
                opt.step()
                nbddp.log(loss=loss, accuracy=(out.argmax(1) == y).float().mean())
                time.sleep(0.02)


class Lab:
    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def open(self, *sources):
        import nbformat

        cells = [nbformat.v4.new_code_cell(source.strip()) for source in (SETUP, *sources)]
        kernel = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / "a.ipynb")
        self.load()

    def load(self):
        self.page.goto(f"{self.url}lab/tree/a.ipynb?reset")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run_cell(self, number):
        self.page.evaluate("at => { jupyterapp.shell.currentWidget.content.activeCellIndex = at }", number)
        self.command("notebook:run-cell")

    def cell(self, number):
        return self.page.locator(".jp-Notebook .jp-CodeCell").nth(number)

    def output(self, number):
        return self.cell(number).locator(".jp-OutputArea")

    def screenshot(self, number, name):
        SCREENSHOTS.mkdir(exist_ok=True)
        self.cell(number).screenshot(path=SCREENSHOTS / f"{name}.png")


@pytest.fixture
def lab(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    names = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    env = {**os.environ, **{name: str(tmp_path / f".{name}") for name in names}}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", "--port=0", "--no-browser", "--allow-root"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        *("--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--log-level=ERROR"),
        f"--LabApp.extra_labextensions_path={tmp_path / '.extensions'}",
    ]
    # An editable install has only a copy of the extension, which may be old.
    shutil.copytree(ROOT / "nbddp/_notebook/lab/extension", tmp_path / ".extensions/nbddp")
    settings = tmp_path / ".JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    with contextlib.ExitStack() as cleanup:
        server = cleanup.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env))
        cleanup.callback(stop, server)
        info = tmp_path / ".JUPYTER_RUNTIME_DIR" / f"jpserver-{server.pid}.json"
        wait_until(lambda: info.exists() and info.read_text().endswith("}"), 60)
        found = json.loads(info.read_text())
        (port,) = wait_until(
            lambda: [
                each.laddr.port for each in psutil.Process(server.pid).net_connections() if each.status == "LISTEN"
            ]
        )
        browser = cleanup.enter_context(sync_playwright()).chromium.launch(
            executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        cleanup.callback(browser.close)
        page = browser.new_context(viewport={"width": 1200, "height": 1300}).new_page()
        page.set_default_timeout(60_000)
        page.goto(f"http://127.0.0.1:{port}/lab?token={found['token']}")
        yield Lab(page, f"http://127.0.0.1:{port}/", tmp_path)


def stop(server):
    started = psutil.Process(server.pid).children(recursive=True)
    server.terminate()
    server.wait(30)
    wait_until(lambda: not any(map(is_running, started)), 10)


def test_a_launch_and_a_cell_are_live_and_survive_a_reload(lab):
    from playwright.sync_api import expect

    lab.open(
        "run = nbddp.notebook_launch(train, args=(8,), nprocs=4, devices='cpu')",
        "%%ddp 2 --devices cpu\nmine = nbddp.rank()\ntrain(1)\n"
        "for step in range(9):\n"
        "    nbddp.log({'<script>document.title=1</script> $a$': step if step != 5 else float('nan')})\nmodel",
    )
    lab.command("notebook:run-all-cells")
    live, curves = lab.output(1).locator(".nbddp").first, set()
    for count in (1, 5):
        expect(live).to_contain_text(re.compile(f"epochs[{count}-7]/8"))
        curves.add(live.locator("polyline").first.get_attribute("points"))
    assert len(curves) == 2
    lab.screenshot(1, "live")
    for text in ("Sequential(", "Differ between ranks", "<script>document.title=1</script> $a$", "nan at step 5"):
        expect(lab.output(2)).to_contain_text(text)
    assert lab.page.title() != "1"
    lab.screenshot(2, "cell")

    lab.command("docmanager:save")
    wait_until(lambda: "Sequential(\\n" in (lab.folder / "a.ipynb").read_text())
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    lab.load()
    expect(lab.output(1)).to_contain_text(re.compile("finished.*8/8"))
    expect(lab.output(1).locator("polyline").first).to_be_visible()
    expect(lab.output(1).locator(".jupyter-widgets")).to_have_count(0)
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.page.locator("body[data-jp-theme-light='false']")).to_have_count(1)
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    lab.screenshot(1, "reloaded-dark")

    # As a colleague would open it: the signature no longer fits, so the HTML is sanitised.
    saved = (lab.folder / "a.ipynb").read_text()
    (lab.folder / "a.ipynb").write_text(saved.replace("mine = ", "own = "))
    lab.load()
    expect(lab.output(1).locator("img").first).to_be_visible()
    lab.screenshot(1, "untrusted")


def test_a_widget_on_request_and_a_narrow_window(lab):
    from playwright.sync_api import expect

    lab.open(
        "def job():\n    train(1)\n    list(tqdm(range(3), desc='a long label ' * 9, postfix='and its postfix ' * 3))\n"
        "    nbddp.log({f'validation/per_class/accuracy/{at}': at for at in range(13)}, late=float('nan'))\n"
        "    while nbddp.rank() and not os.path.exists('gate') and 'a line that is long enough': time.sleep(0.1)\n"
        "    nbddp.barrier()\n\n"
        "run = nbddp.notebook_launch(job, nprocs=2, devices='cpu', display='widget')"
    )
    lab.page.set_viewport_size({"width": 480, "height": 2400})
    lab.command("application:toggle-left-area")
    lab.command("notebook:run-all-cells")
    live = lab.output(1).locator(".jupyter-widgets .nbddp")
    expect(live).to_contain_text("waits in barrier at")
    lab.screenshot(1, "narrow")
    # In one call, since the view is replaced several times a second.
    assert lab.output(1).evaluate("""area => {
        const label = area.querySelector("[title^='a long label']"), figures = label.parentNode.nextSibling;
        const isCut = label.scrollWidth > label.clientWidth && getComputedStyle(label).textOverflow === "ellipsis";
        return isCut && figures.offsetWidth > 200 && figures.textContent.includes("<00:00");
    }""")
    assert lab.output(1).evaluate(
        "area => [...area.querySelectorAll('.nbddp, .jp-OutputArea-output')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    (lab.folder / "gate").touch()
    expect(lab.output(1)).to_contain_text("job finished")
    expect(lab.output(1).locator(".jupyter-widgets")).to_have_count(0)


def test_the_stop_button_of_a_background_run(lab):
    from playwright.sync_api import expect

    lab.open(
        "def job():\n    while nbddp.rank() and not os.path.exists('gate'): time.sleep(0.1)\n"
        "    nbddp.barrier()\n    print('later')\n    train(1000)\n\n"
        "run = nbddp.notebook_launch(job, nprocs=2, devices='cpu', background=True)",
        "print('free')",
        "run.wait();",
    )
    lab.command("notebook:run-all-cells")
    expect(lab.output(2)).to_contain_text("free")
    expect(lab.output(1)).to_contain_text("rank 0 waits in barrier")
    lab.screenshot(1, "hang")
    (lab.folder / "gate").touch()
    expect(lab.output(1)).to_contain_text(re.compile("loss.*later"))
    expect(lab.output(1)).not_to_contain_text("No progress")
    lab.output(1).get_by_role("button", name="Stop").click()
    expect(lab.output(1)).to_contain_text("Stopped between two iterations")
    expect(lab.output(1).get_by_role("button", name="Stop")).to_have_count(0)
    expect(lab.output(1)).not_to_contain_text("run.wait()")  # which was running at the click, and has ended
    expect(lab.output(2)).not_to_contain_text("later")
    lab.screenshot(1, "stopped")


@cell_text
def DRAWING():
    global run
    import matplotlib.pyplot as plt

    def draw():
        net, across = nbddp.prepare(model), torch.linspace(0, 6, 32)
        for step, (x, _) in enumerate(nbddp.loader(data, 16)):
            opt.zero_grad(), net(x).sum().backward(), opt.step()
            time.sleep(0.06 * nbddp.rank())
            nbddp.log(loss=1 / (1 + step))
            waves = (across[:, None] + across * torch.rand(9, 3, 1, 1) + step / 9).sin()
            nbddp.log_image("samples", waves)
            if step % 64 == 0:
                plt.figure(figsize=(4, 2)).gca().plot(waves[0, 0, 0])
                nbddp.log_image("<b>a figure</b>", plt.gcf(), step=step)

    run = nbddp.notebook_launch(draw, nprocs=2, devices="cpu")


def test_images_and_speed(lab):
    from playwright.sync_api import expect

    lab.open(DRAWING, "display(run.speed, run.images['samples'])")
    lab.command("notebook:run-all-cells")
    expect(lab.output(1)).to_contain_text(re.compile(r"samples step (?!127)\d"))
    expect(lab.output(2)).to_contain_text("8 of 128")
    lab.screenshot(2, "speed")
    lab.page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    saved = (lab.folder / "a.ipynb").read_text()
    (lab.folder / "a.ipynb").write_text(saved.replace("across", "along"))  # so it is no longer trusted
    lab.load()
    for text in ("samples step 127", "<b>a figure</b> step 64", "wait for rank 1"):
        expect(lab.output(1)).to_contain_text(text)
    assert lab.output(1).locator(".nbddp-images img").evaluate_all("all => all.map(e => e.naturalWidth)") == [100, 384]
    lab.screenshot(1, "images")
    lab.screenshot(2, "speed-untrusted")
