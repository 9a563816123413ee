# A background run that has ended no longer holds its copy of the data set, even before wait().
# %%
import os
import time

import torch

import nbddp


def shared_mb():
    seen = {}
    for fd in os.listdir("/proc/self/fd"):
        try:
            if "memfd" in os.readlink(f"/proc/self/fd/{fd}"):
                s = os.stat(f"/proc/self/fd/{fd}")
                seen[s.st_ino] = s.st_blocks * 512
        except OSError:
            pass
    return sum(seen.values()) >> 20


data = torch.ones(50_000_000)


def job():
    return float(data[:10].sum())


runs = []
for _ in range(3):
    runs.append(nbddp.notebook_launch(job, nprocs=2, background=True, display="none"))
    while runs[-1].status == "running":
        time.sleep(0.1)
time.sleep(2)
values = [r.value for r in runs]
held = shared_mb()
for r in runs:
    r.wait()
print(held, shared_mb())
assert held < 100, f"{held} MB held by three finished runs over a 190 MB data set"
