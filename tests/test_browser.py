"""What people see, in real JupyterLab and chromium."""

import contextlib
import json
import os
import pathlib
import shutil
import subprocess
import sys

import nbformat
import psutil
import pytest
from kernels import is_running, wait_until

pytestmark = pytest.mark.browser

SCREENSHOTS = pathlib.Path(__file__).parent.parent / "build"

SETUP = """
import os, time, torch, nbddp
from tqdm.auto import tqdm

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
            opt.zero_grad(); loss.backward(); opt.step()
            nbddp.log(loss=loss, accuracy=(out.argmax(1) == y).float().mean())
            time.sleep(0.02)
"""


class Lab:
    def __init__(self, page, url, folder):
        self.page, self.url, self.folder = page, url, folder

    def open(self, *sources):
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
    ]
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
        page = browser.new_page(viewport={"width": 1200, "height": 1300})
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
        "%%ddp 2 --devices cpu\nmine = nbddp.rank()\ntrain(1)\nmodel",
    )
    lab.command("notebook:run-all-cells")
    live = lab.output(1).locator(".jupyter-widgets.widget-vbox").first
    for count in (1, 4):
        expect(live).to_contain_text(f"{count}/8")
    lab.screenshot(1, "live")
    expect(lab.output(2)).to_contain_text("Sequential(")
    expect(lab.output(2)).to_contain_text("Differ between ranks")
    lab.screenshot(2, "cell")

    lab.command("docmanager:save")
    wait_until(lambda: "Sequential(\\n" in (lab.folder / "a.ipynb").read_text())
    lab.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    lab.load()
    expect(lab.output(1)).to_contain_text("finished")
    expect(lab.output(1)).to_contain_text("8/8")
    expect(lab.output(1).locator(".jupyter-widgets")).to_have_count(0)
    lab.command("apputils:change-theme", theme="JupyterLab Dark")
    expect(lab.page.locator("body[data-jp-theme-light='false']")).to_be_visible()
    expect(lab.page.locator("#jupyterlab-splash")).to_have_count(0)
    lab.screenshot(1, "reloaded-dark")
