"""Bad input is refused before any rank starts, with a message that says what to do."""

import pytest

from nbddp._kernel import options


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("job, nprocs=0", "ValueError", "at least 1"),
        ("job, nprocs='four'", "TypeError", "nprocs=4"),
        ("job, nprocs=2.0", "TypeError", "whole number"),
        ("job, nprocs=True", "TypeError", "whole number"),
        ("job, num_processes=2", "TypeError", "Did you mean nprocs?"),
        ("job, nproc=2", "TypeError", "Did you mean nprocs?"),
        ("job, use_port='29500'", "TypeError", "leave it out"),
        ("job, epochs=2", "TypeError", "kwargs={'epochs': ...}"),
        ("job, devices=[99]", "ValueError", "index 99"),
        ("job, devices=[-1]", "ValueError", "index -1"),
        ("job, devices='cuda'", "TypeError", "[0, 1]"),
        ("job, devices=[]", "ValueError", "empty"),
        ("job, devices='cpu', backend='nccl'", "ValueError", 'backend="gloo"'),
        ("job, backend='glue'", "ValueError", "no backend 'glue'"),
        ("job, timeout=-1", "ValueError", "above 0"),
        ("job, timeout='1h'", "TypeError", "seconds"),
        ("job, seed=-1", "ValueError", "from 0"),
        ("job, seed='a'", "TypeError", "seed=0"),
        ("job, env={'RANK': 3}", "ValueError", "nbddp sets RANK"),
        ("job, env={'A': None}", "TypeError", "text or numbers"),
        ("job, in_place='no'", "TypeError", "True or False"),
        ("job, display='fancy'", "ValueError", "'widget'"),
        ("None", "TypeError", "not its result"),
        ("nn.Linear(1, 1)", "TypeError", "not its result"),
        ("job, 4", "TypeError", "args=(4,)"),
        ("job, (1, 2)", "TypeError", "do not fit job(epochs)"),
        ("job, kwargs={'epoch': 1}", "TypeError", "'epoch'"),
        ("lambda rank: job()", "TypeError", "nbddp.spawn"),
        ("lambda: (yield)", "TypeError", "yield"),
        ("lambda: job(cfg)", "TypeError", "<lambda> -> cfg.db -> sqlite3.Connection"),
        ("job, (cfg,)", "TypeError", "job -> epochs.db -> sqlite3.Connection"),
        ("indirect", "TypeError", "indirect -> helper -> tools['locks'][1] -> _thread.lock"),
        ("job, (model,)", "TypeError", "job -> epochs.0.log -> _io.TextIOWrapper"),
        ("job, (Uses(),)", "TypeError", "job -> epochs -> Uses.method -> cfg.db -> sqlite3.Connection"),
        ("job, ((n for n in [1]),)", "TypeError", "turn it into a list"),
        ("job, (multiprocessing.Pipe(),)", "TypeError", "epochs[0] -> multiprocessing.connection.Connection"),
        ("job, (deep,)", "ValueError", "nested too deeply"),
    ],
)
def test_refused_before_any_rank_runs(nb, tmp_path, call, error, words):
    @nb.run
    def _():
        global Uses, deep, earlier, indirect, multiprocessing
        import functools
        import multiprocessing
        import sqlite3
        import threading
        import types

        cfg = types.SimpleNamespace(db=sqlite3.connect(":memory:"))
        tools = {"locks": [None, threading.Lock()]}
        model = nn.Sequential(nn.Linear(1, 1))
        model[0].log = open(os.devnull)
        deep = functools.reduce(lambda inner, _: [inner], range(20_000 if sys.version_info < (3, 14) else 200_000), [])

        def job(epochs=1):
            open("ran", "w").close()

        def helper():
            return tools

        def indirect():
            job(helper)

        class Uses:
            def method(self):
                return cfg

        earlier = nbddp.last_run()

    cell = nb.fail(f"nbddp.notebook_launch({call})", error)
    assert words in cell.error["evalue"]
    assert "nbddp/" not in cell.traceback
    assert nb.value("nbddp.last_run() is earlier") and not (tmp_path / "ran").exists()


def test_a_launch_inside_a_rank(nb):
    cell = nb.fail("launch(lambda: nbddp.notebook_launch(print))", "RuntimeError")
    assert "inside a rank" in cell.error["evalue"] and "directly" in cell.error["evalue"]


class TestWithFourGpusReported:
    """The count is all that these choices depend on. test_cuda_build.py has it come from a driver."""

    @pytest.fixture(autouse=True)
    def four_gpus(self, monkeypatch):
        monkeypatch.setattr(options.visible, "devices", lambda: ["4", "5", "6", "7"])
        monkeypatch.setattr(options.dist, "is_backend_available", lambda _: True)

    def test_defaults(self):
        chosen = options.resolve()
        assert (chosen.nprocs, chosen.gpus, chosen.backend) == (4, (0, 1, 2, 3), "nccl")
        assert options.resolve(2).where == "2 ranks on GPUs 0, 1"
        assert options.resolve(devices=[3, 3]).backend == options.resolve(devices="cpu").backend == "gloo"

    def test_more_ranks_than_gpus_gives_both_counts_and_the_ways_out(self):
        with pytest.raises(ValueError, match=r'6 GPUs, but only 4 .* nprocs=4.*"cpu".*\[0, 1, 2, 3, 0, 1\]'):
            options.resolve(6)

    def test_other_visible_gpus_are_other_options(self, monkeypatch):
        before = options.resolve(2)
        monkeypatch.setattr(options.visible, "devices", lambda: ["6", "7"])
        assert (before.gpu_names, options.resolve(2).gpu_names) == (("4", "5"), ("6", "7"))

    def test_devices_must_fit(self):
        with pytest.raises(ValueError, match="from 0 to 3"):
            options.resolve(devices=[4])
        with pytest.raises(ValueError, match="does not match"):
            options.resolve(3, [0, 1])
        with pytest.raises(ValueError, match="two ranks on one GPU"):
            options.resolve(devices=[0, 0], backend="nccl")


@pytest.mark.slow
def test_what_the_machine_cannot_hold_is_refused_and_the_kernel_lives(nb):
    @nb.run
    def _():
        global deep, huge
        import mmap

        from nbddp._transfer.memory import free_memory

        size = int(free_memory.free()) + (1 << 30)
        huge = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | 0x4000), "u1")  # MAP_NORESERVE
        deep = []
        for _ in range(200_000):
            deep = [deep]
        sys.setrecursionlimit(10**6)

    for name, error, words in (("huge", "MemoryError", "GiB are free"), ("deep", "ValueError", "too deeply")):
        for way in (f"launch(len, {name})", f"%%ddp 2 --devices cpu\nlen({name})"):
            assert words in nb.fail(way, error).error["evalue"] and not nb.ranks()
    assert "too many" in nb.fail("launch(print, nprocs=10_000)", "ValueError").error["evalue"]
    nb.run("sys.setrecursionlimit(3000)\ndel huge, deep\nlaunch(print)")


@pytest.mark.parametrize(
    "files", ["memory.max memory.current", "memory/memory.limit_in_bytes memory/memory.usage_in_bytes"]
)
def test_free_memory_is_within_the_cgroups_limit(tmp_path, monkeypatch, files):
    from nbddp._transfer.memory import free_memory

    limit, used = (tmp_path / name for name in files.split())
    limit.parent.mkdir(exist_ok=True)
    limit.write_text("1000\n"), used.write_text("700\n")
    (limit.parent / "memory.stat").write_text("shmem 500\ninactive_file 50\ntotal_inactive_file 50\n")
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    assert free_memory.free() == 350


def test_another_launchers_name_points_to_ours(nb):
    assert "Did you mean notebook_launch?" in nb.fail("nbddp.notebook_launcher", "AttributeError").error["evalue"]
