"""No pickle from another rank is loaded before its signature is checked."""

import collections
import fractions
import io
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from multiprocessing import AuthenticationError

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nbddp._rank.distributed.network_store import NetworkStore, StoreServer
from nbddp._security import signing, user_secret


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class InsideAStorage(MakesAFolder):
    def __reduce__(self):
        torch.save(MakesAFolder(self.path), file := io.BytesIO(), _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (file.getvalue(),)


@pytest.fixture
def signed_by_a_stranger(monkeypatch):
    monkeypatch.setattr(user_secret, "get", lambda: b"this user's")

    def sign(obj):
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(signing, "_launch_secret", b"another")
            return signing.dumps(obj)

    return sign


@pytest.mark.parametrize("kind", [MakesAFolder, InsideAStorage])
@pytest.mark.parametrize("launch_secret", [b"this run's", None])
def test_a_strangers_pickle_runs_no_code(signed_by_a_stranger, monkeypatch, tmp_path, kind, launch_secret):
    monkeypatch.setattr(signing, "_launch_secret", launch_secret)
    with pytest.raises(PermissionError, match="from rank 1 is not signed"):
        signing.loads(signed_by_a_stranger(kind(tmp_path / "made")), "rank 1")
    assert not (tmp_path / "made").exists()
    signing.loads(signing.dumps(MakesAFolder(tmp_path / "made")), "rank 1")
    assert (tmp_path / "made").exists()


def test_a_changed_byte_is_noticed(monkeypatch):
    monkeypatch.setattr(signing, "_launch_secret", b"this run's")
    signed = signing.dumps(fractions.Fraction(1, 3))
    assert signing.loads(signed, "rank 1") == fractions.Fraction(1, 3)
    for at in range(len(signed)):
        with pytest.raises(PermissionError):
            signing.loads(signed[:at] + bytes([signed[at] ^ 1]) + signed[at + 1 :], "rank 1")


def test_nodes_with_no_secret_in_common_still_exchange_plain_data(signed_by_a_stranger):
    tensors = [torch.arange(6).view(2, 3).T, torch.ones(2, dtype=torch.bfloat16), torch.nn.Parameter(torch.ones(1))]
    arrays = [np.arange(6.0).reshape(2, 3).T, np.float32(0.5), np.array(["a", "bc"]), np.array(3)]
    rest = [collections.Counter("aab"), {1, 2}, b"x", 1j, None, torch.float16, torch.Size([2])]
    loaded = signing.loads(signed_by_a_stranger((tensors, arrays, rest)), "rank 1")
    torch.testing.assert_close(loaded[0], tensors, rtol=0, atol=0)
    assert list(map(repr, loaded[1])) == list(map(repr, arrays)) and loaded[2] == rest
    with pytest.raises(PermissionError, match=r"fractions\.Fraction.*NBDDP_SECRET"):
        signing.loads(signed_by_a_stranger(fractions.Fraction(1, 3)), "rank 1")


def test_the_helpers_refuse_a_rank_that_has_not_the_secret(nb):
    @nb.run
    def cell():
        def job():
            refused = []
            if nbddp.rank() == 1:
                sys.modules["nbddp._security.signing"].use(b"another")
            for call in (nbddp.gather, nbddp.broadcast, lambda _: nbddp.save({})):
                try:
                    call(0)
                except PermissionError:
                    refused.append(True)
                else:
                    refused.append(False)
            return refused

        assert launch(job).rank_values == [[True, False, True], [True, True, True]]


@pytest.mark.anywhere
def test_code_that_opens_the_store_on_master_port_keeps_working(nb):
    @nb.run
    def cell():
        from torch.distributed import TCPStore

        def job():
            rank, host, port = nbddp.rank(), os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            store = TCPStore(host, port, 2, is_master=rank == 0)
            store.set(f"from {rank}", str(rank))
            again, *_ = next(dist.rendezvous("env://"))
            group = dist.ProcessGroupGloo(dist.PrefixStore("own", again), rank, 2)
            group.allreduce([total := torch.ones(1)]).wait()
            return again.get(f"from {1 - rank}"), total.item(), store.port == port

        assert launch(job).rank_values == [(b"1", 2, True), (b"0", 2, True)]


@pytest.mark.slow
def test_torchs_own_store_still_serves_other_ports_and_programs_that_ranks_start(loopback_only, tmp_path):
    script = """
import subprocess, sys, nbddp

CHILD = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier(); print(dist.get_rank())"
run = nbddp.notebook_launch(lambda: subprocess.check_output([sys.executable, "-c", CHILD]), nprocs=2, devices="cpu")
assert [each.split()[-1] for each in run.rank_values] == [b"0", b"1"]

import torch.distributed as dist
run = nbddp.notebook_launch(lambda: type(dist.TCPStore("127.0.0.1", 0, is_master=True)), nprocs=1, devices="cpu")
assert run.value is dist.TCPStore
"""
    subprocess.run([*loopback_only, sys.executable, "-c", script], check=True, timeout=150, cwd=tmp_path)


@pytest.fixture
def served(monkeypatch):
    """The address of a store, as rank 0 of several nodes serves it."""
    monkeypatch.setattr(signing, "_launch_secret", b"secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        StoreServer(listener, b"secret")
        yield listener.getsockname()
        listener.shutdown(socket.SHUT_RDWR)


def test_the_store_of_several_nodes_serves_only_who_has_the_secret(served):
    with socket.create_connection(served, 30), socket.create_connection(served, 30) as babbler:  # the first is silent
        babbler.sendall(b"\0\0\0\4what")
        while babbler.recv(1024):
            pass
        with pytest.raises(AuthenticationError):
            NetworkStore(served, b"a guess", "groups").set("key", "forged")
        assert NetworkStore(served, b"secret", "groups").num_keys() == 0


def test_torch_can_use_the_store_of_several_nodes(served):
    first, second, apart = (NetworkStore(served, b"secret", name) for name in ("groups", "groups", "other"))
    one, other = dist.PrefixStore("p", first), dist.PrefixStore("p", second)  # so that C++ makes the calls
    setter = threading.Timer(0, one.set, ["late", b"\0\xff"])
    setter.start()
    assert other.get("late") == b"\0\xff" and apart.num_keys() == 0
    setter.join()
    assert (one.add("n", 2), other.add("n", 3)) == (2, 5)
    assert (one.compare_set("c", "", "a"), other.compare_set("c", "x", "b")) == (b"a", b"a")
    one.append("c", "z")
    one.multi_set(["d"], ["e"])
    assert other.multi_get(["c", "d"]) == [b"az", b"e"] and other.num_keys() == 4
    assert one.delete_key("c") and not other.check(["c"]) and other.check(["d"])
    other.set_timeout(timedelta(milliseconds=10))
    with pytest.raises(dist.DistStoreError):
        other.get("never")
