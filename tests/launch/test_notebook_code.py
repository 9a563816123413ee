"""Ordinary notebook code runs on the ranks unchanged."""

import pytest


def test_ranks_have_torchruns_variables_and_the_notebooks_surroundings(nb, tmp_path):
    @nb.run
    def _():
        os.environ["SET_IN_NOTEBOOK"] = "yes"
        run = launch(lambda: (dict(os.environ), os.getcwd(), dist.get_backend()), nprocs=3, env={"EXTRA": 1})
        del os.environ["SET_IN_NOTEBOOK"]
        for rank, (env, folder, backend) in enumerate(run.rank_values):
            assert {env[name] for name in ("RANK", "LOCAL_RANK", "ROLE_RANK")} == {str(rank)}
            assert {env[name + "WORLD_SIZE"] for name in ("", "LOCAL_", "ROLE_")} == {"3"}
            assert (env["GROUP_RANK"], env["GROUP_WORLD_SIZE"], env["MASTER_ADDR"]) == ("0", "1", "127.0.0.1")
            assert env["TORCHELASTIC_USE_AGENT_STORE"] == "False" and env["TORCHELASTIC_RUN_ID"]
            assert (env["SET_IN_NOTEBOOK"], env["EXTRA"], folder, backend) == ("yes", "1", os.getcwd(), "gloo")
        assert launch(lambda: os.environ.get("SET_IN_NOTEBOOK")).value is None and "RANK" not in os.environ


def test_arguments_and_spawn(nb):
    @nb.run
    def _():
        def job(rank, a, *, b):
            return rank, a, b

        assert nbddp.spawn(job, [1], 2, kwargs={"b": 2}, devices="cpu").rank_values == [(0, 1, 2), (1, 1, 2)]
        import functools

        assert launch(functools.partial(job, 5, b=7), 6).value == (5, 6, 7)
        assert nbddp.notebook_launch(dist.get_world_size, devices="cpu").value == 1


@pytest.mark.slow
def test_torch_settings_made_in_the_notebook(new_kernel):
    @new_kernel().run
    def _():
        import warnings

        import torch._dynamo
        from torch.backends import cudnn

        def settings():
            warnings.warn("filtered in the notebook")
            return (
                torch.ones(1).dtype,
                torch.get_float32_matmul_precision(),
                cudnn.benchmark,
                cudnn.allow_tf32,
                torch.backends.cudnn.deterministic,
                torch.backends.cuda.matmul.allow_tf32,
                torch.backends.cuda.flash_sdp_enabled(),
                torch.backends.mkldnn.enabled,
                torch.get_deterministic_debug_mode(),
                torch.is_anomaly_enabled(),
                torch.is_grad_enabled(),
                torch._dynamo.config.suppress_errors,
                repr(torch.tensor(1 / 3)),
            )

        warnings.filterwarnings("ignore", "filtered in")
        defaults = settings()
        assert launch(settings).value == defaults
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("medium")
        cudnn.benchmark, cudnn.allow_tf32, cudnn.deterministic = True, False, True
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.mkldnn.enabled = False
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.set_anomaly_enabled(True)
        torch.set_grad_enabled(False)
        torch._dynamo.config.suppress_errors = True
        torch.set_printoptions(precision=2)
        run = launch(settings)
        assert run.value == settings() and run.output() == ""
        assert all(new != old for new, old in zip(run.value, defaults))

        if hasattr(cudnn, "conv"):
            torch.backends.cudnn.conv.fp32_precision = "tf32"  # after which torch refuses to read allow_tf32
            assert launch(lambda: torch.backends.cudnn.conv.fp32_precision).value == "tf32"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_notebook_dataset_and_a_lambda_collate_with_loader_workers(nb, context):
    nb.run(f"""
        from collections import namedtuple
        from torch.utils.data import DataLoader, Dataset
        Batch, SCALE = namedtuple("Batch", "x"), 10

        class Squares(Dataset):
            def __len__(self): return 6
            def __getitem__(self, index): return torch.tensor(index * index * SCALE)

        collate = lambda items: Batch(torch.stack(items))
        batches = DataLoader(
            Squares(), 3, collate_fn=collate, num_workers=1, multiprocessing_context={context!r},
            persistent_workers=True,
        )
        run = launch(lambda: [batch.x.tolist() for batch in batches], nprocs=1)
        assert run.value == [[0, 10, 40], [90, 160, 250]]
    """)


def test_a_loader_whose_workers_already_run_in_the_notebook(nb):
    @nb.run
    def cell():
        global multiprocessing
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
        batches = torch.utils.data.DataLoader(range(4), 2, **workers)
        total = lambda: sum(int(batch.sum()) for batch in batches)
        assert total() == launch(total).value == total() == 6
        batches._iterator._shutdown_workers()
        import multiprocessing.process

    assert cell.notes == []


def test_torch_save_and_load_of_a_whole_notebook_model(trainer):
    @trainer.run
    def _():
        def round_trip():
            net = nbddp.prepare(model)
            for saved in (model, net):
                torch.save(saved, f"{nbddp.rank()}.pt")
                loaded = torch.load(f"{nbddp.rank()}.pt", weights_only=False)
                assert type(loaded) is type(model) and torch.equal(loaded(X), model(X))
            gathered = [None, None]
            dist.all_gather_object(gathered, model)

        launch(round_trip)
        assert type(torch.load("1.pt", weights_only=False)) is Net
        assert launch(lambda: type(torch.load("0.pt", weights_only=False))).value is Net


def test_code_that_needs_its_own_source(nb):
    @nb.run
    def _():
        import inspect

        def double(x):
            return 2 * x

        assert launch(lambda: inspect.getsource(double)).value == inspect.getsource(double)


def test_sets_have_one_order_on_all_ranks(nb):
    @nb.run
    def _():
        words = {f"word{n}" for n in range(50)}
        orders = launch(lambda: (list(words), list({f"other{n}" for n in range(50)})), nprocs=3).rank_values
        assert orders[0] == orders[1] == orders[2]


def test_what_else_notebooks_define(nb):
    @nb.run
    def _():
        global AttrDict, unnamed
        import abc
        import argparse
        import collections
        import contextlib
        import dataclasses
        import enum
        import functools
        import logging
        import pathlib
        import re
        import typing
        import xml.dom.minidom

        import pandas as pd
        from sklearn.preprocessing import StandardScaler

        class Mode(enum.Enum):
            TRAIN = 1

            def label(self):
                return self.name.lower()

        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            mode: Mode = Mode.TRAIN
            sizes: list = dataclasses.field(default_factory=lambda: [1, 2])
            root: pathlib.Path = pathlib.Path("data")

        class Point(typing.NamedTuple):
            x: int

        T, Id, REGISTRY = typing.TypeVar("T"), typing.NewType("Id", int), {}

        class Base(abc.ABC, typing.Generic[T]):
            def __init_subclass__(cls):
                REGISTRY[cls.__name__] = cls

            @abc.abstractmethod
            def size(self) -> Id: ...
            @functools.cached_property
            def doubled(self):
                return 2 * self.size()

        class Child(Base[int]):
            def size(self):
                return Id(super().size() or 4)

        class Reopens:
            def __init__(self):
                self.lock = threading.Lock()

            def __getstate__(self):
                return {"saved": True}

            def __setstate__(self, state):
                self.lock = threading.Lock()

        class Clamp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clamp(0, 1)

            @staticmethod
            def backward(ctx, grad):
                return 3 * grad

        class AttrDict(dict):
            __getattr__ = dict.get

        @functools.lru_cache(maxsize=8)
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        @functools.singledispatch
        def kind(x):
            return "any"

        kind.register(int, lambda x: "int")

        @contextlib.contextmanager
        def scope():
            yield 5

        def counter():
            count = 0

            def step():
                nonlocal count
                count += 1

            return step, lambda: count

        import threading

        cfg, point, reopens, (step, count) = Config(), Point(1), Reopens(), counter()
        args, groups = argparse.Namespace(lr=0.1), collections.defaultdict(lambda: [0])
        frame = pd.DataFrame({"a": [1.0, 3.0], "b": ["x", "y"]})
        scaler, rng, generator = StandardScaler().fit(frame[["a"]]), np.random.default_rng(0), torch.Generator()
        pattern, logger, out = re.compile("a+"), logging.getLogger("mine"), sys.stdout
        by_name, relu, device = "unnamed", torch.ops.aten.relu.default, torch.device("cuda:0")
        np.save("big.npy", np.arange(100))
        mapped = np.load("big.npy", mmap_mode="r")[10::2]

        def unnamed():
            return 6

        def job():
            x = torch.ones(1, requires_grad=True)
            Clamp.apply(x).backward()
            step(), step()
            with scope() as five, reopens.lock:
                print(end="", file=out)

            class Local:
                lr = args.lr

            return [
                dataclasses.replace(cfg, sizes=[3]),
                cfg.mode.label(),
                point._replace(x=2),
                Child().doubled,
                REGISTRY["Child"],
                x.grad.item(),
                fib(20),
                kind(1),
                five,
                count(),
                Local.lr,
                groups["k"],
                frame.groupby("b").a.sum().to_dict(),
                scaler.transform(frame[["a"]]).tolist(),
                rng.random(),
                torch.rand((), generator=generator).item(),
                bool(pattern.match("aa")),
                logger.name,
                xml.dom.minidom.parseString("<a/>").firstChild.tagName,
                globals()[by_name](),
                eval("args").lr,
                relu(torch.tensor(-1)).item(),
                type(mapped),
                mapped[:2].tolist(),
            ]

        for *on_ranks, here in zip(*launch(job).rank_values, job(), strict=True):
            assert on_ranks == [here, here], (on_ranks, here)
        assert launch(lambda: device).value == torch.device("cpu")
