"""A real Ray cluster on this machine that reaches nothing but loopback. Tests, examples and benchmarks share it.

By default a head node probes cloud metadata addresses, even with usage statistics off. So it needs a HOME that
says "local", and a network namespace with loopback alone: run through benchmarks/loopback-only.
"""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def has_loopback_alone():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


class LocalRay:
    """A head that takes no work, and two nodes. They cannot see into the folder `hidden`."""

    prelude = "new_cluster = lambda nodes: nbddp.RayCluster(nodes=nodes)\n"
    shared = "/tmp"

    def __init__(self, hidden=None):
        assert has_loopback_alone(), "run this through benchmarks/loopback-only"
        self._home = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp")  # short, for Ray's sockets
        pathlib.Path(self._home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.env = {**QUIET, "HOME": self._home.name, "RAY_TMPDIR": self._home.name}
        self.env["RAY_worker_niceness"] = "0"  # or other suites on this machine starve Ray's workers
        hide = (
            ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', str(hidden)] if hidden else []
        )
        self._process = subprocess.Popen(
            [*hide, sys.executable, os.path.abspath(__file__)],
            env={**os.environ, **self.env, "TMPDIR": self._home.name},
            cwd=self._home.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process = psutil.Process(self._process.pid)
        self.env["RAY_ADDRESS"] = self._ask("address")
        self.add_node(), self.add_node()

    def _ask(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return next(json.loads(line[1:]) for line in self._process.stdout if line.startswith("="))

    def processes(self):
        return self.process.children(recursive=True)

    def add_node(self, **resources):
        """Gives its id."""
        return self._ask("add", resources or {"num_cpus": 6})

    def kill_node(self, node_id):
        self._ask("kill", node_id)

    def close(self):
        started = self.process.children(recursive=True)
        self._process.communicate(timeout=60)
        _, left = psutil.wait_procs(started, 10)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._home.cleanup()


def serve():
    assert has_loopback_alone() and QUIET.items() <= os.environ.items()
    from ray.cluster_utils import Cluster

    small = {"object_store_memory": 500 << 20, "num_gpus": 0}
    cluster = Cluster(initialize_head=True, head_node_args={**small, "num_cpus": 0, "include_dashboard": False})
    try:
        for line in sys.stdin:
            match json.loads(line):
                case ["address"]:
                    answer = cluster.address
                case ["add", resources]:
                    answer = cluster.add_node(**{**small, **resources}).node_id
                case ["kill", node_id]:
                    (node,) = (each for each in cluster.worker_nodes if each.node_id == node_id)
                    answer = cluster.remove_node(node, allow_graceful=False)
            print(f"={json.dumps(answer)}", flush=True)
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    serve()
