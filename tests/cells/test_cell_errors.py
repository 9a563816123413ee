"""A typo costs nothing."""

import pytest
from kernels import is_running, wait_until

DDP = "%%ddp 3 --devices cpu\n"

SETUP = f"""{DDP}
net = DDP(model, static_graph=STATIC)
sched = torch.optim.lr_scheduler.StepLR(opt, 2, 0.9)
mine = nbddp.rank()
fit(net, opt, 2, 0, sched)
"""

CHECK = f"""{DDP}
assert mine == nbddp.rank() and progress == 1 and all(each.grad is None for each in net.parameters())
for _ in range(2):
    states = nbddp.gather((net.state_dict(), opt.state_dict(), sched.state_dict()))
    for state in states:
        assert same(state[0], states[0][0]) and state[2] == states[0][2]
        assert_close(state[1]["state"], states[0][1]["state"], rtol=0, atol=0)
    fit(net, opt, 2, 0, sched)
_there = snapshot(net.module)
"""

FAILURES = {
    "on all ranks": "tpyo",
    "beside a collective": "tpyo if mine == 1 else dist.all_reduce(torch.ones(1))",
    "beside backward": "loss = net(X).sum()\ntpyo if mine == 2 else loss.backward()",
    "on rank 0 beside backward": "loss = net(X).sum()\ntpyo if mine == 0 else loss.backward()",
    "between backward and step": "net(X[mine::3]).sum().backward()\ntpyo if mine == 1 else (opt.step(), sched.step())",
    "beside a sleep": "tpyo if mine == 1 else time.sleep(600)",
}


@pytest.mark.parametrize(("failure", "static"), [*((name, False) for name in FAILURES), ("beside backward", True)])
@pytest.mark.anywhere
def test_after_an_error_the_variables_are_there_and_the_replicas_equal(trainer, failure, static):
    trainer.run(f"STATIC = {static}")
    trainer.run(SETUP)
    ranks = trainer.ranks()
    # Without the barrier, a rank that is late to begin would be interrupted before its first line.
    cell = trainer.fail(f"{DDP}progress = 1\ndist.barrier()\n{FAILURES[failure]}", "NameError")
    assert "Raised on rank" in cell.traceback and cell.notes == []
    assert trainer.value("progress, nbddp.last_run().status") == (1, "failed")
    trainer.run(CHECK)
    trainer.run("assert same(_there, snapshot(model))")
    assert all(map(is_running, ranks))


@pytest.mark.parametrize("loop", ["fit(net, opt, 10**9, 0, sched)", "dist.barrier() if mine else time.sleep(600)"])
@pytest.mark.anywhere
def test_after_an_interrupt(trainer, loop):
    trainer.run("STATIC = False")
    trainer.run(SETUP)
    cell = trainer.start(f"{DDP}progress = 1\nnbddp.barrier()\nprint('going')\n{loop}")
    trainer.wait_for_output(cell, "going")
    trainer.interrupt()
    assert "Interrupt" in trainer.finish(cell).error["ename"]
    assert trainer.value("progress, nbddp.last_run().status") == (1, "stopped")
    trainer.run(CHECK)


def test_what_else_held_the_replaced_group_is_named(nb):
    nb.run(f"{DDP}pair = dist.new_group([0, 1])\nworld = [dist.group.WORLD]")
    assert nb.fail(f"{DDP}tpyo", "NameError").notes == []
    cell = nb.fail(f"{DDP}tpyo if nbddp.rank() else dist.barrier(pair)", "NameError")
    assert len(cell.notes) == 1 and "held by pair, world" in cell.notes[0]
    nb.run(f"{DDP}assert nbddp.gather(1) == [1, 1, 1]")


@pytest.mark.parametrize("when", ["in a cell", "between cells"])
def test_after_a_rank_is_killed_the_next_cell_starts_new_ranks_and_says_what_was_lost(trainer, when):
    trainer.run(f"{DDP}shard, file, net = X[nbddp.rank() :: 3], open(os.devnull), nbddp.prepare(model)\ntrain()")
    trainer.run("before = snapshot(model)")
    ranks = trainer.ranks()
    if when == "in a cell":
        trainer.fail(f"{DDP}train()\nos.kill(os.getpid(), 9) if nbddp.rank() == 1 else dist.barrier()", "WorkerError")
    else:
        ranks[0].kill()
        wait_until(lambda: not ranks[0].is_running())
    cell = trainer.run("%%ddp\nassert same(before, snapshot(model)) and nbddp.world_size() == 3\ntrain()")
    assert all(name in cell.notes[0] for name in ("shard", "file", "net")) and not any(map(is_running, ranks))
    for name in ("shard", "net"):
        assert f"%ddp push {name}" in trainer.fail(f"%%ddp\n{name}", "RuntimeError").error["evalue"]
    trainer.run("%ddp push shard")
    trainer.run("%%ddp\nassert len(shard) == 54")


@pytest.mark.slow
def test_a_rank_that_cannot_be_freed_is_ended(nb):
    deaf = "import signal\nsignal.signal(2, signal.SIG_IGN)\ndist.barrier()"
    cell = nb.fail(f"{DDP}{deaf}\ntpyo if nbddp.rank() else time.sleep(600)", "NameError")
    assert "Could not stop rank 0" in cell.notes[0] and "nbddp/" not in cell.traceback
    nb.run("%%ddp\npass")


def test_a_death_that_follows_an_error_is_named_beside_it(nb):
    body = "if nbddp.is_main():\n    dist.barrier(), tpyo\ntry:\n    dist.barrier(), time.sleep(60)\nfinally:\n"
    notes = nb.fail(f"{DDP}{body}    nbddp.rank() == 2 and os._exit(3)", "NameError").notes
    assert any(note.startswith("Then rank 2 exited with status 3") for note in notes), notes


def test_a_value_that_does_not_load_on_the_ranks_leaves_them_usable(nb):
    nb.run(f"{DDP}mine = nbddp.rank()")

    @nb.run
    def _():
        global fine, odd

        class OnlyHere:
            def __getstate__(self):
                return 1

            def __setstate__(self, state):
                raise OSError("not there")

        odd, fine = OnlyHere(), [1]

    nb.fail("%%ddp\nfine, odd", "OSError")
    nb.run("%%ddp\nassert fine == [1] and mine == nbddp.rank()")


def test_an_interrupt_that_lands_as_the_cell_is_ending(nb):
    nb.run(f"{DDP}import ctypes, functools, operator\nmine = nbddp.rank()")
    # No Python code runs between the sleep, which the signal cuts short, and the error.
    ends_in_c = "list(map(operator.call, [functools.partial(ctypes.CDLL(None).sleep, 60), {}.popitem]))"
    for _ in range(2):
        assert nb.fail(f"{DDP}{ends_in_c} if mine else tpyo", "NameError").notes == []
    nb.run(f"{DDP}assert mine == nbddp.rank()")
