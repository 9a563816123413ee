# Launches from a thread do not disturb a %%ddp cell that is running: all its prints and metrics arrive, and it ends.
# %%
import pathlib
import threading
import time

import nbddp


def tiny():
    return 1


done, errors = [], []


def launcher():
    while not pathlib.Path("begun").exists():
        time.sleep(0.05)
    for _ in range(15):
        try:
            done.append(nbddp.notebook_launch(tiny, nprocs=1, display="none").value)
        except Exception as e:
            errors.append(repr(e))
    pathlib.Path("over").touch()


thread = threading.Thread(target=launcher)
thread.start()
# %% %%ddp 2 --run-dir cellrun --display none
pathlib.Path("begun").touch()
count = 0
while not pathlib.Path("over").exists():
    print("line", count)
    nbddp.log(n=count)
    count += 1
    time.sleep(0.002)
# %%
thread.join()
assert not errors and len(done) == 15, errors
run = nbddp.load_run("cellrun")
lines = len(run.output(0).splitlines())
values = int((run.metrics.to_pandas()["rank"] == 0).sum())
assert (lines, values) == (count, count), (lines, values, count)
