"""prepare, loader, log and the collectives: in a launch, alone in the kernel, and under torchrun."""

import json
import subprocess
import sys

import pytest
from cell_code import cell_text


def test_who_am_i(nb):
    @nb.run
    def _():
        who = lambda: (nbddp.rank(), nbddp.local_rank(), nbddp.world_size(), nbddp.is_main(), nbddp.scale_lr(1, 64))
        assert who() == (0, 0, 1, True, 0.25)
        assert launch(who).rank_values == [(0, 0, 2, True, 0.5), (1, 1, 2, False, 0.5)]
        assert launch(nbddp.device).value == torch.device("cpu")


@pytest.mark.anywhere
def test_collectives(nb):
    @nb.run
    def _():
        def job():
            rank = nbddp.rank()
            with nbddp.main_first():
                found = os.path.exists("cache")
                time.sleep(0.1 * nbddp.is_main())
                open("cache", "w").close()
            joined = nbddp.gather({"t": torch.full((rank + 1,), rank), "a": np.ones(rank), "l": [rank]}, cat=True)
            return dict(
                found=found,
                first=nbddp.broadcast({"rank": rank}),
                all=nbddp.gather(rank),
                joined=(joined["t"].tolist(), joined["a"].tolist(), joined["l"]),
                mean=nbddp.mean(rank),
                weighted=nbddp.mean(torch.tensor([rank or torch.nan, 1.0]), weight=rank * 3).tolist(),
            )

        for rank, got in enumerate(launch(job, nprocs=3).rank_values):
            assert got.pop("weighted") == pytest.approx([5 / 3, 1])
            joined = [0, 1, 1, 2, 2, 2], [1, 1, 1], [0, 1, 2]
            assert got == dict(found=rank > 0, first={"rank": 0}, all=[0, 1, 2], joined=joined, mean=1)
        assert job()["all"] == [0]


@pytest.mark.anywhere
def test_log_averages_the_ranks_at_each_step(nb):
    @nb.run
    def _():
        def job():
            value = torch.tensor([float(nbddp.rank())], requires_grad=True)
            for step in range(3):
                nbddp.log({"train/loss": value + step}, lr=np.float32(0.5))
            if nbddp.is_main():
                nbddp.log(accuracy=1, step=40)
                nbddp.log(accuracy=float("inf"))

        job()
        metrics = launch(job).metrics
        assert dict(metrics) == {"train/loss": [0.5, 1.5, 2.5], "lr": [0.5] * 3, "accuracy": [1, float("inf")]}
        assert metrics.steps("accuracy") == [40, 41] and metrics.steps("lr") == [0, 1, 2]
        table = metrics.to_pandas()
        assert list(table) == ["name", "step", "rank", "value", "time"] and len(table) == 14
        assert table.query("name == 'train/loss' and rank == 1").value.tolist() == [1, 2, 3]
        assert abs(table.time.max() - time.time()) < 600
        assert [axes.lines[0].get_ydata().tolist() for axes in metrics.plot("lr").axes] == [[0.5] * 3]
        with pytest.raises(KeyError, match="logged: train/loss"):
            metrics["loss"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("log(0.5)", "needs a name"),
        ("log('loss', 0.5)", "needs a name"),
        ("log({'loss': 0.5}, 10)", "step=10"),
        ("log(loss=torch.ones(2))", "mean"),
        ("log(loss='0.5')", "is a str"),
        ("log(loss=1, step=0.5)", "whole number"),
        ("prepare(torch.optim.SGD([torch.ones(1)]))", "needs no preparing"),
        ("prepare(nn.Linear(1, 1), torch.optim.SGD([torch.ones(1)]))", "one model at a time"),
        ("prepare(nn.Linear(1, 1), find_unused=True)", "find_unused_parameters"),
        ("loader([1], 0)", "at least 1"),
        ("loader(iter([1]), 1)", "IterableDataset"),
        ("loader(nbddp.loader([1], 1), 1)", "an nbddp.loader already"),
        ("loader([1], 1, sampler=[0], shuffle=True)", "shuffle"),
        ("loader([1], 1, exact=True, drop_last=True)", "one of them"),
        ("gather(1, cat=True)", "Leave cat out"),
    ],
)
def test_mistakes_show_in_the_kernel_too(nb, call, words):
    nb.run(f"with pytest.raises((TypeError, ValueError), match={words!r}): nbddp.{call}")


@pytest.mark.parametrize("run", ["job()", "launch(job)"])
def test_the_wrapper_looks_like_the_model(trainer, run):
    trainer.run(f"""
        Net.describe, model.config = lambda self: self.config, "small"
        model.norm = nn.BatchNorm1d(1)

        def job():
            weight = model.body.weight
            net = nbddp.prepare(model)
            assert net.module is model and net.body.weight is weight and net.describe() == net.config == "small"
            assert nbddp.prepare(model) is net is nbddp.prepare(net)
            net.config = "large"
            assert model.config == "large" and type(copy.deepcopy(net)) is type(copy.deepcopy(model)) is Net
            outer = nn.ModuleDict(dict(inner=net))
            assert list(net.state_dict()) == list(model.state_dict())
            assert list(outer.state_dict()) == ["inner." + key for key in model.state_dict()]
            ways = (net, ""), (net, "module."), (outer, "inner."), (outer, "inner.module.")
            for number, (target, prefix) in enumerate(ways):
                state = {{prefix + key: torch.full_like(value, number) for key, value in model.state_dict().items()}}
                target.load_state_dict(state)
                assert (weight == number).all()
            outer.load_state_dict(outer.state_dict())
            with net.no_sync():
                net(X.to(weight)).sum().backward()

        {run}
    """)


def test_prepare_again_after_unfreezing_keeps_the_replicas_equal(trainer):
    @trainer.run
    def _():
        def job():
            model.body.requires_grad_(False)
            net = nbddp.prepare(model)
            fit(net, opt, 2)
            model.body.requires_grad_(True)
            assert nbddp.prepare(model) is net
            fit(net, opt, 2)
            return snapshot(model)

        values = launch(job, in_place=False).rank_values
        assert_close(values, [job()] * 2, check_device=False)


def test_rank_zero_evaluates_alone_through_batchnorm(trainer):
    @trainer.run
    def _():
        model = nn.Sequential(nn.BatchNorm1d(6), model)  # noqa: F823

        def job():
            net = nbddp.prepare(model)
            fit(net, opt, 2)
            if nbddp.is_main():
                with torch.no_grad():
                    return net.eval()(X)

        assert torch.equal(launch(job, timeout=20).value, model(X))


def test_frozen_models_chosen_submodules_and_ddp_options(trainer):
    @trainer.run
    def cell():
        class Gan:
            def __init__(self):
                self.generator, self.critic = Net(), Net()

            def distribute_models(self, update):
                self.generator = update(self.generator)

        def job():
            teacher = nbddp.prepare(Net().requires_grad_(False))
            gan = nbddp.prepare(Gan(), find_unused_parameters=True)
            assert gan.generator.find_unused_parameters and type(gan.critic) is Net
            nbddp.prepare(nn.BatchNorm1d(2), sync_batchnorm=True)
            return teacher(X)

        assert torch.equal(*launch(job).rank_values)

    assert "sync_batchnorm needs GPUs" in cell.stderr


def test_loader_shares_shuffles_and_pads(nb):
    @nb.run
    def _():
        data = torch.arange(11)
        read = lambda batches: [batch.tolist() for batch in batches]

        def job():
            torch.rand(nbddp.rank() + 1)
            batches = nbddp.loader(data, 2, shuffle=True)
            epochs = [read(batches), read(batches), read(nbddp.loader(data, 2, shuffle=True))]
            assert len(batches) == len(epochs[0]) == len(read(nbddp.loader(data, 1, limit=2))) == 2
            assert read(nbddp.loader(data, 2, drop_last=True)) == [[nbddp.rank(), nbddp.rank() + 3]]
            return [nbddp.gather(sum(epoch, []), cat=True) for epoch in epochs]

        epochs = launch(job, nprocs=3, seed=0).value
        assert all(len(epoch) == 12 and set(epoch) == set(range(11)) for epoch in epochs)
        assert len(set(map(tuple, epochs))) == 3
        assert launch(job, nprocs=3, seed=0).value == epochs != launch(job, nprocs=3, seed=1).value


def test_loader_batches_together_are_one_processs_batches(nb):
    @nb.run
    def _():
        def job(size):
            batches = nbddp.loader(torch.arange(24), size, shuffle=True)
            return [sorted(nbddp.gather(batch.tolist(), cat=True)) for batch in batches]

        assert launch(job, 2, nprocs=3, seed=5).value == launch(job, 6, nprocs=1, seed=5).value


def test_loader_exact_workers_and_streams(nb):
    @nb.run
    def _():
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(range(7))

        def job():
            exact = nbddp.loader(list(range(7)), 2, exact=True, num_workers=3)
            assert exact.num_workers == 1 and exact.persistent_workers
            streams = [nbddp.loader(Stream(), 2, exact=each) for each in (False, True)]
            loaders = exact, nbddp.loader(range(2), 2, exact=True), *streams
            return [nbddp.gather([int(x) for batch in batches for x in batch], cat=True) for batches in loaders]

        exact, tiny, padded, whole = launch(job, nprocs=3).value
        assert exact == whole == padded == list(range(7)) and tiny == [0, 1]


@cell_text
def SCRIPT():
    global json, model, nbddp, net, opt, seen, torch, x
    import json

    import torch

    import nbddp

    torch.manual_seed(nbddp.rank())
    model = torch.nn.Linear(2, 1)
    net, opt = nbddp.prepare(model), torch.optim.SGD(model.parameters(), 0.01)
    seen = []
    for x in nbddp.loader(torch.arange(16.0).view(8, 2), 2, shuffle=True):
        net(x).sum().backward()
        opt.step()
        nbddp.log(loss=1)
        seen += x[:, 0].tolist()

    class Uneven(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.arange(16.0, 32).view(8, 2).split([6, 2])[nbddp.rank()])

    scale = torch.nn.Parameter(torch.ones(()))
    opt = torch.optim.SGD([*model.parameters(), scale], 0.01)
    for x in nbddp.loader(Uneven(), 2):
        (model(x) * scale).sum().backward()
        opt.step()
        seen += x[:, 0].tolist()
    result = nbddp.gather([model.weight.tolist(), scale.item()]), nbddp.gather(seen, cat=True)
    if nbddp.is_main():
        print(json.dumps(result))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_the_helpers_under_torchrun(tmp_path, loopback_only):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*loopback_only, "env", "CUDA_VISIBLE_DEVICES=", "GLOO_SOCKET_IFNAME=lo", *command, "script.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    weights, seen = json.loads(done.stdout)
    assert weights[0] == weights[1] and sorted(seen) == list(range(0, 32, 2))


def test_a_model_and_a_loader_prepared_in_the_notebook_work_on_the_ranks(trainer):
    @trainer.run
    def _():
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 3)
        net, batches = nbddp.prepare(model).cpu(), nbddp.loader(range(4), 2)
        run = launch(lambda: (fit(net, opt, 3), [batch.tolist() for batch in batches])[1])
        assert run.rank_values == [[[0, 2]], [[1, 3]]]
        assert_close(model.state_dict(), alone.state_dict())


def test_a_look_at_one_batch_or_a_new_dataset_does_not_spoil_the_order(trainer):
    @trainer.run
    def _():
        def job():
            batches = nbddp.loader(list(range(20)), 10, shuffle=True)
            if nbddp.is_main():
                next(iter(batches))
            assert sorted(nbddp.gather(next(iter(batches)).tolist(), cat=True)) == list(range(20))
            opt.step()
            orders = [next(iter(batches)), *batches]
            orders += [batch for _ in range(2) for batch in nbddp.loader(list(range(20)), 10, shuffle=True)]
            return len({tuple(order.tolist()) for order in orders[1:]})

        assert launch(job).rank_values == [3, 3]


def test_what_is_set_on_the_wrapper_reaches_the_model(trainer):
    @trainer.run
    def _():
        model.dim = 128

        def job():
            net = nbddp.prepare(model)
            net.dim, net.classes = net.dim // 2, ["a"]
            net.register_buffer("seen", torch.ones(1))
            return len(nbddp.prepare(nn.Sequential(Net(), Net())))

        assert launch(job).value == 2 and (model.dim, model.classes, model.seen) == (64, ["a"], 1)


@pytest.mark.parametrize("extra", ["", "model.register_buffer('other', torch.ones(1))"])
def test_exact_predictions_through_batchnorm_after_training_are_one_processs(trainer, extra):
    trainer.run(f"""
        model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        {extra}

        def job(wrap):
            net = wrap(model)
            fit(net, opt, 3)
            if wrap is nbddp.prepare:
                with torch.no_grad():
                    outputs = [net.eval()(x) for x in nbddp.loader(X[:13], 2, exact=True)]
                return nbddp.gather(torch.cat(outputs), cat=True)

        plain = launch(job, DDP, nprocs=3, in_place=False)
        run = launch(job, nbddp.prepare, nprocs=3)
        assert_close(run.value, model(X[:13]))
        assert same(plain.weights, run.weights)
    """)


def test_a_gan_compiled_models_and_nested_state_dicts(trainer):
    @trainer.run
    def _():
        generator, critic = Net(), nn.Linear(1, 1)
        holder = nn.ModuleDict({"inner": generator})

        def job():
            make = nbddp.prepare(torch.compile(generator, backend="eager"))
            judge = nbddp.prepare(critic, gradient_as_bucket_view=True)
            opts = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (judge, make)]
            for x, y in nbddp.loader(torch.utils.data.TensorDataset(X, Y), 16, limit=3):
                for opt, loss in zip(opts, [lambda: judge(make(x).detach() - y), lambda: -judge(make(x))]):  # noqa: B023
                    opt.zero_grad(), loss().mean().backward(), opt.step()
            outer = nn.ModuleDict({"inner": make})
            assert outer.state_dict().keys() == holder.state_dict().keys()
            outer.load_state_dict(holder.state_dict()), holder.load_state_dict(outer.state_dict())
            return snapshot(generator), snapshot(critic)

        run = launch(job)
        assert all(map(same, *run.rank_values)) and set(run.all_weights) == {"holder", "critic"}
        assert same(run.value[0], snapshot(generator))


def test_rank_zero_may_evaluate_alone_on_the_training_loader(nb):
    @nb.run
    def _():
        def job():
            batches, orders = nbddp.loader(range(40), 4, shuffle=True), []
            for _ in range(3):
                orders.append(nbddp.gather(torch.cat(list(batches)), cat=True).tolist())
                with torch.no_grad():
                    nbddp.is_main() and list(batches)
            return orders

        orders = launch(job).value
        assert all(sorted(order) == list(range(40)) for order in orders) and orders[0] != orders[1] != orders[2]
