"""`log_image` and `run.images`."""

import base64
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import nbddp
from nbddp._run.images import Images
from nbddp._storage import image_files
from nbddp._training import pictures

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


def pixels(given):
    return np.array(Image.open(io.BytesIO(pictures.encode("x", given))))


@pytest.mark.parametrize(
    "given",
    [
        *(RGB, RGB / 255, RGB.astype(">i4"), RGB[::-1].copy()[::-1], RGB.transpose(2, 0, 1), RGB[None], [RGB]),
        *(CHW, CHW.long(), (CHW / 255).requires_grad_(), (CHW / 255).half(), CHW[None], torch.from_numpy(RGB)),
        *(Image.fromarray(RGB), Image.fromarray(RGB).convert("CMYK")),
    ],
)
def test_each_form_of_an_image_gives_its_pixels(given):
    assert np.array_equal(pixels(given), RGB)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (torch.tensor([[0.2, 0.4]]), [51, 102]),
        (torch.tensor([[-1.0, -0.6, 1.0]]), [0, 51, 255]),
        (torch.tensor([[0, 200, 1000]]), [0, 51, 255]),
        (torch.tensor([[True, False]]), [255, 0]),
        (torch.tensor([[torch.nan, 0.2, torch.inf, -torch.inf]]), [0, 51, 255, 0]),
        (torch.tensor([[7.0, 7.0]]), [255, 255]),
        (Image.fromarray(np.array([[0, 12000, 60000]], np.uint16)), [0, 51, 255]),
    ],
)
def test_ranges(given, expected):
    before = np.asarray(given).copy()
    assert pixels(given).tolist() == [expected] and np.array_equal(np.asarray(given), before, equal_nan=True)


def test_grids_figures_and_the_largest_size():
    from matplotlib.figure import Figure

    batch = torch.arange(5, dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 1, 6, 8)
    for given in (batch, batch[:, 0], list(batch), batch.permute(0, 2, 3, 1).numpy()):
        assert pixels(given).shape == (14, 28) and pixels(given)[::8, ::10].tolist() == [[0, 1, 2], [3, 4, 255]]
    assert pixels(Figure((2, 1), dpi=50, facecolor="red")).tolist() == [[[255, 0, 0, 255]] * 100] * 50
    assert pixels(torch.zeros(2, 8192)).shape == (1, 4096)


@pytest.mark.parametrize(
    ("arguments", "step", "words"),
    [
        ((RGB, "x"), None, "takes a name first"),
        (("", RGB), None, "must not be empty"),
        (("x", "cat.png"), None, "x is a str"),
        (("x", torch.ones(5)), None, r"shape \(5,\)"),
        (("x", torch.ones(2, 5, 6, 7)), None, "1, 3 or 4 channels"),
        (("x", torch.ones(0, 3, 6, 7)), None, "is empty"),
        (("x", torch.ones(6, 7) * 1j), None, "complex"),
        (("x", RGB), 0.5, "whole number"),
    ],
)
def test_bad_input(arguments, step, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nbddp.log_image(*arguments, step=step)


def test_a_live_folder_is_read_in_parts_and_no_name_leads_out_of_it(tmp_path):
    png, writer, images, names = pictures.encode("x", RGB), image_files.Writer(), Images(), ["../<b>", "A", "a"]
    images._read(tmp_path)
    paths = [writer.add(tmp_path, name, None, png, 1.0)[1] for name in (*names, "a")]
    assert len({path.parent for path in paths}) == 3 and {path.parent.parent for path in paths} == {tmp_path / "images"}
    listed = tmp_path / "images.jsonl"
    whole = listed.read_bytes()
    listed.write_bytes(whole[:-9])
    images._read(tmp_path)
    assert list(images) == names and images["a"].steps == [0] and "<b>" not in images._repr_html_()
    foreign = {"name": "a", "step": 5, "file": "../000005-00000000.png", "time": 1.0}
    listed.write_bytes(whole + json.dumps(foreign).encode() + b'\n[]\n{"name": "cut')
    writer.add(tmp_path, "a", 1, png, 2.0)
    images._read(tmp_path), images._read(tmp_path)
    assert images["a"].steps == [0, 1, 1] and np.array_equal(images["a"][-1].open(), RGB)

    (tmp_path / "images" / "mine.png").touch()
    image_files.clear(tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["images", "mine.png"] and "gone" in images["A"]._repr_html_()
    image_files.Writer().add(tmp_path, "new", None, png, 3.0)
    images._read(tmp_path)
    with pytest.raises(KeyError, match=r"The run logged: new\."):
        images["a"]


def test_outside_a_launch_they_go_to_the_named_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nbddp.log_image("x", RGB)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("NBDDP_RUN_DIR", "run")
    nbddp.log_image("x", RGB), nbddp.log_image("x", RGB)
    assert nbddp.load_run("run").images["x"].steps == [0, 1]


def shown(html):
    return [Image.open(io.BytesIO(base64.b64decode(each))) for each in re.findall(r'base64,([^"]+)"', html)]


@pytest.mark.anywhere
@pytest.mark.slow
def test_one_on_every_step_is_kept_and_floods_nothing(nb):
    nb.run("launch(nbddp.log_image, 'x', torch.ones(2, 2));")

    @nb.run
    def cell():
        global run
        import psutil

        def memory():
            used = psutil.Process().memory_info()
            return used.rss - used.shared  # not the pages of Ray's object store that it has read

        def job():
            for step in range(60):
                nbddp.log_image("noise", torch.rand(3, 400, 400))
                nbddp.log_image(
                    "count", torch.full((8, 8), step + 100 * nbddp.rank(), dtype=torch.uint8), step=2 * step
                )

        before, run = memory(), launch(job, run_dir="run")
        assert sum(each.path.stat().st_size for each in run.images["noise"]) > 28e6 > 2 * (memory() - before)
        for images in (run.images, nbddp.load_run("run").images):
            found = [(each.step, each.open().getpixel((0, 0))) for each in images["count"]]
            assert found == [(2 * step, step) for step in range(60)] and images["noise"].steps == list(range(60))

    updates = [each for each in cell.messages if "nbddp-images" in str(each["content"])]
    seconds = (updates[-1]["header"]["date"] - updates[0]["header"]["date"]).total_seconds()
    assert [each["msg_type"] for each in updates].count("display_data") == 1 and len(updates) < 3 + seconds
    last = updates[-1]["content"]["data"]["text/html"]
    assert len(last) < 60_000 and "step 118" in last and shown(last)[1].getpixel((0, 0))[0] == 59
    strip = nb.run("run.images['count']").of("execute_result")[0]["data"]["text/html"]
    assert [each.getpixel((0, 0))[0] for each in shown(strip)] == [0, 8, 17, 25, 34, 42, 51, 59]


@pytest.mark.slow
def test_resuming_restarting_overwriting_and_cells(nb):
    @nb.run
    def _():
        global seen
        import pathlib

        def job(shade, steps, saves=True):
            for step in range(nbddp.restore({"step": 0})["step"] if saves else 0, steps):
                nbddp.log_image("x", torch.full((2, 2), shade + int(os.environ["TORCHELASTIC_RESTART_COUNT"])))
                if saves and step == 1:
                    nbddp.save({"step": 2})
            dist.barrier()
            assert saves or os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"

        def seen(run):
            own, stored = (
                [(each.step, each.open().getpixel((0, 0))) for each in images["x"]]
                for images in (run.images, nbddp.load_run("run").images)
            )
            return own if own == stored else (own, stored)

        launch(job, 10, 5, run_dir="run")
        assert seen(launch(job, 20, 4, run_dir="run", resume=True)) == [(0, 10), (1, 10), (2, 20), (3, 20)]
        assert seen(launch(job, 30, 2, False, run_dir="run", overwrite=True, max_restarts=1)) == [(0, 31), (1, 31)]
        assert len(list(pathlib.Path("run").rglob("*.png"))) == 4

    nb.run("%%ddp 2 --devices cpu --run-dir run --overwrite\nnbddp.log_image('x', torch.full((2, 2), 40))")
    cell = nb.run("%%ddp --env NEW=ranks\nnbddp.log_image('x', torch.full((2, 2), 50))")
    assert nb.value("seen(nbddp.last_run())") == ([(1, 50)], [(0, 40), (1, 50)]) and "nbddp-images" in cell.pages[-1]

    @nb.run
    def drawn():
        # %%ddp
        import matplotlib.pyplot as plt

        plt.plot([1, 2])
        nbddp.log_image("curve", plt.gcf())
        assert not plt.get_fignums()

    assert not any("image/png" in each for each in drawn.displays) and "nbddp-images" in drawn.pages[-1]
    nb.run("%ddp stop\njob = lambda: (open('full/images', 'w'), [nbddp.log_image('x', torch.eye(2)) for _ in 'ab'])")
    (note,) = nb.run("run = launch(lambda: len(job()), run_dir='full')\nassert run.value and not run.images").notes
    assert "Cannot write an image" in note


@pytest.mark.gpu
def test_from_a_device(nb):
    nb.run("run = launch(lambda: nbddp.log_image('x', torch.eye(2, device=nbddp.device())), nprocs=1, devices=None)")
    assert nb.value("np.array(run.images['x'][0].open()).tolist()") == [[255, 0], [0, 255]]
