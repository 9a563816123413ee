"""`run.peek()`: the weights of a run that goes on."""

import pytest
from cell_code import cell_text
from kernels import FSDP_ON_CPU


@cell_text
def COUNTER():
    global Counter, count, counter, steps_in

    class Counter(torch.optim.Optimizer):
        """Each step adds one to every weight, slowly. So a look in the middle of it sees two different numbers."""

        def __init__(self, model):
            super().__init__(model.parameters(), {})

        def step(self, closure=None):
            for each in self.param_groups[0]["params"]:
                each.data += 1
                time.sleep(0.005)

    counter = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    counter[2].weight = counter[0].weight
    for each in counter.parameters():
        nn.init.zeros_(each)

    def count(*models, pause_at=None):
        optimizers = [Counter(each.to(nbddp.device())) for each in models]
        for step in range(10**9):
            while step == pause_at and not os.path.exists(flag("go")):
                print("paused")
                time.sleep(0.05)
            dist.barrier()
            for each in optimizers:
                each.step()

    def steps_in(*states):
        (steps,) = {number for state in states for each in state.values() for number in each.flatten().tolist()}
        return steps


@pytest.mark.anywhere
def test_it_is_between_two_steps_and_leaves_the_notebook_alone(nb, flags):
    nb.run(COUNTER)

    @nb.run
    def _():
        run = launch(count, counter, kwargs=dict(pause_at=3), background=True)
        assert steps_in(run.peek()) <= 3
        while not run.output():
            time.sleep(0.01)
        paused = run.peek()
        assert paused.keys() == counter.state_dict().keys()
        assert paused["0.weight"].data_ptr() == paused["2.weight"].data_ptr()
        open(flag("go"), "w").close()
        seen = [steps_in(run.peek())]
        while seen[-1] < 15:
            seen.append(steps_in(run.peek()))
        assert seen == sorted(seen) and steps_in(paused) == 3 and steps_in(counter.state_dict()) == 0
        run.stop()
        assert steps_in(run.peek(), run.weights, counter.state_dict()) >= 15


@pytest.mark.slow
def test_several_models_several_threads_a_restart_and_the_end(nb):
    nb.run(COUNTER)

    @nb.run
    def _():
        from concurrent.futures import ThreadPoolExecutor

        def job():
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or time.sleep(0.2)
            one, two = copy.deepcopy(counter), copy.deepcopy(counter)
            Counter(one).step(), Counter(two).step()
            count(one, two)

        run = launch(job, background=True, max_restarts=1)
        while run.peek().keys() != {"one", "two"}:
            pass
        with ThreadPoolExecutor(4) as pool:
            for both in pool.map(lambda _: run.peek(), range(8)):
                assert abs(steps_in(both["one"]) - steps_in(both["two"])) <= 1
        run.stop()
        for seconds in (60, 0.2):  # the second ends before it has answered
            run = launch(time.sleep, seconds, background=True)
            with pytest.raises(RuntimeError, match="no optimizer stepped"):
                run.peek()
            run.stop()


@pytest.mark.slow
@FSDP_ON_CPU
def test_a_sharded_model_gives_its_weights_and_trains_on(trainer):
    @trainer.run
    def _():
        from torch.distributed.fsdp import fully_shard

        def job():
            net = fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
            fit(net, torch.optim.SGD(net.parameters(), 0.01), 10**9)

        run = launch(job, background=True)
        while "loss" not in run.metrics and run.status == "running":
            time.sleep(0.01)
        assert (state := run.peek()).keys() == model.state_dict().keys() and not same(state, snapshot(model))
        assert run.stop().status == "stopped" and run.peek().keys() == model.state_dict().keys()


@pytest.mark.gpu(count=2)
def test_from_a_device(nb):
    nb.run(COUNTER)

    @nb.run
    def _():
        run = launch(count, counter, background=True, devices=None)
        while steps_in(state := run.peek()) < 10:
            assert all(each.is_cpu for each in state.values())
        assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr() and run.stop().status == "stopped"
