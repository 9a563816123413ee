"""`run.speed`: its verdicts on known times, and on real loops with a planted cause."""

import pickle
import random

import pytest
from cell_code import cell_text

from nbddp._protocol import messages
from nbddp._rank.loop.timing import is_sampled
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.speed import Speed
from nbddp._run.status import Status


def job_with(work, size=4, steps=60, transfer=1):
    """`work(step, rank)` gives the time for data and for computing. All ranks then wait for the last."""
    job = Job(Description("train", "here", size), Status(size))
    for step in range(steps):
        own = [work(step, rank) for rank in range(size)]
        total = max(map(sum, own)) + transfer
        for view, (data, compute) in zip(job.status.ranks, own, strict=True):
            times = [messages.StepTime(step, total, data, total - data - compute)]
            view.hear(messages.Heartbeat(step, step, {}, messages.Usage(0), [], None, step_times=times))
    return job


@pytest.mark.parametrize(
    ("work", "bottleneck", "rank", "words"),
    [
        (lambda step, rank: (1, 20), "compute", None, "Computing takes 91%"),
        (lambda step, rank: (1, 20 + random.Random(f"{step} {rank}").random() * 4), "compute", None, "no wait"),
        (lambda step, rank: (9, 10), "data", None, "data takes 45%"),
        (lambda step, rank: (200 if step % 4 == 0 else 0, 10), "data", None, "num_workers"),
        (lambda step, rank: (40 if step % 4 == rank else 0, 10), "data", None, "num_workers"),
        (lambda step, rank: (0, 1), "communication", None, "no_sync"),
        (lambda step, rank: (0, 19 if rank == 2 else 9), "straggler", 2, "rank 2 for 50% of a step: check whether"),
        (lambda step, rank: (10 if rank == 3 else 0, 9), "straggler", 3, "its loader is slower"),
        (lambda step, rank: (0, 20 if step % 4 == rank else 9), "straggler", None, "which varies"),
        (lambda step, rank: (0, 500 if rank == 0 and step % 5 == 0 else 20), "compute", None, "Computing takes 95%"),
    ],
    ids=["even", "jitter", "data", "bursts", "stalls in turns", "transfer", "slow", "slow loader", "turns", "saving"],
)
def test_verdicts(work, bottleneck, rank, words):
    speed = Speed(job_with(work))
    assert (speed.bottleneck, speed.slowest_rank) == (bottleneck, rank)
    assert words in repr(speed) and words in speed._repr_html_()
    assert bool(speed._warning()) == (bottleneck != "compute")


def test_shares_tell_the_straggler_from_the_transfer():
    speed = Speed(job_with(lambda _, rank: (1, 7 if rank else 3), size=2, transfer=2))
    assert speed.shares == [
        pytest.approx({"data": 0.1, "compute": 0.3, "communication": 0.2, "straggler": 0.4}),
        pytest.approx({"data": 0.1, "compute": 0.7, "communication": 0.2, "straggler": 0.0}),
    ]


def test_few_steps_give_no_verdict_and_many_take_no_more_room():
    speed = Speed(job_with(lambda *_: (9, 1), steps=9))
    assert (speed.bottleneck, speed.slowest_rank, speed.shares) == (None, None, []) and "too few" in repr(speed)
    job = job_with(lambda step, _: (9 if step < 1000 else 0, 9), size=1, steps=1200, transfer=0)
    assert Speed(job).bottleneck == "compute" and len(pickle.dumps(job.status.ranks[0].step_times)) < 6000


def test_no_period_hides_from_the_sample():
    sampled = [step for step in range(100, 100_000) if is_sampled(step)]
    assert len(sampled) / 100_000 == pytest.approx(1 / 16, rel=0.1)
    for period in (2, 3, 4, 8, 16, 50):
        assert sum(step % period == 0 for step in sampled) / len(sampled) == pytest.approx(1 / period, rel=0.25)


# On a busy machine a step takes up to 40 ms by itself, which a planted cause must outweigh.
@cell_text
def PLANTED():
    global DataLoader, Slow, planted, slow_transfer, verdict
    from torch.utils.data import DataLoader

    class Slow(torch.utils.data.Dataset):
        def __init__(self, seconds, length=24):
            self.seconds, self.length = seconds, length

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            time.sleep(self.seconds[nbddp.rank()])
            return torch.randn(4, 6)

    def slow_transfer(_, bucket):
        averaged = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return averaged.then(lambda done: time.sleep(0.1) or done.value()[0] / nbddp.world_size())

    def planted(data=(0, 0), compute=(0.005, 0.005), hook=None, make=None, steps=24, each=id, after=id):
        net = DDP((make() if make else nn.Linear(6, 1)).to(nbddp.device()))
        opt = torch.optim.SGD([each for each in net.parameters() if each.requires_grad], 0.01)
        hook and net.register_comm_hook(None, hook)
        for step, x in enumerate(DataLoader(Slow(data, steps), None)):
            time.sleep(compute[nbddp.rank()])
            loss = net(x.to(nbddp.device())).sum()
            each(loss.detach())
            opt.zero_grad(), loss.backward(), opt.step()
            after(step)

    def verdict(run):
        print(run.speed)
        return run.speed.bottleneck, run.speed.slowest_rank


def test_planted_causes(nb):
    nb.run(PLANTED)
    cell = nb.run("run = launch(planted, (0.1, 0.1))\nassert verdict(run) == ('data', None)")
    assert "num_workers" in cell.pages[-1] and not cell.notes
    nb.run("assert verdict(launch(planted, kwargs=dict(hook=slow_transfer))) == ('communication', None)")
    cell = nb.run("%%ddp 2 --devices cpu\nplanted(compute=(0.005, 0.1))")
    assert "wait for rank 1" in cell.pages[-1]
    nb.run("assert verdict(nbddp.last_run()) == ('straggler', 1)")
    nb.run("%%ddp\nplanted(steps=8)")
    nb.run("assert verdict(nbddp.last_run()) == (None, None)")


@cell_text
def FED_BY_HAND():
    global fed_by_hand
    import contextlib

    def fed_by_hand(micro=1):
        def make_batch():
            time.sleep(0.1 / micro)
            return torch.randn(4, 6, device=nbddp.device())

        net = DDP(nn.Linear(6, 1).to(nbddp.device()))
        opt, batches = torch.optim.SGD(net.parameters(), 0.01), (make_batch() for _ in range(10**6))
        for at in range(1, 26 * micro + 1):
            with net.no_sync() if at % micro else contextlib.nullcontext():
                net(next(batches)).sum().backward()
            if not at % micro:
                opt.step(), opt.zero_grad()


def test_a_slow_generator_is_a_wait_for_data(nb):
    nb.run(PLANTED + FED_BY_HAND)
    cell = nb.run("run = launch(fed_by_hand, 8)\nassert verdict(run) == ('data', None)")
    assert "in a generator" in cell.pages[-1]  # which the first of eight batches alone would not give


def test_the_compiler_is_no_advice_for_batches_that_are_made_by_hand():
    def verdict(gpus=None, **measured):
        job = Job(Description("train", "here", 1, gpus), Status(1))
        job.status.ranks[0].step_times = [messages.StepTime(step, 10, 0, 0, **measured) for step in range(20)]
        return Speed(job).bottleneck, repr(Speed(job))

    assert verdict(lead=9, iterating=0.8)[0] == verdict(iterating=0.8)[0] == "data"
    for bottleneck, text in (verdict(lead=9), verdict(lead=9, iterating=0.1)):
        assert bottleneck == "compute" and "own code takes 90%" in text and "torch.compile" not in text
    assert verdict([0], lead=1, iterating=0.8)[0] == "compute"  # the device is busy while the generator runs
    assert "includes making the batches" in verdict([0], iterating=0.8)[1]
    assert "no wait stands out" in verdict(lead=1)[1]


@pytest.mark.slow
def test_a_healthy_loop_stays_quiet_through_warm_up_evaluation_and_saving(nb):
    nb.run(PLANTED)

    @nb.run
    def cell():
        def chores(step):
            if step == 0 and nbddp.is_main():
                time.sleep(0.5)
            if step % 8 == 3:
                for _ in DataLoader(Slow((0.03, 0.03), 5), None):
                    pass
            if step % 8 == 5:
                nbddp.save({"ballast": torch.zeros(2_000_000)})
            if step % 8 == 7 and nbddp.is_main():
                time.sleep(0.4)  # as with torch.save

        run = launch(planted, (0, 0), (0.1, 0.1), kwargs=dict(steps=40, after=chores), run_dir="run")
        assert verdict(run) == ("compute", None) and all(each["data"] < 0.1 for each in run.speed.shares)

    assert not any("of a step" in page for page in cell.pages) and len(cell.pages) > 2


@pytest.mark.slow
def test_a_straggler_is_found_wherever_the_others_wait_for_it(nb):
    nb.run(PLANTED)

    @nb.run
    def _():
        from torch.utils.checkpoint import checkpoint

        class Checkpointed(nn.Linear):
            def forward(self, x):
                return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)

        def with_statistics():
            return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))

        for options in (dict(each=dist.all_reduce), dict(make=with_statistics), dict(make=lambda: Checkpointed(6, 1))):
            run = launch(planted, (0.1, 0), kwargs=options)
            assert verdict(run) == ("straggler", 0) and "its loader" in repr(run.speed), options
        assert verdict(launch(planted, (0.1,), nprocs=1)) == ("data", None)


@pytest.mark.slow
def test_with_workers_accumulation_ddps_options_and_the_compiler(nb):
    nb.run(PLANTED)

    @nb.run
    def cell():
        import contextlib

        def job(wrap=lambda each: each, micro=1, **options):
            net = DDP(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 1)), **options)
            opt, forward = torch.optim.SGD(net.parameters(), 0.01), wrap(net)
            step = wrap(opt.step)
            for at, x in enumerate(DataLoader(Slow((0, 0), 24 * micro), None, num_workers=1), 1):
                with net.no_sync() if at % micro else contextlib.nullcontext():
                    forward(x).sum().backward()
                if not at % micro:
                    step(), opt.zero_grad(), time.sleep(0.1 * nbddp.rank())

        for options in (
            dict(micro=2, find_unused_parameters=True),
            dict(static_graph=True, gradient_as_bucket_view=True),
            dict(wrap=lambda each: torch.compile(each, backend="eager")),
        ):
            assert verdict(launch(job, kwargs=options, display="none")) == ("straggler", 1), options

    assert "recompile" not in cell.stderr and "nbddp/" not in cell.stderr, cell.stderr


@pytest.mark.gpu(count=2)
def test_on_a_device(nb):
    nb.run(PLANTED + FED_BY_HAND)

    @nb.run
    def _():
        assert verdict(launch(planted, (0.1, 0.1), devices=None)) == ("data", None)
        assert verdict(launch(fed_by_hand, devices=None)) == ("data", None)
        assert verdict(launch(planted, (0, 0), (0, 0.1), devices=None)) == ("straggler", 1)


@pytest.mark.gpu(simulated=True)
def test_on_a_device_the_times_are_the_devices_and_nothing_waits_for_it(nb):
    nb.run(PLANTED)

    @nb.run
    def _():
        import simdevice

        def run_ahead(step):
            """Each step is queued while the device is still busy, so the loader's time leaves it idle for none."""
            assert step == 0 or simdevice.faults.queued, "something has waited for the device"
            simdevice.resume()
            time.sleep(0.001)
            simdevice.stall()

        run = launch(planted, (0.02,), nprocs=1, kwargs=dict(after=run_ahead), devices=None)
        assert verdict(run) == ("compute", None) and run.speed.shares[0]["data"] < 0.1


@pytest.mark.gpu(simulated=True)
@pytest.mark.parametrize("method", ["record", "elapsed_time"])
def test_a_device_that_cannot_time_its_events_trains_on_and_counts_only_where_it_keeps_up(nb, method):
    nb.run(PLANTED)
    nb.run(f"method = {method!r}")

    @nb.run
    def _():
        global method
        import simdevice

        def job(lags):
            works = getattr(torch.sim.Event, method)

            def refuses(event, *args):
                if event._is_timed:
                    raise RuntimeError("Backend doesn't support elapsedTime.")
                return works(event, *args)

            setattr(torch.sim.Event, method, refuses)
            planted((0.05,), after=lambda _: (simdevice.resume(), lags and simdevice.stall()))
            simdevice.resume()

        assert verdict(launch(job, False, nprocs=1, devices=None)) == ("data", None)
        assert verdict(launch(job, True, nprocs=1, devices=None)) == (None, None)


@cell_text
def FRAMEWORKS():
    global with_lightning, with_trainer

    def with_trainer(data, compute):
        from transformers import Trainer, TrainingArguments

        class Model(nn.Linear):
            def forward(self, x, labels, **_):
                time.sleep(compute)
                return {"loss": super().forward(x).sum()}

        schedule = dict(eval_strategy="steps", eval_steps=8, save_steps=12, num_train_epochs=1)
        args = TrainingArguments("out", per_device_train_batch_size=1, report_to=[], **schedule)
        sets = dict(train_dataset=Slow(data, 48), eval_dataset=Slow((0.02, 0.02), 8))
        Trainer(Model(6, 1), args, lambda rows: {"x": rows[0], "labels": torch.ones(1).long()}, **sets).train()

    def with_lightning(data, compute):
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(6, 1)

            def training_step(self, x):
                time.sleep(compute)
                return self.net(x).sum()

            def validation_step(self, x):
                self.net(x)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        loaders = DataLoader(Slow(data, 24)), DataLoader(Slow((0.02, 0.02), 8))
        lightning.Trainer(max_epochs=2, val_check_interval=8, logger=False).fit(Model(), *loaders)


@pytest.mark.frameworks
def test_under_trainer_and_lightning(nb):
    nb.run(PLANTED + FRAMEWORKS)
    for framework in ("with_trainer", "with_lightning"):
        for arguments, expected in [
            ("(0.05, 0.05), 0", ("data", None)),
            ("(0, 0.05), 0", ("straggler", 1)),
            ("(0, 0), 0.06", ("compute", None)),
        ]:
            nb.run(f"%%ddp 2 --devices cpu\n{framework}({arguments})")
            nb.run(f"assert verdict(nbddp.last_run()) == {expected}, {framework!r}")
