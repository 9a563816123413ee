"""Scripted, compiled, parametrized and hooked models train on the ranks, and come back."""

import pytest
import torch

TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


@TORCHSCRIPT
def test_torchscript(trainer):
    @trainer.run
    def _():
        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        @torch.jit.script
        def halve(x: torch.Tensor) -> torch.Tensor:
            return x / 2

        def both(x: torch.Tensor) -> torch.Tensor:
            return halve(double(x)) + 1

        def job():
            assert torch.equal(torch.jit.script(model)(X), model(X))
            assert torch.equal(halve(X), X / 2) and torch.equal(torch.jit.script(both)(X), X + 1)

        launch(job)


@pytest.mark.parametrize(
    "make",
    [
        "nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(6, 4)), nn.Linear(4, 1))",
        "nn.Sequential(nn.utils.parametrizations.orthogonal(nn.Linear(6, 6)), nn.Linear(6, 1))",
        "nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 4)), nn.Linear(4, 1))",
        "nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 4)), nn.Linear(4, 1))",
        "nn.Sequential(prune.l1_unstructured(nn.Linear(6, 4), 'weight', 0.5), nn.Linear(4, 1))",
        pytest.param("torch.jit.script(Net())", marks=TORCHSCRIPT),
        pytest.param("torch.jit.trace(Net(), X)", marks=TORCHSCRIPT),
        pytest.param("nn.Sequential(torch.jit.script(nn.Linear(6, 4)), nn.Linear(4, 1))", marks=TORCHSCRIPT),
        "torch.fx.symbolic_trace(Net())",
        "torch.compile(Net(), backend='aot_eager')",
        "nn.DataParallel(Net())",
        "nbddp.prepare(Net()).cpu()",
        "Recurrent()",
        "Tied()",
    ],
)
def test_kinds_of_model_train_and_come_back(trainer, make):
    cell = trainer.run(f"""
        import warnings
        from torch.nn.utils import prune

        class Recurrent(nn.Module):
            def __init__(self):
                super().__init__()
                self.rnn = nn.LSTM(6, 1)
            def forward(self, x):
                return self.rnn(x[None])[0][0]

        class Tied(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)
                self.b.weight = self.a.weight
            def forward(self, x):
                return self.b(self.a(x))[:, :1]

        def build():
            torch.manual_seed(1)
            with warnings.catch_warnings(action="ignore"):
                model = {make}
            return model.cpu(), torch.optim.Adam(model.parameters(), 0.01)

        (model, opt), (alone, alone_opt) = build(), build()
        parameters, cls = list(model.parameters()), type(model)
        launch(train, 2)
        run = launch(train, 2, 2)
        fit(getattr(alone, "module", alone).cpu(), alone_opt, 4)
        assert_close(model.state_dict(), alone.state_dict())
        assert type(model) is cls and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert_close(getattr(model, "module", model)(X), getattr(alone, "module", alone)(X))
        assert not any("_orig_mod" in key or key.startswith("module.") for key in run.weights)
    """)
    assert cell.notes == []


def test_compiled_functions_keep_their_options(nb):
    @nb.run
    def _():
        def counting(graph, inputs):
            print("compiled in", nbddp.world_size())
            return graph.forward

        @torch.compile(backend=counting)
        def double(x):
            return 2 * x

        @torch.no_grad()
        @torch.compile(backend="eager", fullgraph=True)
        def broken(x):
            print("a graph break")

        @torch.compile
        def with_inductor(x):
            return x + 1

        layer = nn.Linear(2, 2)
        layer.compile(backend=counting)

        def job():
            with pytest.raises(torch._dynamo.exc.Unsupported):
                broken(torch.ones(1))
            assert with_inductor._torchdynamo_orig_callable(1) == 2
            return double(torch.ones(1)).item()

        run = launch(job)
        assert run.value == 2 and run.output() == "compiled in 2\n"
        assert launch(lambda: layer._compiled_call_impl is not None).value


def test_hooks_and_optimizer_subclasses_keep_working(trainer):
    @trainer.run
    def _():
        class Scaled(torch.optim.Optimizer):
            def __init__(self, parameters):
                super().__init__(parameters, {})
                self.inner, self.calls = torch.optim.SGD(self.param_groups, 0.1), 0

            def step(self):
                self.calls += 1
                self.inner.step()

        model.head.register_forward_hook(lambda module, inputs, output: output * 2)
        model.body.bias.register_hook(torch.zeros_like)
        opt, bias, weight = Scaled(model.parameters()), model.body.bias.clone(), model.body.weight.clone()

        def job():
            model.head.register_forward_hook(lambda module, inputs, output: output + 1)
            train()
            return model(X).detach()

        run = launch(job)
        assert torch.equal(run.value, model(X)) and len(model.head._forward_hooks) == 2 and opt.calls == 3
        assert torch.equal(bias, model.body.bias) and not torch.equal(weight, model.body.weight)
        model.head.register_forward_hook(print)
        assert len(model.head._forward_hooks) == 3
