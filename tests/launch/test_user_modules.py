"""Ranks see the user's modules as they are on disk, with what the notebook set on them."""

import pytest

from nbddp._compat import library_files


@pytest.fixture
def name(request):
    """A module name that the shared kernel has not imported yet."""
    return f"m_{request.node.name}"


def test_an_edit_reaches_the_ranks_and_one_line_says_that_the_kernel_is_behind(nb, tmp_path, name):
    file = tmp_path / f"{name}.py"
    file.write_text("LR = 1\ndef f(): return 1")
    nb.run(f"import {name} as mine")
    assert nb.run("assert launch(lambda: (mine.LR, mine.f())).value == (1, 1)").notes == []
    file.write_text("LR = 2\ndef f(): return 2")  # the same size, and likely the same second
    cell = nb.run("assert launch(lambda: (mine.LR, mine.f())).value == (2, 2)")
    assert len(cell.notes) == 1 and name in cell.notes[0] and "older" in cell.notes[0]
    file.write_text("LR = 30\ndef f(): return 30")
    nb.run("import importlib; importlib.reload(mine)")
    assert nb.run("assert launch(lambda: mine.LR).value == 30").notes == []
    nb.run(f"del sys.modules[{name!r}]")


def test_what_the_notebook_set_arrives_and_the_rest_is_the_ranks_own(nb, tmp_path, name):
    source = """
import os
LR, BATCH = 1.0, 8
DEPTH = 2
WIDTH = DEPTH * 16
OPTIONS = {"momentum": 0.0}
RANK = int(os.environ.get("RANK", -1))
class CFG:
    epochs = 1
def set_batch(value):
    global BATCH
    BATCH = value
def augment(x): return x
def pipeline(x): return augment(x)
"""
    (tmp_path / f"{name}.py").write_text(source)
    nb.run(f"""
        import {name} as config
        config.WIDTH = 64
        for key, value in dict(DEPTH=5, NEW="yes").items():
            setattr(config, key, value)
    """)

    @nb.run
    def _():
        global read
        config.LR = 0.1  # noqa: F821
        config.set_batch(32)  # noqa: F821
        config.OPTIONS.update(momentum=0.9)  # noqa: F821
        config.CFG.epochs = 3  # noqa: F821
        config.augment = lambda x: x + 1  # noqa: F821

        def read():
            c = config  # noqa: F821
            return c.LR, c.BATCH, c.DEPTH, c.WIDTH, c.NEW, c.OPTIONS, c.CFG.epochs, c.pipeline(1), c.RANK

    expected = (0.1, 32, 5, 64, "yes", {"momentum": 0.9}, 3, 2)
    assert nb.value("launch(read).rank_values") == [(*expected, 0), (*expected, 1)]
    (tmp_path / f"{name}.py").write_text(source + "ADDED = 4")
    assert nb.value("launch(lambda: (config.LR, config.ADDED)).value") == (0.1, 4)
    nb.run(f"del sys.modules[{name!r}]")


def test_a_package_on_a_path_added_in_the_notebook(nb, tmp_path, name):
    package = tmp_path / "src" / name
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "layers.py").write_text("from . import sizes\nclass Block:\n    width = sizes.WIDTH")
    (package / "sizes.py").write_text("WIDTH = 3")
    (package / "late.py").write_text("VALUE = 'late'")
    nb.run(f"""
        sys.path.append("src")
        import {name}.layers

        def job():
            from {name}.late import VALUE
            return {name}.layers.Block(), VALUE

        block, value = launch(job).value
        assert type(block) is {name}.layers.Block and block.width == 3 and value == "late"
        sys.path.remove("src")
    """)


def test_a_module_loaded_by_its_path(nb, tmp_path, name):
    (tmp_path / "odd name.py").write_text("def f(): return 5")
    nb.run(f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location({name!r}, "odd name.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        assert launch(module.f).value == 5
    """)


def test_a_model_that_lives_in_a_module(nb, tmp_path, name):
    (tmp_path / f"{name}.py").write_text("""
import torch
model = torch.nn.LayerNorm(1)
opt = torch.optim.SGD(model.parameters(), 1.0)
def step():
    model.bias.grad = torch.ones(1)
    opt.step()
""")
    nb.run(f"from {name} import model, opt, step")
    assert nb.run("launch(step); assert model.bias == -1").notes == []
    assert nb.run("model.bias.data.fill_(5); launch(step); assert model.bias == 4").notes == []
    nb.run(f"del sys.modules[{name!r}]\nimport {name} as again")
    (tmp_path / f"{name}.py").write_text((tmp_path / f"{name}.py").read_text() + "# edited")
    assert any(f"{name}.model was made anew" in note for note in nb.run("launch(again.step)").notes)


def test_a_package_installed_into_a_folder_is_a_library(nb, tmp_path):
    for name in ("installed_here", "written_here"):
        (tmp_path / f"{name}.py").write_text(
            "calls = memoryview(bytearray(1))\ndef call(): calls[0] += 1; return calls[0]"
        )
    (tmp_path / "installed_here-1.0.dist-info").mkdir()
    nb.run("import installed_here, written_here\ncall = lambda: (installed_here.call(), written_here.call())")
    assert nb.value("call(), launch(call).value") == ((1, 1), (1, 2))


def test_so_is_one_in_a_namespace_or_with_another_name(tmp_path):
    """Or protobuf, which wandb imports, would count as the user's, and each of its registries would get a line."""
    files = "google/protobuf/__init__.py", "google/protobuf/symbol_database.py", "PIL/__init__.py", "google/mine.py"
    for name in (*files, "some_project-1.0.dist-info/RECORD"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("".join(f"{each},sha256=0,0\n" for each in files[:3]))
    assert [library_files.is_library(str(tmp_path / name)) for name in files] == [True, True, True, False]


def test_settings_of_libraries_and_names_in_strings(nb):
    nb.run("from PIL import ImageFile\nImageFile.LOAD_TRUNCATED_IMAGES = True\nlimit, other = 1, 2")

    @nb.run
    def _():
        def job():
            import pandas
            import PIL.ImageFile

            from __main__ import other

            return PIL.ImageFile.LOAD_TRUNCATED_IMAGES, len(pandas.DataFrame({"a": [1, 2]}).query("a > @limit")), other

        assert launch(job).value == (True, 1, 2)


@pytest.mark.slow
def test_under_autoreload_the_kernel_is_not_said_to_be_behind(new_kernel, tmp_path):
    kernel, file = new_kernel(), tmp_path / "kernel0" / "mine.py"
    file.write_text("def answer():\n    return 1\n")
    kernel.run("%load_ext autoreload\n%autoreload 2\nimport mine")
    kernel.run("launch(mine.answer)")
    file.write_text("def answer():\n    return 22\n")
    assert kernel.run("assert launch(mine.answer).value == mine.answer() == 22").notes == []
    kernel.run("from mine import answer")
    kernel.run("%%ddp 2 --devices cpu\nassert answer() == 22")
    # The first edit is patched in place, and for the second the module runs again.
    for number, more in ((333, ""), (4444, "class New(dict): pass\nfor each in (): pass\n")):
        file.write_text(f"def answer():\n    return {number}\n{more}")
        assert kernel.run(f"%%ddp\nassert answer() == mine.answer() == {number}").notes == []


def test_live_ranks_reload_what_the_notebook_reloads(nb, tmp_path, name):
    source = "import torch\nRATE, SIZE = {0}, {0}\nclass Net(torch.nn.Linear):\n    def version(self): return {0}\n"
    (tmp_path / f"{name}.py").write_text(source.format(1))
    (tmp_path / f"{name}_user.py").write_text(f"from {name} import SIZE")
    nb.run(f"import importlib, {name} as mine, {name}_user as user\nold = mine.Net(1, 1); mine.RATE = 5")
    look = "old.version(), mine.RATE, user.SIZE, isinstance(old, mine.Net)"
    nb.run(f"%%ddp 2 --devices cpu\nassert ({look}) == (1, 5, 1, True)")
    (tmp_path / f"{name}.py").write_text(source.format(22))
    nb.run("importlib.reload(mine), importlib.reload(user); new = mine.Net(1, 1)")
    assert nb.run(f"%%ddp\nthere = {look}, new.version(), type(new) is mine.Net\nold.bias.data.zero_();").notes == []
    assert nb.value("there") == nb.value(f"{look}, 22, True") == (1, 22, 22, False, 22, True)
    nb.run("assert old.bias == 0")
