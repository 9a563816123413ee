"""What a run made is what its folder gives back, also after a resume and on a full disk."""

import subprocess

import pytest
from cell_code import cell_text

pytestmark = pytest.mark.usefixtures("registry")


def test_no_other_model_is_loaded_in_place_of_one_that_the_job_made(trainer):
    body = "train(1); best = copy.deepcopy(model); train(2); both = nn.ModuleList([model, best]); net = model"
    trainer.run(f"%%ddp 1 --devices cpu --detach --run-dir r\n{body}")

    @trainer.run
    def _():
        run, best = nbddp.last_run().wait(), globals()["best"]
        assert not same(snapshot(best), snapshot(model))
        for source in (run, nbddp.load_run("r")):
            source.load_into(best=(other := Net()), model=(last := Net()))
            assert same(snapshot(other), snapshot(best)) and same(snapshot(last), snapshot(model))
            assert same(source.weights, snapshot(model)) and source.all_weights.keys() == {"model", "best", "both"}

        def job():
            global early
            early = copy.deepcopy(model)
            train()
            nbddp.save({"latest": model, "average": copy.deepcopy(early)})

        (trial,) = nbddp.sweep(job, [{}], devices="cpu")
        for name, hint in (("early", "Return it"), ("average", "checkpoints.last")):
            with pytest.raises(KeyError, match=f"lacks .{name}.*{hint}"):
                trial.load_into(**{name: Net()})
        trial.load_into(latest=Net())

    trainer.run(f"%%ddp 1 --devices cpu\n{body}")
    assert "notebook's variable" in trainer.fail("nbddp.last_run().load_into(best=Net())", "KeyError").traceback
    trainer.run("nbddp.last_run().load_into(net=Net())")


@cell_text
def RESUMABLE():
    global job, resumed

    def job(how="train"):
        assert how != "fail at once"
        if how == "do nothing":
            return None
        net, frozen = nbddp.prepare(Net()), Net()
        own = torch.optim.SGD(net.parameters(), 0.1)
        state = {"model": net, "frozen": frozen, "opt": own, "done": 0}
        if how == "start over" or not nbddp.restore(state)["done"]:
            fit(net, own, 2 + (how == "start over"))
            nbddp.save({**state, "done": 1})
            if os.path.exists("die"):
                os._exit(1)
            return "trained"

    def resumed(how):
        run = launch(job, how, nprocs=1, detach=True, run_dir="r", resume=True)
        nbddp.Runs([run]).wait()
        return nbddp.load_run("r")


@pytest.mark.slow
def test_a_resume_never_replaces_a_stored_result_with_less(trainer):
    trainer.run(RESUMABLE)

    @trainer.run
    def _():
        weights = copy.deepcopy(resumed("train").weights)
        for how in ("train", "fail at once", "do nothing"):
            run = resumed(how)
            assert run.status == ("failed" if how == "fail at once" else "finished"), how
            assert same(run.weights, weights) and run.value == "trained", how
        assert same(launch(job, nprocs=1, run_dir="r", resume=True).weights, weights)
        assert not same(resumed("start over").weights, weights)
        assert same(torch.load("r/result/before-resume/states.pt")["net"], weights)
        launch(job, "do nothing", nprocs=1, run_dir="r", overwrite=True)
        assert not os.listdir("r/result")


@pytest.mark.slow
def test_a_trial_that_was_killed_after_its_last_save_has_its_weights(trainer):
    trainer.run(RESUMABLE)

    @trainer.run
    def _():
        open("die", "w").close()
        with pytest.raises(nbddp.WorkerError):
            nbddp.sweep(job, [{}], devices="cpu", run_dir="s")
        (run,) = nbddp.sweep(job, [{}], devices="cpu", run_dir="s", resume=True)
        assert run.status == "finished" and same(run.weights, torch.load(run.checkpoints.last)["model"])


def test_the_guard_on_a_resume_holds_in_later_cells(nb):
    nb.run("launch(lambda: nbddp.save({'step': 9}), nprocs=1, run_dir='r')")
    nb.run("%%ddp 1 --devices cpu --run-dir r --resume\npass")
    nb.run("%%ddp\npass")
    assert "has started over" in nb.run("%%ddp\nnbddp.save({'step': 1})").stderr
    assert not nb.run("%%ddp\nnbddp.save({'step': 2})").notes
    assert nb.value("torch.load('r/checkpoints/before-resume.pt')['step']") == 9


@pytest.fixture
def small_disk(nb):
    """The notebook has 3 MB at `disk`, and `fill()` takes all that is left of it."""
    (disk := nb.folder / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("no small disk can be mounted here")

    @nb.run
    def _():
        global fill, step, wide

        def fill():
            with open("disk/filler", "ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
                while True:
                    file.write(bytes(4096))

        wide = nn.Linear(500, 600)  # 1.2 MB

        def step(own=None):
            wide(torch.ones(500)).sum().backward()
            (own or torch.optim.SGD(wide.parameters())).step()

    yield
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
@pytest.mark.usefixtures("small_disk")
def test_a_run_on_a_full_disk_says_so_and_keeps_what_it_can(nb):
    @nb.run
    def _():
        adam, before = torch.optim.Adam(wide.parameters()), wide.weight.clone()
        with pytest.raises(OSError, match=r"disk is full(?s:.*)objects are updated"):
            launch(step, adam, nprocs=1, detach=True, run_dir="disk/a").wait()
        stored = nbddp.load_run("disk/a")
        assert (
            stored.status == "failed" and stored.weights["weight"].equal(wide.weight) and not wide.weight.equal(before)
        )
        with pytest.raises(KeyError, match="disk is full"):
            stored.load_into(own=adam)

        nbddp.Runs([launch(lambda: (step(), fill()), nprocs=1, detach=True, run_dir="disk/b")]).wait()
        with pytest.raises(OSError, match=r"disk is full.*resume=True"):
            nbddp.load_run("disk/b").wait()
        with pytest.raises(OSError, match="disk is full"):
            fill(), launch(step, nprocs=1, detach=True, run_dir="disk/refused")

        os.remove("disk/filler")
        launch(fill, nprocs=1, run_dir="disk/c")
        assert nbddp.load_run("disk/c").wait().status == "finished"


@pytest.mark.slow
@pytest.mark.usefixtures("small_disk")
def test_a_sweep_on_a_full_disk_can_be_stopped_and_resumed(nb):
    @nb.run
    def _():
        def job(x):
            open(f"began-{x}", "a").write("x")
            if x == 1 and not os.path.exists("mended"):
                step(), fill()
            while x == 9:
                time.sleep(0.01)
            return x

        where = {"devices": "cpu", "max_parallel": 1, "run_dir": "disk/s"}
        with pytest.raises(OSError, match=r"disk is full(?s:.*)resume=True runs"):
            nbddp.sweep(job, {"x": range(4)}, **where)
        with pytest.raises(nbddp.WorkerError, match="disk is full"):
            nbddp.list_runs("disk/s").wait()
        assert [run.status for run in nbddp.list_runs("disk/s")][:2] == ["finished", "failed"]
        os.remove("disk/filler"), open("mended", "w").close()
        assert nbddp.sweep(job, {"x": range(4)}, **where, resume=True).values == [0, 1, 2, 3]
        assert [os.path.getsize(f"began-{x}") for x in range(2)] == [1, 2]

        own = os.environ["NBDDP_RUNTIME_DIR"]
        for runtime in (own, own + "/other"):  # the second is as from another machine
            runs = nbddp.sweep(job, {"x": [9, 5]}, **where, overwrite=True, detach=True)
            while not os.path.exists("began-9"):
                time.sleep(0.01)
            fill()
            os.environ["NBDDP_RUNTIME_DIR"] = runtime
            watcher = nbddp.list_runs("disk/s")
            os.environ["NBDDP_RUNTIME_DIR"] = own
            assert [run.status for run in watcher.stop()] == [run.status for run in runs.wait()] == ["stopped"]
            os.remove("disk/filler"), os.remove("began-9")
