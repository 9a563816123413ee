"""What comes back: in place, whole or not at all."""

import pytest
from kernels import FSDP_ON_CPU


@pytest.mark.anywhere
def test_the_notebooks_own_objects_and_classes_stay_themselves(trainer):
    @trainer.run
    def cell():
        SCALE = 1

        class Scaled(Net):
            def forward(self, x):
                return super().forward(x) * SCALE

        model = Scaled()
        opt = torch.optim.Adam(model.parameters())
        forward, weight, view = Scaled.forward, model.body.weight, model.body.weight.detach()[0]
        before = snapshot(model)
        run = launch(lambda: (train(), Scaled(), Scaled)[1:])
        assert not same(before, snapshot(model)) and same(run.weights, snapshot(model))
        assert model.body.weight is weight and opt.param_groups[0]["params"][0] is weight and weight in opt.state
        assert torch.equal(view, weight[0])
        assert type(model) is type(run.value[0]) is run.value[1] is Scaled and Scaled.forward is forward
        SCALE = 0
        assert not model(X).any() and not run.value[0](X).any()
        assert nbddp.last_run() is run and isinstance(run, nbddp.Run)

    assert cell.notes == []


@pytest.mark.anywhere
def test_weights_are_a_snapshot_also_of_what_was_frozen(nb):
    @nb.run
    def _():
        model = nn.Sequential(nn.Linear(200, 200).requires_grad_(False), nn.Linear(200, 200))
        opt = torch.optim.SGD(model[1].parameters(), 0.1)

        def step():
            nbddp.prepare(model)(torch.ones(200)).sum().backward()
            opt.step()

        run = launch(step)
        expected = copy.deepcopy(model.state_dict())
        launch(step)
        model[0].weight.zero_()
        assert_close(run.weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("move", ["pass", "frozen.data = frozen.data.clone()"])
def test_what_did_not_change_is_not_copied(nb, move):
    # The clone stands for `.to(gpu)`, which also gives a parameter new memory with the same bytes.
    nb.run(f"""
        import psutil
        model = nn.Sequential(nn.Linear(4096, 4096).requires_grad_(False), nn.Linear(4096, 1))
        opt = torch.optim.SGD(model[1].parameters(), 0.1)
        frozen = model[0].weight

        def step():
            {move}
            nbddp.prepare(model)(torch.ones(4096)).sum().backward()
            opt.step()

        launch(int)
        address, read = frozen.data_ptr(), psutil.Process().io_counters().read_chars
        run = launch(step, nprocs=1)
        assert psutil.Process().io_counters().read_chars - read < frozen.nbytes / 10
        assert frozen.data_ptr() == address and torch.equal(run.weights["0.weight"], frozen)
    """)


def test_in_place_false_leaves_the_notebook_alone(trainer):
    @trainer.run
    def _():
        before = snapshot(model)
        run = launch(lambda: (train(), model)[1], in_place=False)
        assert same(before, snapshot(model)) and not opt.state
        assert run.value is not model and same(run.value.state_dict(), run.weights) and not same(run.weights, before)


@pytest.mark.anywhere
def test_a_model_built_inside_the_function(trainer):
    @trainer.run
    def _():
        def job():
            inner = nn.Sequential(torch.compile(Net(), backend="eager"), nn.Identity())
            net = torch.compile(DDP(inner), backend="eager")
            fit(net, torch.optim.SGD(net.parameters(), 0.1), 2)
            return inner(X).detach()

        run = launch(job)
        rebuilt = nn.Sequential(Net(), nn.Identity())
        rebuilt.load_state_dict(run.weights)
        assert_close(rebuilt(X), run.value)
        assert list(run.all_weights) == ["inner"]


def test_several_trained_models_are_listed(trainer):
    @trainer.run
    def _():
        def job():
            critic = Net()
            train()
            fit(nbddp.prepare(critic), torch.optim.SGD(critic.parameters(), 0.1), 1)

        run = launch(job)
        assert set(run.all_weights) == {"model", "critic"}
        with pytest.raises(RuntimeError, match="several models: model, critic"):
            run.weights
        with pytest.raises(RuntimeError, match="no optimizer stepped"):
            launch(lambda: model(X).shape).weights


@pytest.mark.parametrize("wrap", ["DDP(model)", "nbddp.prepare(model)", "torch.compile(DDP(model), backend='eager')"])
def test_a_returned_wrapper_arrives_bare_and_rank_zeros_is_the_notebooks_own(trainer, wrap):
    trainer.run(f"""
        def job():
            net = {wrap}
            fit(net, opt, 2)
            return {{"net": net}}

        first, second = (value["net"] for value in launch(job).rank_values)
        assert first is model and type(second) is Net and same(snapshot(second), snapshot(model))
        assert vars(model).keys() == vars(Net()).keys() == vars(second).keys()
    """)


def test_helpers_that_are_no_modules(trainer):
    @trainer.run
    def cell():
        import threading

        class Ema:
            def __init__(self, model):
                self.shadow, self.updates = snapshot(model), 0

            def update(self, model):
                self.updates += 1
                self.shadow = {key: (self.shadow[key] + new) / 2 for key, new in model.state_dict().items()}

            def state_dict(self):
                return dict(shadow=self.shadow, updates=self.updates)

            def load_state_dict(self, state):
                vars(self).update(state)

        class GuardedEma(Ema):
            def __getstate__(self):
                return self.state_dict()

            def __setstate__(self, state):
                vars(self).update(state, lock=threading.Lock())

        ema, guarded = Ema(model), GuardedEma(model)
        lock = guarded.lock = threading.Lock()
        averaged = torch.optim.swa_utils.AveragedModel(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        temperature = torch.ones(1, requires_grad=True)
        opt.add_param_group({"params": [temperature]})

        def job():
            net = nbddp.prepare(model)
            scaler.scale((net(X) * temperature).square().mean()).backward()
            scaler.step(opt)
            scaler.update()
            ema.update(model), guarded.update(model), averaged.update_parameters(model)
            return ema.shadow

        for count in (1, 2):
            run = launch(job)
            assert ema.updates == guarded.updates == averaged.n_averaged == count
            assert same(ema.shadow, run.value) and same(guarded.shadow, run.value) and guarded.lock is lock
            assert scaler.get_scale() == 4 * 2**count
        assert temperature != 1 and same(run.weights, snapshot(model))
        assert set(run.all_weights) == {"model", "averaged"}

    assert cell.notes == []


@pytest.mark.anywhere
def test_a_model_whose_layers_the_ranks_changed(trainer):
    @trainer.run
    def cell():
        def job():
            class Lora(nn.Module):
                def __init__(self, base):
                    super().__init__()
                    self.base_layer, self.delta = base.requires_grad_(False), nn.Linear(6, 8, bias=False)

                def forward(self, x):
                    return self.base_layer(x) + self.delta(x)

            model.body = Lora(model.body)
            nn.utils.parametrizations.weight_norm(model.head)
            model.note = "adapted"
            model.register_buffer("seen", torch.tensor(3))
            fit(nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.1), 2)
            return model.eval()(X).detach()

        weight, head = model.body.weight, model.head
        run = launch(job)
        assert model.body.base_layer.weight is weight and not weight.requires_grad and model.head is head
        assert torch.equal(model(X), run.value) and (model.note, model.seen, model.training) == ("adapted", 3, False)
        assert torch.equal(launch(lambda: model(X)).value, run.value)

    assert len(cell.notes) == 1 and cell.notes[0].startswith("model came back") and "added" in cell.notes[0]


def test_a_model_whose_dtype_the_ranks_changed(trainer):
    @trainer.run
    def cell():
        model.twin = nn.Linear(6, 8)
        weight = model.twin.weight = model.body.weight
        run = launch(lambda: model.half().state_dict())
        assert model.body.weight is weight is model.twin.weight and weight.dtype == torch.float16
        assert_close(model.state_dict(), run.value, rtol=0, atol=0)

    assert cell.notes == ["model came back as it was on rank 0: dtype changed from float32 to float16."]


def test_lazy_layers_and_compilation_in_the_ranks(nb):
    @nb.run
    def _():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())

        def job():
            model(torch.ones(4, 5))
            model.compile(backend="eager")
            model[0] = torch.compile(model[0], backend="eager")

        launch(job)
        assert [type(layer) for layer in model] == [nn.Linear, nn.BatchNorm1d] and model._compiled_call_impl is None
        assert type(model[0].weight) is nn.Parameter and model(torch.ones(2, 5)).shape == (2, 3)


@FSDP_ON_CPU
def test_fully_shard_is_undone(trainer):
    @trainer.run
    def cell():
        alone, weight = copy.deepcopy(model), model.body.weight
        fit(alone, torch.optim.SGD(alone.parameters(), 0.1), 3)

        def job():
            from torch.distributed.fsdp import fully_shard

            fully_shard(model.body), fully_shard(model)
            fit(model, torch.optim.SGD(model.parameters(), 0.1), 3)

        run = launch(job)
        assert type(model) is Net and model.body.weight is weight and vars(model).keys() == vars(alone).keys()
        assert_close(model(X), alone(X))
        assert_close(run.weights, alone.state_dict())

    assert cell.notes == []


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("model.extra = LoadsOnlyOnRanks()", "not here"),
        ("model.extra, helper.count = 1, 1", "refused"),
    ],
)
def test_an_impossible_update_changes_nothing_and_keeps_the_weights(trainer, spoil, reason):
    cell = trainer.run(f"""
        class LoadsOnlyOnRanks:
            def __getstate__(self): return 1
            def __setstate__(self, state): raise OSError("not here")

        class Refuses:
            count = 0
            def __init__(self): self.scale = torch.ones(1)
            def __getstate__(self): return vars(self)
            def state_dict(self): return dict(count=self.count)
            def load_state_dict(self, state):
                if state["count"]: raise ValueError("refused")

        def job():
            train()
            model.eval().double()
            {spoil}
            return snapshot(model)

        helper, before = Refuses(), snapshot(model)
        run = launch(job)
        assert same(before, snapshot(model)) and not opt.state and model.training and not hasattr(model, "extra")
        assert model.head.weight.dtype == torch.float32 and model.head.weight.grad is None
        assert same(run.weights, run.value) and len(run.metrics["loss"]) == 3
    """)
    assert len(cell.notes) == 1
    assert all(part in cell.notes[0] for part in ("not updated", reason, "run.weights"))


def test_a_value_that_cannot_be_sent_costs_nothing_else(trainer):
    @trainer.run
    def cell():
        def job():
            train()
            return {"file": open(os.devnull)} if nbddp.is_main() else 5

        run = launch(job)
        assert opt.state and same(run.weights, snapshot(model)) and len(run.metrics["loss"]) == 3
        assert run.rank_values[1] == 5
        with pytest.raises(RuntimeError, match="could not be sent"):
            run.value

    assert len(cell.notes) == 1 and "['file'] -> _io.TextIOWrapper" in cell.notes[0]


def test_one_line_names_what_else_rank_zero_changed(nb):
    @nb.run
    def cell():
        global best, cfg, data, losses, read_only
        losses, cfg, data, best, read_only = [], {"inner": {"lr": 1}}, torch.zeros(100_000), 0, [1]

        def job(history):
            global best
            best = read_only[0]
            losses.append(1), history.append(1)
            cfg["inner"]["lr"] = 2
            data[-1] = 1

        launch(job, [])
        assert (losses, cfg, best) == ([], {"inner": {"lr": 1}}, 0) and not data.any()

    (note,) = cell.notes
    assert all(name in note for name in ("losses", "cfg['inner']", "data", "best", "history", "Return")), note
    assert "read_only" not in note


def test_a_dropped_model_is_freed(trainer):
    @trainer.run
    def _():
        global opt
        import weakref

        launch(train)
        reference = weakref.ref(model)
        del model, opt  # noqa: F821
        assert reference() is None


def test_a_returned_optimizer_points_at_the_returned_model(trainer):
    @trainer.run
    def _():
        returned, made = launch(lambda: (model, torch.optim.Adam(model.parameters()))).value
        assert returned is model and made.param_groups[0]["params"][0] is model.body.weight


def test_what_getstate_leaves_out_stays_as_it_is_in_the_notebook(trainer):
    @trainer.run
    def _():
        global opt

        class Caching(Net):
            def __getstate__(self):
                return {**vars(self), "cache": None}

        model = Caching()
        model.cache, opt = "live", torch.optim.Adam(model.parameters())
        names = set(vars(model))
        launch(lambda: (train(), model.eval()))
        assert model.cache == "live" and not model.training and set(vars(model)) == names
