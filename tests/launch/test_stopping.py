"""An interrupt loses no work: the notebook holds the state after some whole iteration."""

import random
import time

import pytest
from cell_code import cell_text
from kernels import is_running, wait_until


# `record` has the state after each iteration of an unbroken run. The schedulers count the iterations.
@cell_text
def LOOPS():
    global DataLoader, batches, check, iterate, state, stopped
    import itertools

    from torch.utils.data import DataLoader, TensorDataset

    def fresh():
        global model, critic, opt, opt2, sched
        torch.manual_seed(0)
        model, critic = Net(), Net()
        opt, opt2 = torch.optim.Adam(model.parameters(), 0.01), torch.optim.Adam(critic.parameters(), 0.01)
        sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)

    def state():
        return copy.deepcopy([each.state_dict() for each in (model, critic, opt, opt2, sched)])

    def batches(with_loader):
        rows = TensorDataset(X[nbddp.rank() :: nbddp.world_size()], Y[nbddp.rank() :: nbddp.world_size()])
        epoch = DataLoader(rows, 20) if with_loader else [rows[at : at + 20] for at in range(0, len(rows), 20)]
        skip = sched.last_epoch % len(epoch)
        return itertools.islice(itertools.chain.from_iterable(itertools.repeat(epoch)), skip, None)

    def iterate(kind, until=10**9, record=None):
        net, judge = nbddp.prepare(model), nbddp.prepare(critic)
        print("going", flush=True)
        for x, y in batches(with_loader="loader" in kind):
            if record is not None:
                record.append(state())
            if sched.last_epoch == until:
                return record
            F.mse_loss(net(x), y).backward()
            time.sleep(0.002 * nbddp.rank())
            opt.step()
            time.sleep(0.001)
            if "two" in kind:
                F.mse_loss(judge(x), model(x).detach()).backward()
                opt2.step()
            opt.zero_grad(), opt2.zero_grad()
            sched.step()

    def check(kind, stopped):
        fresh()
        record = launch(iterate, kind, max(each[-1]["last_epoch"] for each in stopped), []).value
        for each in stopped:
            whole = record[each[-1]["last_epoch"]]
            assert_close(*([*one[:2], one[2]["state"], one[3]["state"]] for one in (each, whole)), rtol=0, atol=0)
            assert each[-1] == whole[-1] and each[2]["param_groups"] == whole[2]["param_groups"]

    fresh()
    stopped = []


def interrupt(kernel, code, after=0.0, once="going"):
    cell = kernel.start(code)
    kernel.wait_for_output(cell, once)
    time.sleep(after)  # the random moment
    kernel.interrupt()
    assert kernel.finish(cell).error["ename"] == "Interrupted", cell.traceback
    return cell.error["evalue"]


@pytest.mark.parametrize(
    "way", ["launch(iterate, {!r})", "%%ddp 2 --devices cpu\niterate({!r})"], ids=["launch", "cell"]
)
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pytest.param("loader", marks=pytest.mark.anywhere), "loader, two optimizers", "plain", "plain, two optimizers"],
)
def test_at_a_random_moment_and_on_from_there(trainer, kind, way):
    trainer.run(LOOPS)
    moments = random.Random(kind + way)
    for _ in range(6):
        assert "between two iterations" in interrupt(trainer, way.format(kind), moments.uniform(0, 0.05))

        @trainer.run
        def _():
            assert sys.last_value.run is nbddp.last_run() and sys.last_value.run.status == "stopped"
            assert all(each.grad is None for each in (*model.parameters(), *critic.parameters()))
            stopped.append(state())

    trainer.run(f"assert sched.last_epoch > 6\ncheck({kind!r}, stopped)")


@pytest.mark.slow
def test_during_transfer_and_start_up(trainer):
    trainer.run(LOOPS)
    trainer.run("ballast = [[number] for number in range(5000)], torch.ones(1 << 24)")
    moments, said = random.Random(0), set()
    for _ in range(20):

        @trainer.run
        def _():
            global Announce

            class Announce:
                def __getstate__(self):
                    return print("sending", flush=True)

        code = "launch(lambda *_: iterate('loader'), Announce(), ballast)"
        said.add(interrupt(trainer, code, moments.uniform(0, 0.5) ** 2, once="sending").split()[1])
        trainer.run("stopped.append(state())")
        trainer.check_clean()
    assert len(said) > 1, said
    trainer.run("check('loader', stopped)")


def test_a_loop_with_batches_and_no_optimizer(nb):
    @nb.run
    def _():
        global counter, job
        counter = nn.Embedding(2, 1, _weight=torch.zeros(2, 1)).requires_grad_(False)

        def job():
            print("going", flush=True)
            for _ in torch.utils.data.DataLoader(range(10**6)):
                counter.weight[0] += 1
                nbddp.barrier(), time.sleep(0.01)
                counter.weight[1] += 1

    for after in (0.02, 0.035, 0.05):
        assert "between two iterations" in interrupt(nb, "launch(job)", after)
        nb.run("assert counter.weight[0] == counter.weight[1] > 0")


def test_with_nothing_to_wait_for_it_is_at_once_and_says_so(nb):
    said = interrupt(nb, "launch(lambda: (nbddp.barrier(), print('going', flush=True), time.sleep(600)))")
    assert "no optimizer" in said and "interrupted on the spot" in said


@pytest.mark.anywhere
@pytest.mark.slow
def test_in_a_stuck_collective_with_loader_workers(trainer):
    @trainer.run
    def _():
        global expected, job

        def job():
            net = nbddp.prepare(model)
            batches = iter(torch.utils.data.DataLoader(X, num_workers=1))  # noqa: F841
            fit(net, opt, 3)
            print("going", flush=True)
            time.sleep(600) if nbddp.rank() else fit(net, opt, 1, 3)

        expected = launch(train, in_place=False).weights

    said = interrupt(trainer, "launch(job)")
    assert "within 5 s" in said and "rank 0 waits in " in said and "rank 1 is at " in said and "are updated" in said
    trainer.run("assert same(expected, snapshot(model)) and model.head.bias.grad is None\nlaunch(train)")


@pytest.mark.slow
def test_never_inside_a_step(nb):
    @nb.run
    def _():
        global job, model
        model = nn.Linear(1, 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)

        class Slow(torch.optim.Optimizer):
            def step(self):
                model.weight.data += 1
                print("going", flush=True), time.sleep(5.6)
                model.bias.data += 1

        def job():
            Slow(model.parameters(), {}).step()
            time.sleep(600)

    assert "on the spot" in interrupt(nb, "launch(job)")
    assert nb.value("model.weight.item(), model.bias.item()") == (1, 1)


def test_during_an_evaluation_and_with_a_handler_of_the_users(trainer):
    @trainer.run
    def _():
        global job

        def job():
            train()
            try:
                with torch.no_grad():
                    for at, _ in enumerate(torch.utils.data.DataLoader(range(10**9))):
                        at or print("going", flush=True)
                        nbddp.barrier()
            except KeyboardInterrupt:
                return "caught"

    assert "after 3 optimizer steps" in interrupt(trainer, "launch(job)")
    assert trainer.value("nbddp.last_run().value, len(opt.state)") == ("caught", 4)


@pytest.mark.parametrize("way", ["launch(job)", "%%ddp 2 --devices cpu\njob()"], ids=["launch", "cell"])
@pytest.mark.anywhere
def test_a_second_interrupt_kills(trainer, way):
    @trainer.run
    def _():
        global before, job

        def job():
            train(), nbddp.barrier(), print("going", flush=True), time.sleep(600)

        before = snapshot(model)

    cell = trainer.start(way)
    trainer.wait_for_output(cell, "going")
    ranks = trainer.ranks()
    trainer.interrupt()
    trainer.wait_for_page(cell, "stopping")
    time.sleep(1)  # any sooner, and it would be a double click
    trainer.interrupt()
    assert "second interrupt" in trainer.finish(cell).error["evalue"]
    wait_until(lambda: not any(map(is_running, ranks)), 5)
    trainer.run("assert same(before, snapshot(model)) and len(nbddp.last_run().metrics['loss']) == 3")
