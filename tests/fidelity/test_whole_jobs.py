"""Whole jobs in bf16, in the order that people work, end with torchrun's weights.

Each file in jobs/ makes a `model`, and has `train` for the ranks and `evaluate` for the kernel.
"""

import os
import pathlib
import subprocess
import sys

import pytest
import scenarios
from cell_code import cell_text


@cell_text
def RESULTS():
    global results

    def results():
        return model.state_dict(), globals().get("more_results", list)()


# The script does what the notebook does between two trainings: it goes on with no wrapper and no mark of accelerate's.
@cell_text
def SCRIPT():
    global _, os
    import gc
    import os

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    for _ in range(2):
        train()
        vars(model).pop("_is_accelerate_prepared", None)
        if "_original_forward" in vars(model):
            model.forward = vars(model).pop("_original_forward")
        gc.collect()
    if os.environ["RANK"] == "0":
        torch.save(results(), "expected.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


FRAMEWORKS = {path.stem: pytest.mark.frameworks for path in pathlib.Path(__file__).with_name("jobs").glob("*.py")}


@pytest.mark.timeout(900)
@scenarios.each_in(pathlib.Path(__file__).with_name("jobs"), **FRAMEWORKS | {"with_timm": pytest.mark.vision})
def test_a_job(new_kernel, loopback_only, tmp_path, path):
    job = path.read_text() + RESULTS
    (tmp_path / "script.py").write_text(job + SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command, script_env = [*loopback_only, *torchrun, "script.py"], {**os.environ, **env, "ACCELERATE_USE_CPU": "true"}
    done = subprocess.run(command, cwd=tmp_path, env=script_env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr

    kernel = new_kernel(env)
    for way in ("launch(train);", "%%ddp 2 --devices cpu\ntrain()"):
        kernel.run(job)
        kernel.run("losses = [evaluate()]")
        for _ in range(2):
            assert kernel.run(way).notes == []
            kernel.run("losses.append(evaluate())")
        kernel.run(f"assert_close(results(), torch.load({str(tmp_path / 'expected.pt')!r}), rtol=0, atol=0)")
        assert len(set(kernel.value("losses"))) == 3
    kernel.run("%ddp stop")
    kernel.check_clean()
