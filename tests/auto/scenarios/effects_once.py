"""Files, commands, the clock and unseeded generators are one process's, and ranks that part are an error."""

# %%
import datetime
import gzip
import json
import logging
import pathlib
import random
import shutil
import subprocess
import tempfile
from time import perf_counter

import pandas as pd

model = nn.Linear(2, 1)


def write(folder):
    os.makedirs(f"{folder}/a")
    with pytest.raises(FileExistsError):
        os.mkdir(folder)
    root, seen = pathlib.Path(folder), []
    for number in range(2):
        with open(root / "log.csv", "a") as log:
            log.write(f"{number}\n" if log.tell() else "head\n")
        pd.DataFrame({"x": [number]}).to_csv(root / "table.csv", mode="a", header=not number)
        seen.append((root / "log.csv").read_text())
    with open(root / "both.txt", "w+") as both:
        print("early", file=both, flush=True)
        seen += [(root / "both.txt").read_text(), both.seek(0), both.read()]
    with gzip.open(root / "lines.gz", "at") as packed:
        json.dump([1], packed)
    np.savez(root / "arrays.npz", x=np.arange(3)), np.save(root / "array", np.arange(3))
    torch.save(model.state_dict(), root / "model.pt"), (root / "mark").touch(exist_ok=False)
    shutil.copytree(root / "a", root / "b"), shutil.move(root / "model.pt", root / "b"), (root / "a").rmdir()
    subprocess.run(f"echo once >> {folder}/shell.txt", shell=True, check=True)
    logger = logging.getLogger(folder)
    logger.addHandler(handler := logging.FileHandler(root / "run.log"))
    logger.error("once"), logger.removeHandler(handler), handler.close()
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(1, f"{scratch}/one.pt")
        seen.append(torch.load(f"{scratch}/one.pt"))
    seen += [gzip.decompress((root / "lines.gz").read_bytes()), np.load(root / "arrays.npz")["x"].tolist()]
    seen += [(root / name).read_text() for name in ("table.csv", "shell.txt", "run.log")]
    return seen, torch.load(root / "b" / "model.pt")["bias"].item(), sorted(each.name for each in root.rglob("*"))


together, alone = launch(write, "together", nprocs=3, auto=True).rank_values, write("alone")
assert together == [alone] * 3, (together, alone)


def by_the_clock_and_by_chance():
    opt, steps, since, began = torch.optim.SGD(model.parameters(), 0.0), 0, perf_counter(), datetime.datetime.now()
    time.sleep(0.02 * nbddp.rank())
    while perf_counter() - since < 0.15 or datetime.datetime.now() - began < datetime.timedelta(seconds=0.2):
        model(torch.randn(4, 2)).sum().backward(), opt.step()
        steps += 1
    drawn = [each for _ in range(2) for each in (np.random.default_rng().random(), random.Random().random())]
    return steps, time.time(), torch.seed(), drawn


ours, theirs = launch(by_the_clock_and_by_chance, auto=True).rank_values
assert ours == theirs and len(set(ours[3])) == 4


def parting():
    x = torch.randn(4, 2)
    if nbddp.rank():
        model(x)
    else:
        model(x + 0)


# %% raises RuntimeError
launch(parting, auto=True)
# %% raises RuntimeError
assert "control flow has parted" in SHOWN and "`model(x + 0)`" in SHOWN and "`model(x)`" in SHOWN
launch(lambda: model(torch.randn(4, 2) + nbddp.rank()), auto=True)
# %% raises RuntimeError
assert "different values" in SHOWN
launch(lambda: DDP(model), auto=True)
# %%
assert "Leave out auto=True" in SHOWN
# %% %%ddp 2 --auto
assert "RANK" not in os.environ and not torch.distributed.is_initialized()
# %% %%ddp 2
assert os.environ["RANK"] == str(nbddp.rank()) and torch.distributed.is_initialized()
