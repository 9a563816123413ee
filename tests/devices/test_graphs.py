"""nbddp's hooks in a rank's loop, under a device's graphs and under `torch.compile`."""

import pytest
from cell_code import cell_text

pytestmark = pytest.mark.gpu(count=1)
simulated = pytest.mark.gpu(simulated=True)


@cell_text
def CAPTURED():
    global captured
    import contextlib

    @contextlib.contextmanager
    def captured():
        graph = gpu.Graph()
        graph.capture_begin()
        yield graph
        graph.capture_end()


@simulated
def test_a_captured_log_counts_at_each_replay_and_spoils_no_other(nb):
    nb.run(CAPTURED)

    @nb.run
    def _():
        def job():
            count = torch.zeros((), device=KIND)
            with captured() as graph:
                nbddp.log(count=count.add_(1))
                count.add_(0.5)
            for step in range(4100):  # until the slots come round
                nbddp.log(other=torch.tensor(-step, device=KIND))
                if step in (0, 4095, 4096):
                    graph.replay()

        metrics = nbddp.notebook_launch(job, nprocs=1).metrics
        assert metrics["count"] == [1, 2.5, 4] and metrics["other"] == [-step for step in range(4100)]


@simulated
def test_peek_waits_for_a_capture_and_replays_stop_as_steps_do(nb, flags):
    nb.run(CAPTURED)

    @nb.run
    def _():
        import traceback

        def a_peek_waits():
            stacks = map(traceback.walk_stack, sys._current_frames().values())
            return any(frame.f_code.co_name == "outside_captures" for stack in stacks for frame, _ in stack)

        def job():
            model = nn.Linear(2, 2, device=KIND)
            for each in model.parameters():
                each.grad = -torch.ones_like(nn.init.zeros_(each))
            opt = torch.optim.SGD(model.parameters(), 1.0)
            opt.step()
            with captured() as graph:
                opt.step()
                open(flag("capturing"), "w").close()
                while not a_peek_waits() and not graph.is_ruined:
                    time.sleep(0.01)
            while True:
                graph.replay()

        run = nbddp.notebook_launch(job, nprocs=1, background=True)
        while not os.path.exists(flag("capturing")) and run.status == "running":
            time.sleep(0.01)
        seen = 0
        while seen < 5:
            (seen,) = {number for each in run.peek().values() for number in each.flatten().tolist()}
        steps = int(run.stop().weights["bias"][0])
        assert f"between two iterations, after {steps:,} optimizer steps" in run._job.status.outcome


@pytest.mark.slow
def test_what_compiles_as_one_graph_in_plain_torch_does_so_in_a_rank(nb):
    @nb.run
    def cell():
        class AddOne(torch.optim.Optimizer):
            def step(self):
                with torch.no_grad():
                    for each in self.param_groups[0]["params"]:
                        each.add_(1)

        def job():
            graphs = []
            model = nn.Linear(2, 2, device=KIND)
            opt = AddOne([nn.init.zeros_(model.bias)], {})

            @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
            def iteration(x):
                model.zero_grad()
                dist.all_reduce(total := x + nbddp.rank())
                opt.step()
                return total

            @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
            def logging(x):
                nbddp.log(total=(x * 2).sum())

            for _ in range(12):
                logging(iteration(torch.ones(1, device=KIND)))
            return len(graphs)

        run = nbddp.notebook_launch(job, nprocs=1)
        assert run.value == 2 and run.metrics["total"] == [2] * 12 and run.weights["bias"].tolist() == [12, 12]

    assert "nbddp/" not in cell.stderr, cell.stderr
