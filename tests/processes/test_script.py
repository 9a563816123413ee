"""notebook_launch in a plain script, with no __main__ guard and no IPython."""

import os
import subprocess
import sys

import psutil
import pytest
from kernels import PRELUDE, TRAINING, is_running, wait_until

SCRIPT = f"""
{PRELUDE}
{TRAINING}
import psutil
from tqdm.auto import tqdm

def job():
    for _ in tqdm(range(2), desc="epochs"):
        train()
    print("from rank", nbddp.rank())

print("top of the script")
before = snapshot(model)
run = launch(job)
assert not same(before, snapshot(model)) and len(run.metrics["loss"]) == 6
print("server", psutil.Process().children()[0].pid)
launch(lambda: model.missing)
"""


@pytest.mark.parametrize("method", ["fork", "exec"])
@pytest.mark.slow
def test_a_script_without_ipython_or_ipywidgets(tmp_path, method):
    absent = tmp_path / "absent"
    absent.mkdir()
    for name in ("IPython", "ipywidgets", "ipykernel"):
        (absent / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    (tmp_path / "script.py").write_text(SCRIPT)
    path = os.pathsep.join(filter(None, [str(absent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "NBDDP_START_METHOD": method}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=150
    )
    *printed, server = done.stdout.splitlines()
    assert printed == ["top of the script", "from rank 0"], done.stderr
    assert "job: finished, 2 ranks on the CPU" in done.stderr and "epochs: 100% 2/2" in done.stderr
    assert done.returncode == 1 and "launch(lambda: model.missing)" in done.stderr
    assert "no attribute 'missing'\nRaised on rank" in done.stderr
    pid = int(server.split()[1])
    wait_until(lambda: not psutil.pid_exists(pid) or not is_running(psutil.Process(pid)), 5)


def test_importing_nbddp_loads_no_heavy_library_and_starts_nothing():
    check = "import sys, nbddp, psutil; assert not {'torch', 'IPython'} & set(sys.modules)\n"
    check += "assert not psutil.Process().children() and all(hasattr(nbddp, name) for name in nbddp.__all__)"
    subprocess.run([sys.executable, "-c", check], check=True, timeout=60)
