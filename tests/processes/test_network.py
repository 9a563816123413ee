"""Nothing listens beyond loopback, and nbddp's own channels have no address at all."""

import ipaddress
import os
import socket
import stat
import subprocess
import sys

import pytest
from kernels import wait_until


def test_only_torch_listens_and_only_on_loopback(trainer, tmp_path):
    @trainer.start
    def cell():
        def job():
            dist.destroy_process_group()
            dist.init_process_group("gloo", init_method="tcp://0.0.0.0:29500")
            train()
            group = dist.new_group([0, 1])  # noqa: F841
            print("all are listening", flush=True)
            while not os.path.exists("done"):
                time.sleep(0.02)

        launch(job)

    trainer.wait_for_output(cell, "all are listening")
    # A job without a folder opens its socket for watchers only once it has lasted a while.
    wait_until(lambda: any(each.laddr for each in trainer.process.net_connections("unix")))
    sockets = [each for process in trainer.descendants() for each in process.net_connections("all")]
    on_the_network = [each for each in sockets if each.family != socket.AF_UNIX]
    assert sum(each.status == "LISTEN" for each in on_the_network) >= 2  # gloo, in each rank
    for each in on_the_network:
        address = ipaddress.ip_address(each.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, each
    channels = [each for each in (*sockets, *trainer.process.net_connections("unix")) if each.family == socket.AF_UNIX]
    (for_watchers,) = {each.laddr for each in channels} - {""}
    assert stat.S_IMODE(os.stat(os.path.dirname(for_watchers)).st_mode) == 0o700
    (scratch,) = trainer.scratch_files()
    assert stat.S_IMODE((trainer.temp / scratch).stat().st_mode) == 0o700
    (tmp_path / "done").touch()
    assert trainer.finish(cell).error is None


@pytest.mark.slow
def test_a_launch_with_no_network_asks_no_name_server_and_the_job_still_can(loopback_only):
    script = """
import socket, nbddp

def look_up():
    try:
        socket.getnameinfo(("::ffff:127.0.0.1", 1), socket.NI_NAMEREQD)
    except socket.gaierror as error:
        return error.errno

run = nbddp.notebook_launch(look_up, nprocs=2, devices="cpu")
assert run.output(0) == run.output(1) == "" and run.rank_values == [look_up()] * 2
"""
    subprocess.run([*loopback_only, sys.executable, "-c", script], check=True, timeout=120)
