"""accelerate, transformers, PEFT and Lightning, unchanged: ranks with different data end with equal weights."""

import pytest
from cell_code import cell_text

pytestmark = pytest.mark.frameworks

WAYS = pytest.mark.parametrize("way", ["launch(job);", "%%ddp 2 --devices cpu\njob();"], ids=["launch", "cell"])


@cell_text
def COMMON():
    global DataLoader, check_together, data, watch
    from torch.utils.data import DataLoader, TensorDataset

    data = TensorDataset(X, Y)

    def watch(module):
        seen = []
        return seen, module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].sum().item()))

    def check_together(model, watched):
        seen, hook = watched
        hook.remove()
        (ours, our_data), (theirs, their_data) = nbddp.gather((snapshot(model), seen))
        assert same(ours, theirs) and our_data != their_data
        nbddp.is_main() and torch.save(ours, "trained.pt")


@cell_text
def LANGUAGE():
    global Trainer, TrainingArguments, job, model
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]

    def job(adapt=lambda model: model):
        trained = adapt(model)
        args = TrainingArguments("out", num_train_epochs=1, logging_steps=2, report_to=[])
        watched = watch(model.transformer.wte)
        trainer = Trainer(trained, args, train_dataset=texts, eval_dataset=texts)
        trainer.train(), trainer.evaluate()
        check_together(model, watched)
        return trained


@cell_text
def LIGHTNING():
    global L, model
    import lightning as L

    class Lit(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            loss = F.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model = Lit()


@pytest.fixture
def user(trainer):
    trainer.run(COMMON)
    return trainer


def trains(kernel, way, metric, bar=None):
    """Twice, since the second time meets what the first left. Gives the last run's steps of the metric."""
    for _ in range(2):
        kernel.run("before = snapshot(model)")
        cell = kernel.run(way)
        assert cell.notes == [] and (bar is None or bar in cell.pages[-1]), cell.stderr
        kernel.run("assert same(torch.load('trained.pt'), snapshot(model)) and not same(before, snapshot(model))")
    return kernel.value(f"nbddp.last_run().metrics.steps({metric!r})")


@WAYS
def test_accelerate(user, way):
    @user.run
    def _():
        global job
        from accelerate import Accelerator
        from accelerate.utils import tqdm

        def job():
            accelerator, watched = Accelerator(), watch(model)
            net, optimizer, batches = accelerator.prepare(model, opt, DataLoader(data, 16, shuffle=True))
            for x, y in tqdm(batches):
                loss = F.mse_loss(net(x), y)
                optimizer.zero_grad(), accelerator.backward(loss), optimizer.step()
                accelerator.log({"loss": loss, "text": "no number"})
            check_together(model, watched)

    assert len(trains(user, way, "loss", "5/5")) == 5 and user.value("int(opt.state[model.head.bias]['step'])") == 10


@WAYS
def test_the_transformers_trainer(user, way):
    user.run(LANGUAGE)
    assert len(trains(user, way, "loss", "4/4")) == 2 and user.value("'eval_loss' in nbddp.last_run().metrics")
    user.run("model.generate(torch.ones(1, 2, dtype=int), max_new_tokens=2)")


@pytest.mark.parametrize("way", ["tuned = launch(job, adapt).value", "%%ddp 2 --devices cpu\ntuned = job(adapt)"])
def test_a_peft_adapter_added_in_the_ranks(user, way):
    user.run(LANGUAGE)
    user.run("import peft\nadapt = lambda model: peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))")
    user.run(way)

    @user.run
    def _():
        assert same(torch.load("trained.pt"), snapshot(model)) and tuned.get_base_model() is model  # noqa: F821
        assert any("lora_B" in name and each.any() for name, each in model.named_parameters())
        tuned.merge_and_unload().generate(torch.ones(1, 2, dtype=int), max_new_tokens=2)  # noqa: F821


@WAYS
@pytest.mark.parametrize("options", ["", "devices=2, strategy='ddp_notebook'"])
def test_lightnings_trainer(user, way, options):
    user.run(LIGHTNING)
    user.run(f"""
        def job():
            watched = watch(model.net)
            for _ in range(2):
                trainer = L.Trainer(max_epochs=1, log_every_n_steps=1, enable_checkpointing=False, {options})
                trainer.fit(model, DataLoader(data, 16, shuffle=True))
            check_together(model, watched)
    """)
    assert len(trains(user, way, "loss", "5/5")) == 10


@WAYS
def test_fabric(user, way):
    @user.run
    def _():
        global job
        import lightning as L

        def job():
            fabric, watched = L.Fabric(), watch(model)
            fabric.launch()
            net, optimizer = fabric.setup(model, opt)
            for x, y in fabric.setup_dataloaders(DataLoader(data, 16)):
                loss = F.mse_loss(net(x), y)
                optimizer.zero_grad(), fabric.backward(loss), optimizer.step()
                fabric.log("loss", loss)
            check_together(model, watched)

    assert len(trains(user, way, "loss")) == 5


def test_what_was_set_up_in_the_kernel_is_refused_with_the_line_to_move(new_kernel):
    kernel = new_kernel()
    kernel.run("import lightning as L\nfrom accelerate import Accelerator\nfrom transformers import TrainingArguments")
    for line in ("made = Accelerator()", "made = TrainingArguments('out')", "made = L.Trainer()", "made = L.Fabric()"):
        kernel.run(f"x = 1\n{line}")
        for way in ("launch(lambda: made.device)", "%%ddp 2 --devices cpu\nmade"):
            said = kernel.fail(way, "TypeError").error["evalue"]
            assert f"Move `{line}` (Cell In[" in said and "line 2)" in said


@pytest.mark.parametrize(
    "call",
    [
        "launch(lambda: Accelerator() and None, env={'ACCELERATE_USE_CPU': 'false'})",
        "launch(lambda: L.Fabric(devices=1) and None)",
        "launch(lambda: L.Trainer(devices=1, max_steps=1, logger=False).fit(model, DataLoader(data)))",
    ],
)
def test_one_that_believes_it_is_alone_gets_a_warning(user, call):
    user.run(LIGHTNING)
    note, *_ = user.run(f"from accelerate import Accelerator\n{call}").notes
    assert "believes that it is alone" in note


def test_nbddps_loader_is_not_sharded_again(user):
    user.run(LIGHTNING)

    @user.run
    def _():
        from accelerate import Accelerator

        def job():
            (fabric := L.Fabric()).launch()
            for wrap in (Accelerator().prepare, fabric.setup_dataloaders):
                seen = nbddp.gather(torch.cat(list(wrap(nbddp.loader(range(160), 16, shuffle=True)))), cat=True)
                assert sorted(seen.tolist()) == list(range(160))
            trainer = L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
            trainer.fit(model, nbddp.loader(data, 16, shuffle=True))
            return trainer.global_step

        assert launch(job).value == 10


def test_hugging_face_streams_give_each_row_once_whether_or_not_they_are_split(trainer):
    @trainer.run
    def _():
        import datasets
        from datasets.distributed import split_dataset_by_node

        def rows(shards):
            yield from ({"x": shard * 10 + at} for shard in shards for at in range(2 * shard + 4))

        def epochs(shards, split, workers):
            stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"shards": list(range(shards))})
            stream = stream.shuffle(seed=0, buffer_size=8)
            stream = split_dataset_by_node(stream, nbddp.rank(), 2) if split else stream
            net, batches, orders = nbddp.prepare(model), nbddp.loader(stream, 1, num_workers=workers), []
            for epoch in range(2):
                batches.dataset.set_epoch(epoch)
                seen = []
                for batch in batches:
                    net(X[batch["x"]]).sum().backward(), opt.step()
                    seen += batch["x"].tolist()
                orders.append(nbddp.gather(seen, cat=True))
                assert sorted(orders[-1]) == [each["x"] for each in rows(range(shards))], (shards, split, workers)
            assert orders[0] != orders[1]

        launch(lambda: [epochs(*way) for way in [(4, False, 0), (4, True, 0), (3, True, 0), (4, True, 4)]])
