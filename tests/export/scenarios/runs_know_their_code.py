"""run.source, the folder's provenance, and what differs between runs."""

# %%
import json
import pathlib
import subprocess
import types

git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
pathlib.Path("notes.txt").write_text("first")
for command in (["init", "-q"], ["add", "notes.txt"], ["commit", "-qm", "first"]):
    subprocess.run([*git, *command], check=True)
commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()

LR, HF_TOKEN = 0.1, "hf_" + "a1" * 17
settings = types.SimpleNamespace(decay=0.0, password="swordfish")


def score(width):
    return width * LR  # the first version


def job(width, depth=2, api_key=None):
    assert HF_TOKEN and settings and "postgres://me:hunter22@localhost/db"
    return score(width) * depth


first = launch(job, 4, nprocs=1, seed=1, run_dir="runs/first", kwargs={"api_key": "as-an-argument"})
folder = nbddp.export(job, "exported", (4,), seed=1, kwargs={"api_key": "as-an-argument"})
assert first.source == (folder / "train.py").read_text().replace("me:hunter22", "<left out>"), first.source
stored = nbddp.load_run("runs/first")
assert stored.source == first.source and stored.provenance == first.provenance
assert stored.provenance == {
    "arguments": {"width": 4, "depth": 2, "api_key": "<left out>"},
    "variables": {"HF_TOKEN": "<left out>", "LR": 0.1, "settings.decay": 0.0, "settings.password": "<left out>"},
    "python": sys.version.split()[0],
    "packages": {**stored.provenance["packages"], "nbddp": nbddp.__version__, "torch": torch.__version__},
    "git": {"commit": commit, "clean": True},
}, stored.provenance
written = b"".join(path.read_bytes() for path in pathlib.Path("runs").rglob("*") if path.is_file())
assert not [each for each in (HF_TOKEN, "swordfish", "hunter22", "as-an-argument") if each.encode() in written]


# %%
def score(width):
    return width * LR + 1  # the second version


LR, settings.decay = 0.2, 0.5
pathlib.Path("notes.txt").write_text("second")
second = launch(job, 4, nprocs=1, seed=1, run_dir="runs/second", kwargs={"api_key": "another-one"})
assert "the first version" in first.source and "the second version" in second.source
diff = nbddp.Runs([stored, second]).diff()
assert diff.values == {"LR": [0.1, 0.2], "settings.decay": [0.0, 0.5], "(git clean)": [True, False]}, diff.values
assert list(diff.code) == ["score"] and "+    return width * LR + 1  # the second version" in repr(diff)
assert "the second version" in diff._repr_html_() and not nbddp.Runs([first, stored]).diff()
table = nbddp.Runs([first, second]).to_pandas()
assert list(table["LR"]) == [0.1, 0.2] and "width" not in table and "settings.decay" in table

# %%
# Each trial has its own, also once the notebook has moved on. A resume keeps the code that it replaces.
trials = nbddp.sweep(
    job, {"width": [1, 2], "api_key": ["for-all-trials"]}, devices="cpu", run_dir="runs/sweep", display="none"
)
LR = 9
trial = nbddp.load_run(trials[1].run_dir)
assert 'kwargs={"width": 2, "api_key": os.environ["API_KEY"]}' in trial.source and "LR = 0.2" in trial.source
assert nbddp.list_runs("runs/sweep").diff().values == {"width": [1, 2]}
assert not [path for path in pathlib.Path("runs").rglob("*.*") if b"for-all-trials" in path.read_bytes()]
launch(job, 4, nprocs=1, run_dir="runs/second", resume=True)
assert "LR = 9" in nbddp.load_run("runs/second").source
assert pathlib.Path("runs/second/source-1.py").read_text() == second.source

# %% %%ddp 2 --devices cpu
total = score(3)  # in a cell

# %%
assert "def main():\n    total = score(3)  # in a cell\n" in nbddp.last_run().source, nbddp.last_run().source
assert nbddp.last_run().provenance["variables"] == {"LR": 9}

# %% %%ddp
net = nbddp.prepare(torch.nn.Linear(1, 1))

# %% %%ddp --seed 1 --export later --devices cpu
net(torch.ones(1)).backward()

# %% %%ddp --seed 1
net(torch.ones(1)).backward()

# %%
# A later cell's script wraps what an earlier cell had wrapped.
text = pathlib.Path("later/train.py").read_text().replace(', devices="cpu"', "")
assert "net = nbddp.prepare(net)" in text == nbddp.last_run().source, (text, nbddp.last_run().source)

# %%
# Reading runs nothing, and a folder without source says so.
pathlib.Path("runs/first/source.py").write_text("open('it-ran', 'w')")
pathlib.Path("runs/first/source.json").write_text(json.dumps({"variables": 3, "python": "3"}))
assert nbddp.load_run("runs/first").source == "open('it-ran', 'w')" and nbddp.list_runs("runs").diff()
pathlib.Path("runs/first/source.json").unlink()
with pytest.raises(RuntimeError, match="has no source: an earlier nbddp"):
    nbddp.load_run("runs/first").source
assert "No source was recorded for run 0" in repr(nbddp.Runs([stored, trial]).diff()) and not os.path.exists("it-ran")

# A source.py in such a folder is the user's, and stays.
assert launch(job, 4, nprocs=1, run_dir="runs/first", resume=True).source == nbddp.load_run("runs/first").source
assert pathlib.Path("runs/first/source.py").read_text() == "open('it-ran', 'w')"
