"""notebook_launch in a script that torchrun has started."""

import pathlib
import shlex

import pytest
import torchruns

import nbddp

SCRIPT = pathlib.Path(__file__).parent / "scripts" / "converted_notebook.py"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def test_a_converted_notebook_runs_once_on_the_ranks_of_two_nodes(tmp_path, loopback_only):
    """Rank 1 has a Unix socket to rank 0, and ranks 2 and 3 have a TCP connection."""
    node = shlex.join([*torchruns.TORCHRUN, "--nnodes=2", "--nproc-per-node=2"])
    both = f"{node} --node-rank=1 {SCRIPT} & {node} --node-rank=0 {SCRIPT} && wait $!"
    env = {"NBDDP_SECRET": "the same on both nodes", "GLOO_SOCKET_IFNAME": "lo"}
    printed = torchruns.finish(torchruns.start([*loopback_only, "sh", "-c", both], tmp_path, **env), tmp_path)
    assert sorted(each.name for each in tmp_path.glob("done-*")) == [f"done-{rank}" for rank in range(4)]
    assert printed.count("trained on rank") == 4 * 4, printed
    run = nbddp.load_run(tmp_path / "first")
    assert run.status == "finished" and len(run.metrics["loss"]) == 4 and run.output(3) == "trained on rank 3\n"
