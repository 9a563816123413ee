"""No step with gradients that were never averaged is kept, wherever a rank is when its collectives are aborted."""

import pytest
from cell_code import cell_text

pytestmark = pytest.mark.gpu(count=2, simulated=True)


# As over NCCL: `stuck` waits behind a collective that rank 1 never joins, and an abort lets it return with no error.
@cell_text
def STUCK():
    global alone, alone_opt, check, job, simdevice, stuck
    import contextlib

    import simdevice

    alone, alone_opt = copy.deepcopy((model, opt))
    fit(alone, alone_opt, 3)

    def stuck(*_):
        dist.send(torch.zeros(1), 1)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                with contextlib.suppress(RuntimeError):
                    dist.recv(torch.zeros(1), 1)
                return simdevice.resume()

    def job(then):
        train(3)
        if nbddp.rank():
            dist.recv(torch.zeros(1), 0)
            raise ZeroDivisionError
        then()

    def check():
        assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3, check_device=False)


CASES = {
    "inside a step": "opt.register_step_pre_hook(stuck), opt.step()",
    "before a step": "stuck(), opt.step()",
    "in the drift check": "sys.modules['nbddp._rank.loop.diagnostics'].Diagnostics.before_step = stuck; opt.step()",
    "behind a replay": """
        sgd, graph = torch.optim.SGD(model.parameters(), 1.0), gpu.Graph()
        graph.capture_begin(), sgd.step(), graph.capture_end()
        simdevice.stall(), graph.replay(), stuck()""",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_rank_that_is_stuck(trainer, case):
    trainer.run(STUCK)
    trainer.run(f"def then(): {CASES[case]}")
    trainer.fail("%%ddp\njob(then)", "ZeroDivisionError")
    trainer.run("check()")


@pytest.mark.slow
def test_a_loop_that_changes_the_weights_by_itself(nb):
    nb.run("model, opt, fit = nn.Linear(2, 1), None, lambda *_: None")
    nb.run(STUCK)

    @nb.run
    def _():
        global train

        def train(_):
            nbddp.prepare(model)(torch.ones(1, 2, device=KIND)).sum().backward()

    nb.fail("%%ddp\njob(lambda: (simdevice.stall(), model.bias.data.add_(1), stuck()))", "ZeroDivisionError")
    nb.run("check()")
