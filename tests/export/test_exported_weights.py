"""An exported script trains to the launch's weights, bit for bit: those of the notebooks and of the manual too."""

import os
import pathlib
import re
import subprocess
import sys

import accelerator
import kernels
import pytest
import torch
import torchruns
from cell_code import cell_text
from kernels import ROOT, code_cells

import nbddp

pytestmark = pytest.mark.timeout(1200)

RUN_EACH = pathlib.Path(__file__).parent / "scripts" / "run_each.py"
WITH_FRAMEWORKS = ("distilgpt2.ipynb", "finetune.ipynb", "large_model.ipynb")
LEFT_OUT = ("clusters.md", "export.md")
SHORTER = {
    "args=(12,)": "args=(1,)",
    "args=(60,)": "args=(2,)",
    "STEPS, BATCH_SIZE = 100, 16": "STEPS, BATCH_SIZE = 2, 1",
    'distilgpt2", 3': 'distilgpt2", 1',
    ".unfold(0, 24, 6)": ".unfold(0, 24, 6)[:8]",
    "num_train_epochs=4": "max_steps=2",
}


# Each launch or sweep is exported, and then run on two ranks. The first that trains a model ends its page.
@cell_text
def EXPORTING():
    global Enough, compared

    class Enough(BaseException):
        pass

    def compared(fn, args=(), nprocs=None, *, real=nbddp._api.notebook_launch, name=None, **given):
        options = {key: given[key] for key in ("kwargs", "auto", "independent", "deterministic", "env") if key in given}
        nbddp.export(fn, f"{EXPORTS}/{name or PAGE}", args, seed=5, overwrite=True, **options)  # noqa: F821
        run = real(fn, args, 2, seed=5, display="none", **options)
        if run.all_weights:
            torch.save(run.all_weights, f"{EXPORTS}/{name or PAGE}/expected.pt")  # noqa: F821
            if name is None:
                raise Enough
        return run

    def first_trial(fn, trials, **options):
        if not isinstance(trials, dict):
            raise Enough
        return compared(fn, kwargs={name: next(iter(values)) for name, values in trials.items()})

    nbddp.notebook_launch, nbddp.sweep = compared, first_trial


@pytest.fixture
def kernel(new_kernel, monkeypatch):
    monkeypatch.setattr(kernels, "TIMEOUT", 600)
    return new_kernel({"CUDA_VISIBLE_DEVICES": ""})


def begin(kernel, exports, page):
    (folder := exports.parent / "notebooks" / page).mkdir(parents=True)
    kernel.run(f"%ddp stop\n%reset -f\nimport os, nbddp, torch\nos.chdir({str(folder)!r})\nnbddp.notebook_launch")
    kernel.run(f"EXPORTS, PAGE = {str(exports)!r}, {page!r}\n{EXPORTING}")


def export_the_first_training(kernel, exports, page, cells):
    begin(kernel, exports, page)
    for source in cells:
        for long, short in SHORTER.items():
            source = source.replace(long, short)
        if source.startswith("%%ddp"):
            line, _, body = source.partition("\n")
            magic = " ".join(["%%ddp 2 --seed 5", *re.findall("--auto|--independent", line)])
            kernel.run("%ddp stop")
            # The ranks that follow are new, so they shard as the script does.
            again = "net = nbddp.prepare(net, shard=True)\n" if page == "large_model.ipynb" and "net(" in body else ""
            kernel.run(f"{magic} --export {exports / page} --overwrite\n{body}")
            kernel.run(f"{magic}\n{again}{body}")
            if kernel.value("bool(nbddp.last_run().all_weights)"):
                return kernel.run(f"torch.save(nbddp.last_run().all_weights, {str(exports / page / 'expected.pt')!r})")
        elif (cell := kernel.finish(kernel.start(source))).error is not None:
            assert cell.error["ename"] == "Enough", f"{page}: {cell.traceback}"
            return None
    return None


def run_and_compare(exports, loopback_only):
    """From another place. Gives the names of those that train."""
    moved = exports.rename(exports.with_name("moved"))
    folders = sorted(each.parent for each in moved.glob("*/expected.pt"))
    scripts = [folder / "train.py" for folder in folders]
    subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", *scripts], check=True)
    torchruns.run(loopback_only, 2, moved, RUN_EACH, *folders, PYTHONHASHSEED="0")
    for folder in folders:
        assert_trained_alike(nbddp.load_run(folder / "run"), torch.load(folder / "expected.pt"))
    return {folder.name for folder in folders}


def assert_trained_alike(run, expected):
    assert run.status == "finished" and len(run.all_weights) == len(expected), run.run_dir
    for own, launched in zip(run.all_weights.values(), expected.values(), strict=True):
        torch.testing.assert_close(own, launched, rtol=0, atol=0, msg=lambda text: f"{run.run_dir}: {text}")


def cells_of(name):
    return [source for source, tags in code_cells(name) if "raises-exception" not in tags]


@cell_text
def A_DEMANDING_JOB():
    global job
    import importlib
    import pathlib
    import random

    import numpy as np
    from torch import nn

    pathlib.Path("train.py").write_text("import torch\nNOISE = 0\ndef noisy(x): return x + NOISE * torch.randn_like(x)")
    importlib.invalidate_caches()
    own = importlib.import_module("train")  # as the script is called
    own.NOISE = 0.3
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Linear(16, 1))
    opt = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 1 / (1 + step))
    data = [(torch.randn(4), torch.randn(1)) for _ in range(160)]

    def job():
        net, done = nbddp.prepare(model), nbddp.restore({"done": 0})["done"]
        order = [len(word) for word in {"a", "bb", "ccc", "dddd", "eeeee"}]
        for x, y in nbddp.loader(torch.utils.data.random_split(data, [0.5, 0.5])[0], 8, shuffle=True):
            loss = (net(own.noisy(x) * torch.tensor(order[:4])) - y).square().mean() * (
                random.random() + np.random.rand()
            )
            opt.zero_grad()
            loss.backward()
            opt.step()
            schedule.step()
            nbddp.log(loss=loss)
        nbddp.save({"model": net, "done": done + 1})
        print("the job has run", done + 1, "times")
        return loss.item()


@cell_text
def A_SHARDED_JOB():
    global large

    def sharded():
        from torch.distributed.fsdp import fully_shard

        net = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)))
        opt = torch.optim.Adam(net.parameters(), 0.1)
        for _ in range(3):
            opt.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            opt.step()

    compared(sharded, name="sharded")

    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))

    def prepared(weights=None):
        net = nbddp.prepare(large, shard=True, weights=weights)
        opt = torch.optim.Adam(net.parameters(), 0.1)
        net(torch.randn(8, 8)).square().mean().backward()
        opt.step()

    large = layers()
    compared(prepared, name="prepared")
    nbddp.save_weights(large, "base")
    with torch.device("meta"):
        large = layers()
    nbddp._api.notebook_launch(prepared, ("base",), 2, display="none")
    compared(prepared, name="trained_on_meta")
    large = None  # and with it the folder that has its weights


@pytest.mark.slow
def test_the_notebooks_the_manual_and_a_demanding_job(kernel, tmp_path, loopback_only):
    exports = tmp_path / "exports"
    notebooks = {each.name for each in ROOT.glob("notebooks/*.ipynb")}.difference(WITH_FRAMEWORKS)
    for name in sorted(notebooks):
        export_the_first_training(kernel, exports, name, cells_of(name))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        if blocks and page.name not in LEFT_OUT:
            export_the_first_training(kernel, exports, page.name, blocks)

    begin(kernel, exports, "own")
    kernel.run(A_SHARDED_JOB if torch.__version__ >= "2.9" else "")
    kernel.run(A_DEMANDING_JOB)
    kernel.run(f"nbddp.export(job, {str(tmp_path / 'alone')!r}, seed=5)")
    kernel.run("alone = nbddp._api.notebook_launch(job, seed=5, in_place=False, run_dir='alone')")
    kernel.run(f"torch.save(alone.all_weights, {str(tmp_path / 'alone.pt')!r})\ncompared(job, name='demanding')")
    trained = run_and_compare(exports, loopback_only)
    assert trained > notebooks | {"README.md", "tutorial.md", "auto.md", "demanding"}, trained

    # With plain python, which starts itself again for the order of its sets.
    printed = torchruns.finish(torchruns.start([*loopback_only, sys.executable, "alone/train.py"], tmp_path), tmp_path)
    (run,) = nbddp.list_runs(tmp_path / "nbddp-runs")
    assert printed.count("the job has run 1 times") == 1 and f"load_run('nbddp-runs/{run.run_dir.name}')" in printed
    assert_trained_alike(run, torch.load(tmp_path / "alone.pt"))
    assert (run.value, run.metrics["loss"]) == kernel.value("alone.value, alone.metrics['loss']")
    assert run.checkpoints.last.exists() and "def job():" in run.source and run.output() == "the job has run 1 times\n"


@pytest.mark.frameworks
def test_the_notebooks_with_frameworks(kernel, tmp_path, loopback_only):
    for name in WITH_FRAMEWORKS:
        cells = [each for each in cells_of(name) if "losses = [validation_loss()]" not in each]
        export_the_first_training(kernel, tmp_path / "exports", name, cells)
    assert run_and_compare(tmp_path / "exports", loopback_only) == set(WITH_FRAMEWORKS)


@pytest.mark.gpu
def test_a_model_on_a_gpu(trainer, tmp_path, loopback_only):
    @trainer.run
    def _():
        model.to(KIND)
        opt = torch.optim.Adam(model.parameters(), 0.01)
        fit(model, opt, 2)

        def job():
            assert all(
                each.device == opt.state[each]["exp_avg"].device == nbddp.device() for each in model.parameters()
            )
            train(2)

    trainer.run(f"nbddp.export(job, {str(tmp_path / 'on_gpu')!r}, seed=5)")
    trainer.run(f"torch.save(launch(job, nprocs=None, devices=[0], seed=5).all_weights, {str(tmp_path / 'w.pt')!r})")
    command = [*loopback_only, sys.executable, "on_gpu/train.py", "--run-dir", "run"]
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0"), **accelerator.ENV}
    torchruns.finish(torchruns.start(command, tmp_path, PYTHONHASHSEED="0", **env), tmp_path)
    assert_trained_alike(nbddp.load_run(tmp_path / "run"), torch.load(tmp_path / "w.pt"))
