"""Training on several ranks gives the numbers that one process would."""

import pytest
import torch


@pytest.mark.parametrize("nprocs", [1, 2, 4])
@pytest.mark.anywhere
def test_weights_equal_one_process_on_the_global_batch(trainer, nprocs):
    trainer.run(f"""
        before = snapshot(model)
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 8)
        launch(train, 8, nprocs={nprocs})
        assert not same(before, snapshot(model))
        assert_close(model.state_dict(), alone.state_dict())
    """)


@pytest.mark.anywhere
def test_plain_ddp_and_distributed_sampler_need_no_helper(trainer):
    @trainer.run
    def _():
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

        data = TensorDataset(X, Y)
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 10)

        def plain():
            net = DDP(model)
            for x, y in DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)):
                opt.zero_grad()
                F.mse_loss(net(x), y).backward()
                opt.step()

        launch(plain, nprocs=4)
        assert_close(model.state_dict(), alone.state_dict())


@pytest.mark.parametrize(
    "scheduler",
    [
        "StepLR(opt, 3, 0.5)",
        "LambdaLR(opt, lambda step: 0.9**step)",
        "OneCycleLR(opt, 0.05, total_steps=11)",
        "SequentialLR(opt, [LinearLR(opt, 0.1, total_iters=3), CosineAnnealingLR(opt, 7)], [3])",
    ],
)
@pytest.mark.anywhere
def test_two_launches_of_five_steps_equal_one_of_ten(trainer, scheduler):
    cell = trainer.run(f"""
        from torch.optim.lr_scheduler import *

        def steps(count, start):
            fit(nbddp.prepare(model), opt, count, start, sched)

        results = []
        for plan in ([(10, 0)], [(5, 0), (5, 5)]):
            torch.manual_seed(1)
            model = Net()
            opt = torch.optim.Adam(model.parameters(), lr=0.01)
            sched = {scheduler}
            for count, start in plan:
                launch(steps, count, start)
            results.append((model.state_dict(), opt.state_dict()["state"], sched.get_last_lr()))
            assert sched.last_epoch == 10 and opt.state[model.head.bias]["step"] == 10
        assert_close(*results, rtol=0, atol=0)
    """)
    assert cell.stderr == "" or (torch.__version__ < "2.9" and "The epoch parameter" in cell.stderr and not cell.notes)


@pytest.mark.anywhere
def test_same_seed_same_weights_and_ranks_draw_differently(trainer):
    @trainer.run
    def _():
        import random

        def noisy():
            model = nn.Sequential(Net(), nn.Dropout(0.5))
            fit(nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.1), 3)
            return random.random(), np.random.rand(), torch.rand(()).item()

        first, again, other = (launch(noisy, seed=seed, nprocs=3) for seed in (7, 7, 8))
        assert same(first.weights, again.weights) and not same(first.weights, other.weights)
        assert first.rank_values == again.rank_values and first.seed == 7
        assert all(len(set(draws)) == 3 for draws in zip(*first.rank_values))
        assert first.rank_values[1][0] == random.Random(8).random()


@pytest.mark.anywhere
def test_without_a_seed_the_notebooks_generator_decides(nb):
    @nb.run
    def _():
        draw = lambda: torch.rand(()).item()
        torch.manual_seed(3)
        first, second = launch(draw), launch(draw)
        torch.manual_seed(3)
        assert first.value != second.value and first.value == launch(draw).value
        assert launch(draw, seed=second.seed).value == second.value


@pytest.mark.anywhere
def test_deterministic_sets_the_flags_and_warns_once(nb):
    @nb.run
    def cell():
        from nbddp._supervisor import start

        start._said.clear()  # of what this kernel told earlier tests

        def flags():
            cudnn = torch.backends.cudnn
            return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, cudnn.benchmark

        torch.backends.cudnn.benchmark = True
        for _ in range(2):
            assert launch(flags, deterministic=True).value == (True, True, False)
        assert launch(flags).value == flags() == (False, False, True)
        torch.backends.cudnn.benchmark = False

    assert len(cell.notes) == 1 and "slow" in cell.notes[0]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
@pytest.mark.anywhere
def test_step_hooks_run_under_a_scheduler(trainer, name):
    trainer.run(f"""
        opt, calls = torch.optim.{name}(model.parameters()), []
        opt.register_step_post_hook(lambda *_: calls.append(1))
        sched = torch.optim.lr_scheduler.StepLR(opt, 1)
        assert launch(lambda: (fit(nbddp.prepare(model), opt, 3, 0, sched), len(calls))[1]).value == 3
    """)
