"""What a second user id can do with the sockets, locks and temporary files of a run."""

import os
import pathlib
import subprocess
import tempfile

import other_user
import pytest

from nbddp._devices import claims
from nbddp._security import private_folders, user_secret

pytestmark = other_user.needs_root


@pytest.fixture
def public():
    """A folder like /tmp."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield pathlib.Path(folder)


@pytest.mark.slow
def test_another_user_reaches_only_gloos_ports(new_kernel, public):
    nb = new_kernel({"TMPDIR": str(public), "NBDDP_RUNTIME_DIR": str(public / "runtime")})

    @nb.start
    def cell():
        os.umask(0)

        def job():
            port = int(os.environ["MASTER_PORT"])
            dist.TCPStore(os.environ["MASTER_ADDR"], port).set("own", "value")
            nbddp.save({"step": 1})
            for _ in nbddp.loader(torch.arange(8.0), batch_size=2, num_workers=2):
                print(f"port {port} is ready", flush=True)
                while not os.path.exists("done"):
                    time.sleep(0.02)

        launch(job, run_dir="run")

    nb.wait_for_output(cell, "is ready")
    ranks = [each for server in nb.fork_servers() for each in server.children() if each.name() != "nbddp-spare"]
    listening = [[each for each in rank.net_connections("tcp") if each.status == "LISTEN"] for rank in ranks]
    assert list(map(len, listening)) == [1, 1]  # gloo's
    processes = [nb.process, *nb.descendants(spares=True)]
    named = {each.laddr for process in processes for each in process.net_connections("unix") if each.laddr}
    assert named and all(path.startswith(str(public)) for path in named)  # none is abstract

    ours = [path for top in public.glob("*") if not top.name.startswith("torchinductor") for path in top.rglob("*")]
    assert {".store", ".sock", ".json"} <= {path.suffix for path in ours}
    descriptors = [f"/proc/{each.pid}/fd/{fd}" for each in processes for fd in os.listdir(f"/proc/{each.pid}/fd")]
    master_port = int(cell.stdout.split()[1])
    reached = other_user.evaluate(f"""
        result = [path for path in {[*map(str, ours), *descriptors]} if os.path.lexists(path)]
        result += [path for path in {sorted({str(path.parent) for path in ours})} if os.access(path, os.W_OK)]
        result += ["MASTER_PORT"] if socket.socket().connect_ex(("127.0.0.1", {master_port})) == 0 else []
        result += [path for path in [{str(public)!r}] if os.access(path, os.W_OK)]
    """)
    assert reached == [str(public)]  # which shows that the other user got as far as the run's own folders
    (pathlib.Path(nb.process.cwd()) / "done").touch()
    assert nb.finish(cell).error is None


@pytest.mark.parametrize("planted", ["os.mkdir(path, 0o777)", "os.symlink(os.path.dirname(path), path)"])
def test_a_folder_that_another_user_made_first_is_not_used(public, monkeypatch, planted):
    runtime, home = public / "runtime", public / ".config" / "nbddp"
    other_user.evaluate(f"""
        os.mkdir({str(home.parent)!r})
        for path in {[str(runtime), str(home)]}:
            {planted}
            with open(os.path.join(path, "secret"), "w") as file:
                result = file.write("known")
    """)
    monkeypatch.setenv("NBDDP_RUNTIME_DIR", str(runtime))
    monkeypatch.setenv("HOME", str(public))
    with pytest.raises(PermissionError, match="only you can enter"):
        private_folders.runtime()
    assert user_secret.get.__wrapped__() != b"known"


def test_another_user_cannot_read_the_secret(public, monkeypatch):
    monkeypatch.setenv("HOME", str(public))
    secret, path = user_secret.get.__wrapped__(), public / ".config" / "nbddp" / "secret"
    assert len(secret) == 64 and path.read_bytes().strip() == secret == user_secret.get.__wrapped__()
    assert other_user.evaluate(f"result = os.access({str(path)!r}, os.R_OK)") is False


def test_another_users_claim_on_a_gpu_counts(public, monkeypatch):
    monkeypatch.setattr(claims, "_FOLDER", str(public))
    assert claims.Claim().take("GPU-0")
    code = f"fcntl.flock(file := open('{public}/nbddp-GPU-0.lock'), fcntl.LOCK_EX); print(flush=True); sys.stdin.read()"
    with subprocess.Popen(other_user.command(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() and not claims.Claim().take("GPU-0")
    assert claims.Claim().take("GPU-0")


@pytest.mark.parametrize("planted", ["os.symlink(path + '.target', path)", "socket.socket(socket.AF_UNIX).bind(path)"])
def test_a_lock_that_another_user_spoiled_still_keeps_ones_own_runs_apart(public, monkeypatch, planted):
    monkeypatch.setattr(claims, "_FOLDER", str(public))
    monkeypatch.setenv("NBDDP_RUNTIME_DIR", str(public / "runtime"))
    other_user.evaluate(f"path = result = '{public}/nbddp-GPU-0.lock'\n{planted}")
    first = claims.Claim()
    assert first.take("GPU-0") and not claims.Claim().take("GPU-0")
    assert not list(public.glob("*.target"))
