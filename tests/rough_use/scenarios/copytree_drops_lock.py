# A live run's folder stays locked against other processes after the kernel has made a backup copy of it.
# %%
import pathlib
import shutil
import subprocess
import sys
import time

import nbddp


def job():
    while not pathlib.Path("over").exists():
        time.sleep(0.05)


def status_elsewhere():
    code = "import nbddp; print(nbddp.load_run('r').status)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()


run = nbddp.notebook_launch(job, nprocs=2, run_dir="r", background=True)
before = status_elsewhere()
shutil.copytree("r", "backup")
after = status_elsewhere()
pathlib.Path("over").touch()
run.wait()
assert (before, after) == ("running", "running"), (before, after)
