"""NBDDP_LOG tells each process's story."""

import collections
import logging
import re
import sys

import pytest

from nbddp._compat import debug_log


def stories(path):
    found = collections.defaultdict(str)
    for role, pid, text in re.findall(r"^[\d-]+ [\d:,]+ (.+?) \[(\d+)\] (.*)", path.read_text(), re.MULTILINE):
        found[role, int(pid)] += text + "\n"
    return found


def in_order(story, *parts):
    return re.search(".*".join(map(re.escape, parts)), story, re.DOTALL)


@pytest.mark.slow
def test_the_kernel_the_fork_server_and_each_rank_write_to_one_file(nb):
    log = nb.folder / "story.log"
    nb.run("%env NBDDP_LOG=story.log\ndef job(): return os.getpid()")
    try:
        launched = nb.run("pids = launch(job).rank_values")
        pids, (server,) = nb.value("pids"), nb.fork_servers()
        nb.fail("os.mkdir('sub'); os.chdir('sub'); launch(lambda: 1 / (1 - nbddp.rank()))", "ZeroDivisionError")
        told = stories(log)
        nb.run("%env NBDDP_LOG=no/such/folder")
        assert "NBDDP_LOG must name a file" in nb.fail("launch(job)", "OSError").error["evalue"]
    finally:
        nb.run("del os.environ['NBDDP_LOG']")
    assert launched.stdout == launched.stderr == ""
    kernel = told["kernel", nb.process.pid]
    assert in_order(kernel, "starting 2 ranks on the CPU for job", "to rank 1: Call", "from rank 1: Returned"), kernel
    assert in_order(kernel, "job: finished", "from rank 1: Raised", "failed. rank 1 raised ZeroDivisionError"), kernel
    for rank, pid in enumerate(pids):
        assert in_order(told["fork server", server.pid], "warm", f"rank {rank} is process {pid}"), told
        assert in_order(told[f"rank {rank}", pid], "joining 2 ranks over gloo", "group is up", "told: Exit"), told
    nb.run("launch(job)")
    size = log.stat().st_size  # the fork server that had the variable has ended by now
    nb.run("launch(job)")
    assert log.stat().st_size == size


def test_a_line_from_another_thread_during_a_switch_stays_out_of_the_root_logger(tmp_path, monkeypatch):
    def at_each_line(frame, *_):
        if frame.f_code.co_filename != debug_log.__file__:
            return None
        debug_log.log.debug("meanwhile")
        return at_each_line

    leaked, root, usual = [], logging.Handler(), sys.gettrace()
    root.emit = leaked.append
    monkeypatch.setattr(logging.root, "handlers", [root])
    sys.settrace(at_each_line)
    try:
        for name in (tmp_path / "first.log", tmp_path / "second.log", ""):
            monkeypatch.setenv(debug_log.VARIABLE, str(name))
            debug_log.switch("rank 0")
    finally:
        sys.settrace(usual)
    assert leaked == [] and "meanwhile" in (tmp_path / "second.log").read_text()
    assert debug_log.log.propagate and not debug_log.log.handlers
