"""The user's modules, the settings, the secrets, and what is refused."""

# %%
import importlib
import pathlib
import shutil
import threading
import warnings

pathlib.Path("own_package").mkdir()
pathlib.Path("own_package/__init__.py").write_text("")
pathlib.Path("own_package/layers.py").write_text("import own_settings\n\nSTEPS = own_settings.EPOCHS * 10\n")
pathlib.Path("own_settings.py").write_text("EPOCHS = 1\nHOOKS = []\n")
pathlib.Path("own_unused.py").write_text("VALUE = 1\n")
importlib.invalidate_caches()
import own_settings
import own_unused
from own_package import layers

own_settings.EPOCHS, own_unused.VALUE = 3, 2
os.environ.update(SERVICE_TOKEN="a-secret-0123456789", DATA_HOME="/somewhere/private")
token, home = os.environ["SERVICE_TOKEN"], os.environ["DATA_HOME"]
API_KEY = "typed-into-a-cell"
client = type(sys.implementation)(header=token, password="held-by-an-object", environment=os.environ)


def hook():
    return "hooked"


own_settings.HOOKS.append(hook)


def job():
    return own_settings.HOOKS[0](), layers.STEPS, token, home, API_KEY, client.header, np.float32(1)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in pathlib.Path(folder).rglob("*") if path.is_file())


torch.set_default_dtype(torch.float64)
torch.backends.cudnn.benchmark = True
try:
    with warnings.catch_warnings(), torch.autocast("cpu", torch.bfloat16):
        warnings.filterwarnings("ignore", message="a known warning")
        folder = nbddp.export(job, "deep/down", env={"PASSED": "by-the-user"}, deterministic=True)
finally:
    torch.set_default_dtype(torch.float32)
    torch.backends.cudnn.benchmark = False
    del os.environ["SERVICE_TOKEN"], os.environ["DATA_HOME"]

# %%
text, written = (folder / "train.py").read_text(), everything_in(folder)
assert "API_KEY, DATA_HOME, PASSWORD, SERVICE_TOKEN are not written" in NOTES[-1], NOTES
for secret in (b"a-secret-0123456789", b"/somewhere/private", b"typed-into-a-cell", b"held-by-an-object"):
    assert secret not in written, secret
assert os.environ["PATH"].encode() not in written
for line in (
    'token = os.environ["SERVICE_TOKEN"]',
    'home = os.environ["DATA_HOME"]',
    '"PASSED": "by-the-user"',
    "torch.set_default_dtype(torch.float64)",
    "torch.backends.cudnn.benchmark = True",
    'with torch.autocast("cpu", torch.bfloat16):',
    'warnings.filterwarnings("ignore", message="a known warning")',
    "deterministic=True",
):
    assert line in text, (line, text)
assert text.index("own_settings.EPOCHS = 3") < text.index("from own_package import layers"), text
assert "own_unused" not in text and "own_settings.HOOKS = " in text, text
copied = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py"))
assert copied == ["own_package/__init__.py", "own_package/layers.py", "own_settings.py", "train.py"], copied
pins = (folder / "requirements.txt").read_text().splitlines()[-3:]
assert pins == [f"{each.__name__}=={each.__version__.partition('+')[0]}" for each in (nbddp, np, torch)], pins

# %% raises FileExistsError
nbddp.export(hook, folder)

# %%
assert "overwrite=True" in SHOWN and everything_in(folder) == written
(folder / "notes.txt").write_text("the user's")
nbddp.export(hook, folder, overwrite=True)
assert sorted(path.name for path in folder.rglob("*.*") if path.is_file()) == [
    ".nbddp-export.json",
    "notes.txt",
    "requirements.txt",
    "train.py",
]
shutil.rmtree("deep")

# %%
get_ipython().run_cell("def with_a_magic():\n    %time 1 + 1\n", store_history=True)
exec("def from_text():\n    return 1")
holder = [eval("lambda: 1")]
lock = threading.Lock()
FACTOR = 2


def scaled(factor):
    return lambda function: lambda: factor * function()


@scaled(FACTOR)
def decorated():
    return 1


FACTOR = 3
before = sorted(os.listdir())
for fn, kind, named in [
    (lambda: with_a_magic(), ValueError, "with_a_magic has a magic"),  # noqa: F821
    (lambda: from_text(), ValueError, "from_text has no source"),  # noqa: F821
    (lambda: holder, ValueError, "<lambda>, in holder, has no source"),
    (lambda: lock, TypeError, "-> lock"),
    (decorated, ValueError, "FACTOR has changed since decorated"),
]:
    with pytest.raises(kind, match=named):
        nbddp.export(fn, "refused/inner")
for options in ({"args": (1,)}, {"seed": "x"}, {"nprocs": 2}, {"devices": [0]}, {"log_to": print}, {"env": 3}):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        nbddp.export(hook, "refused", **options)
assert sorted(os.listdir()) == before

# %% raises ValueError %%ddp 2 --export refused
get_ipython().system("ls")

# %%
assert "The cell has a magic" in SHOWN and not os.path.exists("refused")
