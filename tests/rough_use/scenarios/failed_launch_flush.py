# What a rank wrote to a file before it raised is in the file, as it would be after a failed script.
# %%
import atexit
import pathlib
import time

import nbddp


def job():
    log = open(f"log{nbddp.rank()}.csv", "w")  # noqa: SIM115
    for i in range(100):
        log.write(f"{i}\n")
    nbddp.barrier()
    atexit.register(pathlib.Path(f"exited{nbddp.rank()}").touch)
    nbddp.barrier()
    if nbddp.rank():
        time.sleep(600)
    raise ValueError("late failure")


# %% raises ValueError
nbddp.notebook_launch(job, nprocs=2)
# %%
lines = [len(pathlib.Path(f"log{r}.csv").read_text().splitlines()) for r in range(2)]
assert lines == [100, 100] and len(list(pathlib.Path().glob("exited?"))) == 2, lines
