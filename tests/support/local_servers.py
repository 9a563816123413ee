"""A real Slurm and two real OpenSSH servers, for a process that `servers/start-slurm` or `servers/start-sshd` runs."""

import contextlib
import os
import pathlib
import subprocess
import sys

import psutil


def _below(name):
    """All that the servers of this name have started. The namespace has no other's processes."""
    found = {}
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.info["name"].startswith(name):
                found.update(dict.fromkeys(process.children(recursive=True)))
    return list(found)


def on_node(name, processes):
    """Those of the processes that see this host name."""
    wanted, found = name.encode(), []
    for process in processes:
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["nsenter", f"--uts=/proc/{process.pid}/ns/uts", "hostname"]
            found += [process] if subprocess.check_output(command, stderr=subprocess.DEVNULL).strip() == wanted else []
    return found


class LocalSlurm:
    """Three nodes with two GPUs each that only Slurm believes in. They share `/run` with the login host."""

    prelude = "new_cluster = lambda nodes, **more: nbddp.SlurmCluster(nodes=nodes, **{'cpus': 1, **more})\n"
    shared = "/run"

    def __init__(self):
        assert os.uname().nodename == "login", "run this through tests/support/servers/start-slurm"
        os.makedirs("/run/home", exist_ok=True)
        self.env = {"HOME": "/run/home"}

    def processes(self):
        return _below("slurmstepd")

    def run(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout.strip()

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def close(self):
        pass


class LocalSsh:
    """Two hosts that see neither nbddp nor the tests' folders."""

    prelude = (
        "def new_cluster(nodes, **more):\n"
        "    return nbddp.SSHCluster(['host1', 'host2'][:nodes], **{'python': sys.executable, **more})\n"
    )
    shared = "/run"

    def __init__(self):
        assert os.uname().nodename == "laptop", "run this through tests/support/servers/start-sshd"
        self.env, self.python = {}, sys.executable
        self.keys = pathlib.Path(os.environ["HOSTS"])
        settings = self.home("host1") / ".ssh"  # so that a detached run there reaches the second host
        settings.mkdir(0o700, exist_ok=True)
        (settings / "config").write_text("IdentityFile ~/.ssh/key\n")
        (settings / "key").write_bytes((self.keys / "key").read_bytes())
        for path in (settings, *settings.iterdir()):
            os.chown(path, 2000, 2000)
            path.chmod(0o700)

    def home(self, host):
        return self.keys / host / "home/tester"

    def processes(self):
        """Also those that have left their session, as a detached run's have."""
        return [each for each in psutil.process_iter(["uids"]) if each.info["uids"] and each.info["uids"].real == 2000]

    def close(self):
        pass
