"""save, restore and the run folder."""

import json
import pathlib
import shutil
import subprocess
import sys
import textwrap

import pytest
from cell_code import cell_text
from kernels import PRELUDE, ROOT, TRAINING
from resumable import JOB


@cell_text
def SAVING():
    global content, json, pathlib, refused, saving

    def saving(scores=(3, 1, float("nan"), 2)):
        net, improved = nbddp.prepare(model), []
        for step in range(nbddp.restore({"model": net, "opt": opt, "step": 0})["step"], len(scores)):
            fit(net, opt, 1, step)
            print("step", step, "on", nbddp.rank())
            state = {"model": net, "opt": opt, "step": step + 1, "note": [np.float32(2), {"a": torch.ones(1)}]}
            improved.append(nbddp.save(state, score=scores[step] + nbddp.rank(), mode="min"))
        return improved

    def content(folder):
        return {path: path.read_bytes() for path in pathlib.Path(folder).rglob("[!.]*") if path.is_file()}

    def refused(folder, words, **options):
        before = content(folder)
        with pytest.raises((OSError, ValueError, RuntimeError), match=words):
            launch(saving, run_dir=folder, **options)
        assert content(folder) == before

    import json
    import pathlib


@pytest.fixture
def saver(trainer):
    trainer.run(SAVING)
    return trainer


@pytest.mark.anywhere
def test_last_best_and_the_folder(saver):
    @saver.run
    def cell():
        run = launch(saving, run_dir="runs/a", env={"TOKEN": "secret"})
        assert run.rank_values == [[True, True, False, False]] * 2 and run.checkpoints.best_score == 1.5
        last, best = (torch.load(path, weights_only=True) for path in (run.checkpoints.last, run.checkpoints.best))
        assert (last["step"], best["step"]) == (4, 2) and same(last["model"], snapshot(model)) and last["note"][0] == 2
        assert not any(b"secret" in each for each in content("runs").values())

        stored = nbddp.load_run("runs/a")
        assert (stored.status, stored.seed, stored.metrics) == ("finished", run.seed, run.metrics)
        assert stored.output(1) == run.output(1) != "" and same(stored.weights, run.weights)
        assert stored.checkpoints == run.checkpoints

        def take_best():
            return nbddp.restore({"model": model, "step": 0, "new": 7}, which="best")

        again = launch(take_best, run_dir="runs/a", resume=True)
        assert (again.value["step"], again.value["new"], again.seed) == (2, 7, run.seed)
        assert same(best["model"], snapshot(model)) and again.metrics == run.metrics

    assert len(cell.notes) == 1 and "has no new" in cell.notes[0]


def test_nothing_is_on_disk_until_save_is_called(saver):
    saver.run("assert launch(train).checkpoints.last is None and os.listdir() == []")
    (note,) = saver.run("run = launch(saving)").notes
    saver.run(f"""
        (folder,) = pathlib.Path("nbddp-runs").iterdir()
        assert str(folder) in {note!r} and nbddp.load_run(folder).metrics == run.metrics
        assert nbddp.load_run(folder).output() == run.output()
    """)


def test_what_is_refused_loses_nothing(saver):
    @saver.run
    def _():
        os.mkdir("mine"), pathlib.Path("mine/notes.txt").write_text("notes")
        for options in ({}, dict(overwrite=True), dict(resume=True)):
            refused("mine", "holds other files .notes.txt", **options)
        assert os.listdir("mine") == ["notes.txt"]

        last = launch(saving, run_dir="a").checkpoints.last
        refused("a", "already holds a run")
        refused("a", "Choose one", resume=True, overwrite=True)
        refused("a", "in run_dir itself", resume="a", overwrite=True)
        refused("a", "no checkpoint at", resume="missing", overwrite=True)
        with pytest.raises(TypeError, match="Cannot send"):
            launch(print, (each for each in ()), run_dir="a", overwrite=True)

        whole = last.read_bytes()
        for damaged in (whole[: len(whole) // 2], b"", whole[:200] + b"xx" + whole[202:]):
            last.write_bytes(damaged)
            refused("a", "truncated or damaged.*best.pt", resume=True)
        assert launch(saving, run_dir="b", resume="a/checkpoints/best.pt").value == [False, False]
        assert nbddp.load_run("b").metrics.steps("loss") == [0, 1, 2, 3]
        assert nbddp.last_run().checkpoints.best_score == 1.5

        info = json.loads(pathlib.Path("b/run.json").read_text())
        pathlib.Path("b/run.json").write_text(json.dumps({**info, "nbddp_format": 2}))
        refused("b", "format version 2.*Upgrade", resume=True), refused("b", "format version 2", overwrite=True)
        with pytest.raises(ValueError, match="format version 2"):
            nbddp.load_run("b")

        pathlib.Path("a/checkpoints/mine.pt").write_text("mine")
        assert launch(train, run_dir="a", overwrite=True).metrics == nbddp.load_run("a").metrics
        assert os.listdir("a/checkpoints") == ["mine.pt"]


@pytest.mark.slow
def test_a_folder_in_use_by_this_kernel_or_another(saver):
    saver.run("run = launch(train, 10**9, run_dir='a', background=True)")

    @saver.run
    def _():
        assert nbddp.load_run("a").status == "running"
        with pytest.raises(RuntimeError, match="Another run is using"):
            launch(train, run_dir="a", overwrite=True)

    script = "import nbddp; print(nbddp.load_run('a').status); nbddp.notebook_launch(print, run_dir='a', resume=True)"
    other = subprocess.run([sys.executable, "-c", script], cwd=saver.folder, capture_output=True, text=True, timeout=60)
    assert other.stdout == "running\n" and "Another run is using" in other.stderr
    saver.run("assert run.stop().metrics == nbddp.load_run('a').metrics and nbddp.load_run('a').status == 'stopped'")


@pytest.mark.parametrize("then", ["train()", "pass", "nbddp.gather(1)"])
@pytest.mark.anywhere
@pytest.mark.slow
def test_saving_on_some_ranks_only_is_an_error(saver, then):
    saver.run(f"def job():\n    train()\n    if nbddp.is_main(): nbddp.save({{'model': model}})\n    {then}")
    for way in ("launch(job)", "%%ddp 2 --devices cpu\njob()"):
        assert "rank 0 called nbddp.save, and rank 1 did not" in saver.fail(way, "WorkerError").error["evalue"]
    saver.run("%%ddp\nsaving()")


def test_bad_calls(saver):
    @saver.run
    def _():
        def job(modes=("min", "max")):
            for error, words, call in [
                (ValueError, "needs mode", lambda: nbddp.save({}, score=1)),
                (TypeError, "one number", lambda: nbddp.save({}, score=torch.ones(2), mode="min")),
                (TypeError, "dict by name", lambda: nbddp.save(model)),
                (TypeError, r"cfg\['path'\] is a PosixPath", lambda: nbddp.save({"cfg": {"path": pathlib.Path()}})),
                (FileNotFoundError, "no best", lambda: nbddp.restore({}, which="best")),
                (ValueError, "mode='min'", lambda: [nbddp.save({"m": model}, score=1, mode=m) for m in modes]),
                (KeyError, "no 'opt'", lambda: nbddp.restore({"m": model, "opt": opt})),
                (ValueError, "does not fit", lambda: nbddp.restore({"m": nn.Linear(1, 1)})),
                (RuntimeError, "same call", lambda: nbddp.save({str(nbddp.rank()): 1})),
            ]:
                with pytest.raises(error, match=words):
                    call()

        launch(job, run_dir="a")
        for options in (dict(resume=True), dict(run_dir=3), dict(max_restarts=-1), dict(run_dir="b", overwrite="yes")):
            with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
                launch(job, **options)


def test_a_resume_that_forgets_restore_keeps_the_old_checkpoint(saver):
    saver.run("launch(saving, run_dir='a')")
    (note,) = saver.run("launch(nbddp.save, {'step': 0}, run_dir='a', resume=True);").notes
    assert "nbddp.restore" in note and saver.value("torch.load('a/checkpoints/before-resume.pt')['step']") == 4


def test_resuming_on_another_rank_count_goes_on_at_the_same_sample(nb):
    @nb.run
    def cell():
        def job(stop):
            batches, seen = nbddp.loader(range(48), 2, shuffle=True), []
            nbddp.restore({})
            for at, batch in enumerate(batches, 1):
                seen += batch.tolist()
                nbddp.log(x=1)
                if at == stop:
                    nbddp.save({})
                    break
            return seen, torch.rand(1).item()

        first, second = launch(job, 3, nprocs=4, run_dir="a"), launch(job, 0, nprocs=3, run_dir="a", resume=True)
        assert sorted(sum((seen for seen, _ in first.rank_values + second.rank_values), [])) == list(range(48))
        assert len({draw for _, draw in second.rank_values}) == 3 and second.metrics.steps("x") == list(range(7))

    assert len(cell.notes) == 1 and "random streams differ" in cell.notes[0]


@pytest.mark.slow
def test_alone_in_the_kernel(new_kernel):
    kernel = new_kernel(prelude=PRELUDE + TRAINING)
    kernel.run(JOB)

    @kernel.run
    def cell():
        os.environ["NBDDP_RUN_DIR"] = "whole"
        job(2, workers=1)  # noqa: F821
        os.environ["NBDDP_RUN_DIR"] = "broken"
        with pytest.raises(ZeroDivisionError):
            job(2, workers=1, hook=lambda step: 1 / (step - 27))  # noqa: F821
        job(2, workers=1)  # noqa: F821
        equal(nbddp.load_run("broken"), nbddp.load_run("whole"))  # noqa: F821

        del os.environ["NBDDP_RUN_DIR"]
        assert nbddp.restore({"a": 0}) == {"a": 0} and nbddp.save({"a": 1}) is False
        assert nbddp.restore({"a": 0}) == {"a": 1}

    assert any("Saving to nbddp-runs/" in note for note in cell.notes)


@pytest.mark.slow
def test_under_torchrun(nb, tmp_path, loopback_only):
    runs = """
    for os.environ["NBDDP_RUN_DIR"], death in (each.split(":") for each in sys.argv[1:]):
        random.seed(0), np.random.seed(0), job(2, workers=0, hook=lambda step: step == int(death) and os._exit(1))
    """
    (tmp_path / "train.py").write_text(f"{PRELUDE}{TRAINING}{textwrap.dedent(JOB + runs)}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    for status, *folders in ((1, "whole:0", "broken:9"), (0, "broken:0")):
        command = [*loopback_only, "env", "CUDA_VISIBLE_DEVICES=", *torchrun, "train.py", *folders]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
        assert done.returncode == status and (tmp_path / "broken/checkpoints/last.pt").exists(), done.stderr.decode()
    nb.run(f"{TRAINING}{textwrap.dedent(JOB)}\nequal(nbddp.load_run('broken'), nbddp.load_run('whole'))")


def in_a_small_tmpfs(tmp_path, mount_point, size, script):
    mount = f'mount -t tmpfs -o size={size} tmpfs {mount_point} && exec "$@"'
    prefix = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], cwd=tmp_path, capture_output=True, timeout=30).returncode:
        pytest.skip("no file system can be mounted here")
    (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
    done = subprocess.run(
        [*prefix, sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=150
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    script = """
        model = nn.Linear(1000, 300)

        def job():
            opt = torch.optim.SGD(model.parameters())
            for step in range(nbddp.restore({"model": model, "step": 0})["step"], 3):
                opt.step(), nbddp.save({"model": model, "step": step + 1})

        with pytest.raises(OSError, match="disk is full.*intact"):
            launch(job, run_dir="disk/a")
        assert nbddp.last_run().weights and os.listdir("disk/a/checkpoints") == ["last.pt"]
        assert torch.load("disk/a/checkpoints/last.pt")["step"] == 1 and nbddp.load_run("disk/a").status == "failed"
        os.environ["NBDDP_RUN_DIR"] = "disk/a"
        with pytest.raises(OSError, match="disk is full.*intact"):
            job()
        assert launch(lambda: print("x" * 10**6, file=sys.stdout), run_dir="disk/b").status == "finished"
    """
    assert "The run goes on" in in_a_small_tmpfs(tmp_path, "disk", "2m", script)


@pytest.mark.slow
def test_loader_workers_with_a_small_dev_shm_and_few_descriptors(tmp_path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))

        class Images(torch.utils.data.Dataset):
            def __init__(self, count, size): self.count, self.size = count, size
            def __len__(self): return self.count
            def __getitem__(self, at): return {"image": torch.full([self.size], at), "nothing": torch.ones(0), "at": at}

        def job():
            for make in (nbddp.loader, torch.utils.data.DataLoader):
                for dataset, batch in ((Images(16, 3 << 20), 4), (Images(400, 1 << 16), 1)):
                    kept = list(make(dataset, batch, num_workers=2))
                    assert len(kept) > 1 and all(torch.equal(each["image"][:, -1], each["at"]) for each in kept)

        launch(job)
    """
    in_a_small_tmpfs(tmp_path, "/dev/shm", "64m", script)


def test_a_folder_of_format_1_opens_and_resumes(saver):
    shutil.copytree(ROOT / "tests" / "data" / "run-format-1", saver.folder / "old")
    assert json.loads((saver.folder / "old" / "run.json").read_text())["nbddp_format"] == 1

    @saver.run
    def _():
        SEEN, DRAW = [13.0, 12.0, 5.0, 10.0, 9.5], 0.6592116951942444  # of an unbroken run
        old = nbddp.load_run("old")
        assert (old.status, old.seed, old.checkpoints.best_score) == ("failed", 7, 0.5) and "batch" in old.output(1)
        assert old.metrics["seen"][:3] == SEEN[:3] and old.metrics["odd"] == [float("inf")] and old.weights["bias"] == 3

        def job():
            layer, batches = nn.Linear(1, 1), nbddp.loader(range(20), 2, shuffle=True)
            assert nbddp.restore({"layer": nbddp.prepare(layer), "epoch": 0}) == {"epoch": 0} and layer.bias == 3
            for batch in batches:
                nbddp.log(seen=batch[0])
            return torch.rand(1).item()

        run = launch(job, run_dir="old", resume=True)
        assert run.metrics["seen"] == SEEN and run.value == DRAW


def test_a_save_in_the_handler_of_a_stop_keeps_the_loaders_place(nb):
    @nb.run
    def _():
        class Noisy(torch.utils.data.Dataset):
            def __len__(self):
                return 400

            def __getitem__(self, at):
                return torch.randn(1) + at % 7

        def job(pause):
            net, scale = nbddp.prepare(nn.Linear(1, 1)), nn.Parameter(torch.ones(1))
            opt, batches = torch.optim.SGD([*net.parameters(), scale], lr=0.001), nbddp.loader(Noisy(), 2, shuffle=True)
            things = dict(net=net, opt=opt, scale=scale)
            try:
                for epoch in range(nbddp.restore(dict(things, epoch=0))["epoch"], 2):  # noqa: B007
                    for x in batches:
                        opt.zero_grad(), (net(x).square().mean() + scale).backward(), opt.step()
                        nbddp.log(scale=scale, bias=net.bias), time.sleep(pause)
            except KeyboardInterrupt:
                nbddp.save(dict(things, epoch=epoch))

        stopped = launch(job, 0.05, seed=1, run_dir="a", background=True)
        while not stopped.metrics:
            time.sleep(0.01)
        assert 0 < len(stopped.stop().metrics["scale"]) < 200
        assert launch(job, 0, run_dir="a", resume=True).metrics == launch(job, 0, seed=1).metrics
