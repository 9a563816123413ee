"""The notebooks and the documentation's examples run as they stand."""

import re

import kernels
import pytest
from kernels import ROOT, code_cells, run_page

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    """With no variables and no GPU. The examples share it with each other alone."""
    kernel = shared_kernel({"CUDA_VISIBLE_DEVICES": ""})
    kernel.run(f"%ddp stop\n%reset -f\n__import__('os').chdir({str(tmp_path)!r})")
    return kernel


def run_notebook(kernel, name):
    return [
        kernel.fail(source, "RuntimeError") if "raises-exception" in tags else kernel.run(source)
        for source, tags in code_cells(name)
    ]


def test_quickstart(kernel):
    *_, launched, evaluated, plotted = run_notebook(kernel, "quickstart.ipynb")
    assert any("application/vnd.jupyter.widget-view+json" in bundle for bundle in launched.displays)
    assert re.search(r"finished, 4 ranks.*\nepochs: 100% 12/12", launched.displays[-1]["text/plain"])
    assert launched.stderr == ""
    assert float(re.search(r"([\d.]+)%", evaluated.stdout)[1]) >= 95
    assert "image/png" in plotted.displays[0]
    kernel.check_clean()


def test_one_added_line(kernel):
    _, _, (alone, _), _, (added, _), _ = code_cells("one_added_line.ipynb")
    assert added == f"%%ddp 4 --auto\n{alone}"
    _, _, alone, _, on_ranks, compared = run_notebook(kernel, "one_added_line.ipynb")
    assert on_ranks.stdout == alone.stdout and on_ranks.notes == [] and compared.stdout.count("True") == 2
    assert kernel.value("max(scores)") > 0.95 and kernel.value("nbddp.last_run().speed.split") > 0.1
    kernel.run("%ddp stop")
    kernel.check_clean()


def test_cell_magic(kernel):
    cells = run_notebook(kernel, "cell_magic.ipynb")
    assert not any(cell.stderr for cell in cells) and "4 ranks" in cells[-2].stdout
    assert kernel.value("difference") < 1e-4 and kernel.value("accuracy()") > 0.85
    kernel.check_clean()


def test_debugging(kernel):
    _, stopped, failed, hung, stacks = run_notebook(kernel, "debugging.ipynb")
    assert "between two iterations" in stopped.stdout and "Raised on rank 1" in failed.traceback
    assert any("ranks 0, 2 wait in all_reduce" in page for page in hung.pages) and "time.sleep(9)" in stacks.stdout
    kernel.check_clean()


def test_checkpoints(kernel):
    _, stopped, resumed, _ = run_notebook(kernel, "checkpoints.ipynb")
    assert "stopped" in stopped.result and resumed.stdout.count("True") == 2 and kernel.value("accuracy") > 0.9
    kernel.check_clean()


@pytest.mark.frameworks
@pytest.mark.timeout(900)
def test_finetune(new_kernel, monkeypatch):
    monkeypatch.setattr(kernels, "TIMEOUT", 600)
    kernel = new_kernel({"CUDA_VISIBLE_DEVICES": ""}, prelude="")
    cells = run_notebook(kernel, "finetune.ipynb")
    assert cells[1].notes == [] and "grad_norm" in cells[1].pages[-1] + cells[1].pages[-2]
    assert kernel.value("'ugly' in before, after.startswith('Beautiful is better than ugly.')") == (False, True)
    kernel.check_clean()


@kernels.FSDP_ON_CPU
@pytest.mark.frameworks
@pytest.mark.timeout(900)
def test_large_model(new_kernel, monkeypatch):
    monkeypatch.setattr(kernels, "TIMEOUT", 600)
    kernel = new_kernel({"CUDA_VISIBLE_DEVICES": ""}, prelude="")
    sources = (source.replace('distilgpt2", 3', 'distilgpt2", 1') for source, _ in code_cells("large_model.ipynb"))
    _, prepared, trained, *_ = list(map(kernel.run, sources))
    assert "has 40,956,672 of 81,912,576" in prepared.stdout and prepared.notes == trained.notes == []
    losses = (
        "[each(windows[:4], labels=windows[:4]).loss.item() for each in (loaded, type(loaded).from_pretrained(NAME))]"
    )
    tuned, pretrained = kernel.value(losses)
    assert tuned < pretrained - 0.5 and kernel.value("model.device.type") == "meta"
    kernel.check_clean()


@pytest.mark.frameworks
@pytest.mark.gpu(count=2, simulated=True)
@pytest.mark.timeout(1200)
def test_distilgpt2_within_the_budgets(new_kernel, monkeypatch):
    monkeypatch.setattr(kernels, "TIMEOUT", 600)
    kernel, uses = new_kernel({"USE_HUB_KERNELS": "0"}, prelude=""), []  # they refuse the simulated device
    counted = """
        import os, simdevice
        ranks = os.listdir(os.environ["SIM_STATS_DIR"])
        found = [simdevice.stats(int(pid), reset=True) for pid in ranks]
        print(max(each.peak for each in found if each.to_device) / P, sum(each.to_host for each in found) / P)
    """
    for source, _ in code_cells("distilgpt2.ipynb"):
        notes = kernel.run(source.replace("STEPS, BATCH_SIZE = 100, 16", "STEPS, BATCH_SIZE = 2, 1")).notes
        assert all("--keep model,opt" in note for note in notes), notes  # on a slow machine
        if source.endswith(("(train)", "train()")):
            assert "2 ranks on GPUs 0, 1" in kernel.value("repr(nbddp.last_run())")
            if not uses:  # once, since under --keep this would bring the model
                kernel.run("P = sum(each.nbytes for each in model.parameters())")
            uses.append(tuple(map(float, kernel.run(counted).stdout.split())))
    peaks, copied = zip(*uses, strict=True)
    assert all(5 < peak <= 6.1 for peak in peaks) and max(copied[:2]) < 4.01 and copied[2] < 0.01, uses
    before, launched, after = kernel.value("losses")
    assert before > launched > after and len(kernel.value("written").split()) > 8, (before, launched, after)
    on_ranks, alone = kernel.value("streamed.value, perplexity()")
    assert (
        "2 ranks on GPUs 0, 1" in kernel.value("repr(streamed)") and kernel.value("len(streamed.metrics['loss'])") == 2
    )
    assert on_ranks == pytest.approx(alone, rel=1e-5) and on_ranks != kernel.value("at_first")
    print(uses, kernel.value("losses, written"))
    kernel.check_clean()


PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
PAGES.remove("docs/clusters.md")  # tests/clusters runs it


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text()])
def test_examples_in_the_docs(kernel, page):
    run_page(kernel, page)


@pytest.mark.gpu(count=2)
def test_the_first_guides_use_the_gpus_that_there_are(nb):
    count = nb.value("gpu.device_count()")
    for page, ranks, has_learnt in (
        ("README.md", count, "(model.weight - 1).abs().max().item() < 0.1"),
        ("docs/tutorial.md", count, "accuracy() > 0.95"),
        ("docs/own-loop.md", 2, "(predictions == labels[2000:]).float().mean().item() > 0.95 and gradient_norm > 0"),
    ):
        nb.run("%ddp stop\n%reset -f")
        run_page(nb, page, lambda code: code.replace("%%ddp 4", f"%%ddp {count}"))
        assert f"finished, {ranks} ranks on GPUs" in nb.value("repr(nbddp.last_run())")
        assert nb.value(has_learnt), page
