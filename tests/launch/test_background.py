"""A run that leaves the kernel free."""

import pytest
from cell_code import cell_text
from kernels import ONCE_WAITING


@cell_text
def GATED():
    global before, gated

    def gated(gate, steps=3):
        train(steps)
        print("before", gate, flush=True)
        while not os.path.exists(gate):
            time.sleep(0.01)
        print("after", gate)
        return model, gate

    before = snapshot(model)


def test_it_writes_into_its_own_cell_and_updates_only_in_wait(trainer):
    trainer.run(GATED)
    first = trainer.run("one = launch(gated, 'a', background=True)")
    second = trainer.run("two = launch(gated, 'b', 5, background=True, in_place=False, display='html')")

    @trainer.run
    def other():
        for call in (lambda: one.wait(0.3), lambda: one.weights):  # noqa: F821
            with pytest.raises((TimeoutError, RuntimeError), match="still going"):
                call()
        while not (one.output() and two.output()):  # noqa: F821
            time.sleep(0.01)
        assert "in gated" in one.stacks()[0] and "nbddp/" not in repr(one.stacks())  # noqa: F821
        open("a", "w").close(), open("b", "w").close()
        while "running" in (one.status, two.status):  # noqa: F821
            time.sleep(0.01)
        assert not same(one.weights, before) and same(before, snapshot(model)) and one.value[0] is not model  # noqa: F821
        assert one.wait().value == (model, "a") and same(one.weights, snapshot(model)) and one.wait() is one  # noqa: F821
        assert two.wait().status == "finished" and same(one.weights, snapshot(model)) and len(two.metrics["loss"]) == 5  # noqa: F821

    assert (other.stdout, other.stderr, other.displays) == ("", "", [])
    assert (first.stdout, second.stdout) == ("before a\nafter a\n", "before b\nafter b\n")
    assert all("finished" in cell.displays[-1]["text/html"] for cell in (first, second))


@pytest.mark.anywhere
def test_stop_and_go_on(trainer):
    @trainer.run
    def _():
        run = launch(train, 10**9, background=True)
        while "loss" not in run.metrics:
            time.sleep(0.01)
        steps = len(run.stop().metrics["loss"])
        assert run.status == "stopped" and opt.state[model.head.bias]["step"] == steps
        launch(train)
        assert opt.state[model.head.bias]["step"] == steps + 3
        assert launch(train, 10**9, background=True).stop().status == "stopped"


@pytest.mark.anywhere
def test_what_the_notebook_changed_meanwhile_is_left_and_named(trainer):
    trainer.run("before = snapshot(model)\nrun = launch(train, background=True)\nmodel.head.bias.data += 1")
    (note,) = trainer.run("run.wait();").notes
    assert "Not updated" in note and "model, opt" in note.replace("opt, model", "model, opt")
    trainer.run("assert torch.equal(model.body.bias, before['body.bias']) and not opt.state and run.weights")
    trainer.run("run = launch(train, background=True)\nopt.param_groups[0]['lr'] = 0.5")
    assert ": opt." in trainer.run("run.wait();").notes[0]
    trainer.run("assert same(run.weights, snapshot(model)) and opt.param_groups[0]['lr'] == 0.5 and not opt.state")


def test_using_the_model_meanwhile_costs_no_training(trainer):
    @trainer.run
    def _():
        global run
        model.body = nn.Sequential(model.body, nn.BatchNorm1d(8))
        model.steps = 0
        run = launch(lambda: (train(), setattr(model, "steps", 3)), background=True)
        model(X).sum().backward()
        model.eval().remark, model.head.bias.requires_grad = "looked", False

    (note,) = trainer.run("run.wait();").notes
    assert "model.body.1.running_mean" in note and "The run's values hold" in note
    trainer.run("assert same(run.weights, snapshot(model)) and opt.state[model.head.bias]['step'] == 3")
    assert trainer.value("model.training, model.remark, model.steps") == (False, "looked", 3)
    assert not trainer.value("model.head.bias.requires_grad")


def test_a_failure_shows_in_its_cell_and_is_raised_by_wait(nb):
    cell = nb.run("run = launch(lambda: nbddp.rank() and input(), background=True)")
    waited = nb.fail("run.wait()", "EOFError")
    assert "background run cannot ask" in waited.traceback and "nbddp/" not in waited.traceback
    assert "rank 1 raised EOFError" in cell.displays[-1]["text/html"] and nb.value("run.status") == "failed"


def test_an_interrupt_of_another_cell_leaves_it_going(trainer):
    trainer.run(GATED)
    trainer.run("run = launch(gated, 'a', background=True)")
    assert trainer.interrupt_in("run.wait()").error["ename"] == "KeyboardInterrupt"
    trainer.run("open('a', 'w').close()\nassert run.wait().status == 'finished'")


@pytest.mark.parametrize("handle", ["background", "detached", "loaded"])
def test_no_wait_sleeps_through_an_interrupt(nb, registry, handle):
    """`interrupt_main` is a signal that cuts no system call short, like one that came just before the call."""
    nb.run(f"{ONCE_WAITING}\nhandle = {handle!r}")

    @nb.run
    def _():
        import _thread
        import signal

        import psutil

        def job():
            nbddp.log(pid=os.getpid())
            time.sleep(600)

        run = launch(job, nprocs=1, background=True, detach=handle == "detached", run_dir="run")
        while "pid" not in run.metrics:
            time.sleep(0.01)
        rank = psutil.Process(int(run.metrics["pid"][0]))
        rank.send_signal(signal.SIGSTOP)  # so that it answers nothing
        while rank.status() != psutil.STATUS_STOPPED:
            time.sleep(0.01)
        held = nbddp.load_run("run") if handle == "loaded" else run
        while handle == "loaded" and not held._job.control._has_answered:
            time.sleep(0.01)
        for call, words in ((held.wait, "goes on"), (held.peek, None), (held.stop, "are killed")):
            once_waiting(_thread.interrupt_main)  # noqa: F821
            with pytest.raises(KeyboardInterrupt, match=words):
                call()
            assert call == held.stop or held.status == "running"
        assert run.wait().status == "stopped" and "second interrupt" in run._job.outcome, run._job.outcome


def test_rich_output_goes_to_the_runs_own_cell(nb):
    nb.run("def job():\n    while not os.path.exists('go'):\n        time.sleep(0.01)\n    display('late')")
    own = nb.run("run = launch(job, background=True)")
    later = nb.run("open('go', 'w').close()\nrun.wait();")
    assert {"text/plain": "'late'"} in own.displays and not later.of("display_data")
