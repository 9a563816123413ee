"""Files, commands, the clock and unseeded generators are one process's, and ranks that part are an error."""

# %%
import datetime
import glob
import gzip
import io
import json
import logging
import mailbox
import pathlib
import random
import shutil
import sqlite3
import subprocess
import tempfile
from time import perf_counter

import filelock
import pandas as pd

model = nn.Linear(2, 1)


def write(folder):
    os.makedirs(f"{folder}/a")
    with pytest.raises(FileExistsError):
        os.mkdir(folder)
    root, seen = pathlib.Path(folder), [os.stat in os.supports_follow_symlinks]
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
    subprocess.check_call(f"echo again >> {folder}/shell.txt", shell=True)
    with filelock.FileLock(f"{folder}.lock"):  # and a library that appends, in a method of any name
        torch.no_grad()(mailbox.mbox(root / "box").add)("a message")
    seen.append(len(mailbox.mbox(root / "box")))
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


def look_at_open_files(folder, slow_rank=None):
    """One rank arrives late at every line, so the writer is always behind the others, or ahead of one."""

    def late(action, *args):
        time.sleep(0.03 if nbddp.rank() == slow_rank else 0)
        return action(*args)

    os.mkdir(folder)
    root, seen = pathlib.Path(folder), [os.stat in os.supports_follow_symlinks]
    looks = [
        lambda: sorted(os.listdir(folder)),
        lambda: sorted(map(os.path.basename, glob.glob(f"{folder}/*"))),
        lambda: sorted((each.name, each.stat().st_size) for each in os.scandir(folder)),
        lambda: ((root / "log.db-journal").exists(), os.path.getsize(root / "log.txt")),
        lambda: late(io.TextIOWrapper.read, open(root / "log.txt")),  # noqa: SIM115
    ]
    db = sqlite3.connect(root / "log.db")
    db.execute("create table scores (score)")
    with open(root / "log.txt", "w", buffering=1) as log:
        for look in looks:
            late(db.execute, "insert into scores values (1)"), log.write("a line\n")
            seen.append(late(look))
            late(db.commit), log.write("a line\n")
            seen.append(late(look))
    mapped = np.memmap(root / "features.bin", "uint8", "w+", shape=2)  # which closes its file at once
    late(mapped.fill, 7)
    seen.append(np.memmap(root / "features.bin", "uint8", "r").tolist())
    by_uri = sqlite3.connect(f"file:{folder}/log.db?mode=rw", uri=True)
    by_uri.execute("insert into scores values (2)"), late(by_uri.commit)
    seen.append(sqlite3.connect(f"file:{folder}/log.db?mode=ro", uri=True).execute("select * from scores").fetchall())
    os.remove(root / "log.db")  # while handles are open
    return seen, sqlite3.connect(root / "log.db").execute("select name from sqlite_master").fetchall()


alone = look_at_open_files("looked_at")
for slow_rank in range(2):
    together = launch(look_at_open_files, f"looked_at_{slow_rank}", slow_rank, auto=True).rank_values
    assert together == [alone] * 2, (together, alone)


class SlowOnRankZero:
    """To load, as a large import is. The others' last heartbeats then show a long wait, which is over."""

    def __reduce__(self):
        return eval, ("__import__('time').sleep(3 * (__import__('os').environ['RANK'] == '0'))",)


def append(_):
    with open("appended.txt", "a") as file:
        file.write("once")


launch(append, SlowOnRankZero(), nprocs=3, auto=True)
assert pathlib.Path("appended.txt").read_text() == "once"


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
