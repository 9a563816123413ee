"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import contextlib
import json
import os
import pathlib
import queue
import re
import shutil
import tempfile
import time
from dataclasses import dataclass, field

import psutil
import pytest
import torch
from cell_code import cell_text
from jupyter_client import KernelManager

ROOT = pathlib.Path(__file__).parents[2]
TIMEOUT = float(os.environ.get("TEST_CELL_TIMEOUT", 120))

FSDP_ON_CPU = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch's fully_shard needs a GPU")

# An import statement whose name goes unused is repeated in every rank, and pytest's takes longer than all of a launch.
PRELUDE = """
pytest = __import__("pytest")
import copy, os, sys, time
import numpy as np, torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.testing import assert_close
import nbddp

def launch(fn, *args, nprocs=2, devices="cpu", **options):
    return nbddp.notebook_launch(fn, args, nprocs, devices=devices, **options)
"""

# The same launches and cells on a cluster: an even number of ranks on two nodes, an odd number on one.
ON_A_CLUSTER = """
def launch(fn, *args, nprocs=2, devices="cpu", **options):
    cluster = options.pop("cluster", None) or new_cluster(2 - nprocs % 2)
    return nbddp.notebook_launch(fn, args, nprocs // cluster.nodes, devices=devices, cluster=cluster, **options)

nodes_1, nodes_2 = new_cluster(1), new_cluster(2)
"""


def on_a_cluster(match):
    nodes = 2 - int(match[1]) % 2
    return f"%%ddp {int(match[1]) // nodes} --cluster nodes_{nodes}"


# A small regression problem, and a loop in which any number of ranks together see the same batches.
@cell_text
def TRAINING():
    global same, snapshot, train

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(6, 8), nn.Linear(8, 1)

        def forward(self, x):
            return self.head(self.body(x).tanh())

    torch.manual_seed(0)
    X, Y = torch.randn(160, 6), torch.randn(160, 1)
    model = Net()
    opt = torch.optim.Adam(model.parameters(), lr=0.01)

    def fit(net, opt, steps, start=0, sched=None):
        mine = slice(nbddp.rank(), None, nbddp.world_size())
        weight = next(net.parameters())
        for step in range(start, start + steps):
            rows = slice(step % 10 * 16, step % 10 * 16 + 16)
            loss = F.mse_loss(net(X[rows][mine].to(weight)), Y[rows][mine].to(weight))
            opt.zero_grad()
            loss.backward()
            opt.step()
            if sched:
                sched.step()
            nbddp.log(loss=loss)

    def train(steps=3, start=0):
        fit(nbddp.prepare(model), opt, steps, start)

    def snapshot(module):
        return copy.deepcopy(module.state_dict())

    def same(a, b):
        return a.keys() == b.keys() and all(torch.equal(a[key].cpu(), b[key].cpu()) for key in a)


# An interrupt that is sent as soon as a cell prints may land in IPython's own code, before the call that is tested.
@cell_text
def ONCE_WAITING():
    global once_waiting
    import threading
    import traceback

    def once_waiting(action):
        waits, main = nbddp._compat.interruptible.wait.__code__, threading.main_thread().ident

        def watch():
            while not any(frame.f_code is waits for frame, _ in traceback.walk_stack(sys._current_frames()[main])):
                time.sleep(0.01)
            action()

        threading.Thread(target=watch, daemon=True).start()


def code_cells(name):
    """The source and the tags of each, in one of `notebooks/`. Importing nbformat would cost each worker seconds."""
    cells = json.loads((ROOT / "notebooks" / name).read_bytes())["cells"]
    return [
        ("".join(each["source"]), each["metadata"].get("tags", ())) for each in cells if each["cell_type"] == "code"
    ]


def run_page(kernel, name, edit=str):
    for block in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL):
        kernel.run(edit(block))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return result


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def runs(program, process, parent=False):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(program in word for word in (process.parent() if parent else process).cmdline())
    return False


@dataclass
class Cell:
    id: str
    messages: list = field(default_factory=list)
    done: bool = False

    def of(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def notes(self):
        """Without the advice that a busy machine alone can bring on. That is in `stderr`."""
        lines = [line.removeprefix("nbddp: ") for line in self.stderr.splitlines() if line.startswith("nbddp: ")]
        return [line for line in lines if not line.startswith("Bringing back this cell's changes took")]

    @property
    def displays(self):
        return [content["data"] for content in self.of("display_data", "update_display_data")]

    @property
    def pages(self):
        """Each state of the run's HTML, in a widget or not."""
        states = (each.get("data", {}) for each in self.of("display_data", "update_display_data", "comm_msg"))
        return [page for each in states if (page := each.get("text/html") or each.get("state", {}).get("value"))]

    @property
    def result(self):
        return next((content["data"]["text/plain"] for content in self.of("execute_result")), None)

    @property
    def error(self):
        return next(iter(self.of("error")), None)

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self.error["traceback"]))


class Kernel:
    def __init__(self, folder, env=None, cluster=None):
        self.cluster = cluster
        env = {**(cluster.env if cluster else {}), **(env or {})}
        folder.mkdir(parents=True, exist_ok=True)
        self.temp = pathlib.Path(tempfile.mkdtemp(prefix="kernel"))  # short, since sockets' paths must be
        env = {**os.environ, "TMPDIR": str(self.temp), "IPYTHONDIR": str(folder / "ipython"), **env}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.manager = KernelManager(connection_file=str(folder / "connection.json"), ip="127.0.0.1")
        self.manager.start_kernel(cwd=str(folder), env=env, extra_arguments=["--log-level=ERROR"])
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)
        self.process = psutil.Process(self.manager.provisioner.pid)
        self._cells = {}

    def start(self, code, allow_stdin=False):
        code = cell_text(code).strip()
        if self.cluster and "--cluster" not in code:
            code = re.sub(r"^%%ddp (\d+)", on_a_cluster, code)
        cell = Cell(self.client.execute(code, allow_stdin=allow_stdin, stop_on_error=False))
        self._cells[cell.id] = cell
        return cell

    def read_until(self, condition):
        """Sort the kernel's messages into their cells until the condition holds."""
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            try:
                message = self.client.get_iopub_msg(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise TimeoutError("the kernel did not get there in time") from None
            cell = self._cells.get(message["parent_header"].get("msg_id"))
            if cell is not None:
                cell.messages.append(message)
                cell.done |= message["content"].get("execution_state") == "idle"

    def wait_for_output(self, cell, text):
        self.read_until(lambda: text in cell.stdout + cell.stderr or cell.done)
        assert text in cell.stdout + cell.stderr, cell.traceback if cell.error else cell.stdout

    def finish(self, cell):
        self.read_until(lambda: cell.done)
        self.client.get_shell_msg(timeout=TIMEOUT)
        return cell

    def run(self, code):
        cell = self.finish(self.start(code))
        assert cell.error is None, f"{cell.stdout}{cell.stderr}\n{cell.traceback}"
        return cell

    def fail(self, code, name):
        cell = self.finish(self.start(code))
        assert cell.error is not None, f"no error; it printed: {cell.stdout}{cell.stderr}"
        assert cell.error["ename"] == name, cell.traceback
        return cell

    def raises(self, name):
        """`fail`, as a decorator."""
        return lambda code: self.fail(code, name)

    def converse(self, code, *answers):
        """Run a cell that asks for input. Gives the cell, and the prompts that were answered."""
        cell, prompts = self.start(code, allow_stdin=True), []
        for answer in answers:
            prompts.append(self.client.get_stdin_msg(timeout=TIMEOUT)["content"]["prompt"])
            self.client.input(answer() if callable(answer) else answer)
        return self.finish(cell), prompts

    def wait_for_page(self, cell, text):
        self.read_until(lambda: cell.done or (cell.pages and text in cell.pages[-1]))
        assert text in cell.pages[-1], cell.traceback if cell.error else cell.pages[-1]
        return cell.pages[-1]

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def interrupt_in(self, call):
        """Run a call that waits for a run, and interrupt it there."""
        sign = self.temp / "waiting"
        self.run(ONCE_WAITING)
        cell = self.start(f"once_waiting(lambda: open({str(sign)!r}, 'w').close())\n{call}")
        wait_until(sign.exists, TIMEOUT)
        sign.unlink()
        self.interrupt()
        return self.finish(cell)

    def fork_servers(self):
        if self.cluster:
            ours = [each for each in self.cluster.processes() if runs("nbddp._forkserver.server", each)]
            return [each for each in ours if not runs("nbddp._forkserver.server", each, parent=True)]
        # torch starts a worker or a tracker of its own as soon as something is compiled.
        children = filter(is_running, self.process.children())
        return [each for each in children if not runs("compile_worker", each) and not runs("resource_tracker", each)]

    def descendants(self, spares=False):
        found = []
        for each in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [each] if is_running(each) and (spares or each.name() != "nbddp-spare") else []
        return found

    def ranks(self):
        """All below the fork server, except its spares."""
        found = []
        for server in self.fork_servers():
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in filter(is_running, server.children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        found += [process] if process.name() != "nbddp-spare" else []
        return found

    def scratch_files(self):
        found = [path for path in self.temp.iterdir() if path.name.startswith(("nbddp", "pymp", "tmp"))]
        # wandb keeps two for as long as the kernel has it imported, as TRL does.
        found = [path for path in found if not path.name.endswith(("wandb-artifacts", "wandb-media"))]
        # Older torch keeps such a folder for each process that has imported it.
        return [path.name for path in found if not (path / "_remote_module_non_scriptable.py").exists()]

    def check_clean(self):
        wait_until(lambda: not self.ranks(), 5)  # a loader worker is killed with its rank, but not waited for
        assert self.cluster or len(self.fork_servers()) <= 1
        links = []
        for entry in os.scandir(f"/proc/{self.process.pid}/fd"):
            with contextlib.suppress(FileNotFoundError):  # IPython's history thread opens files for a moment
                links.append(os.readlink(entry))
        assert not [link for link in links if "memfd:nbddp" in link]
        wait_until(lambda: not self.scratch_files(), 5)

    def close(self):
        left = self.descendants(spares=True) if is_running(self.process) else []
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        wait_until(lambda: not any(map(is_running, left)), 5)
        shutil.rmtree(self.temp, ignore_errors=True)
