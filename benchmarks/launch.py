"""A warm two-rank launch through one DDP step: nbddp beside accelerate's notebook_launcher and a bare fork."""

import sys

from kernel import Kernel, compare, verdict

COMMON = """
import os
os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
import torch, torch._dynamo, torch.distributed as dist
model = torch.nn.Linear(16, 16)

def step(net):
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    net(torch.ones(4, 16)).sum().backward()
    opt.step()
    assert dist.get_world_size() == 2 and isinstance(net, torch.nn.parallel.DistributedDataParallel)
"""

NBDDP = """
import nbddp
def train(): step(nbddp.prepare(model))
"""

ACCELERATE = """
from accelerate import Accelerator, notebook_launcher
def train(): step(Accelerator(cpu=True).prepare(model))
"""

# The floor: it forks the kernel itself, sends nothing and brings nothing back.
FORK = """
import ctypes, gc, socket
ctypes.CDLL(None).__nss_configure_lookup(b"hosts", b"files")  # as in nbddp, the store asks no DNS
gc.freeze()

def fork():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, children = listener.getsockname()[1], []
        for rank in range(2):
            if not (pid := os.fork()):
                try:
                    fd = listener.fileno() if rank == 0 else None
                    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=fd)
                    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
                    step(torch.nn.parallel.DistributedDataParallel(model))
                    dist.barrier()
                    os._exit(0)
                finally:
                    os._exit(1)
            children.append(pid)
    assert all(os.waitpid(pid, 0)[1] == 0 for pid in children)
"""


def main() -> bool:
    with Kernel(COMMON + NBDDP) as ours, Kernel(COMMON + ACCELERATE) as peer, Kernel(COMMON + FORK) as floor:
        contenders = {
            "nbddp": lambda: ours.run("run = nbddp.notebook_launch(train, nprocs=2)"),
            "accelerate": lambda: peer.run("notebook_launcher(train, num_processes=2)"),
            "bare fork": lambda: floor.run("fork()"),
        }
        medians = compare(contenders, rounds=30)
    print(f"{'nbddp / bare fork':<44}{medians['nbddp'] / medians['bare fork']:8.2f}")
    return verdict("nbddp / accelerate", medians["nbddp"] / medians["accelerate"], 0.5)


if __name__ == "__main__":
    sys.exit(not main())
