"""%%ddp --keep. devices/scenarios has what it saves."""

import pytest

pytestmark = pytest.mark.anywhere

KEEP = "%%ddp 2 --devices cpu --keep model,opt\ntrain()"


def test_a_model_that_a_cell_makes_stays_through_errors_until_it_is_pulled(trainer):
    trainer.run("alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 6)")
    trainer.run("start = snapshot(model); del model, opt")

    @trainer.run
    def _():
        global model, opt
        # %%ddp 2 --devices cpu --keep model --keep opt
        model = Net()
        model.load_state_dict(start)  # noqa: F821
        opt = torch.optim.Adam(model.parameters(), lr=0.01)
        train()

    assert "kept on the ranks" in trainer.fail("nbddp.last_run().weights", "RuntimeError").error["evalue"]
    trainer.fail("%%ddp\nmodel(tpyo)", "NameError")
    trainer.run("%%ddp\ntrain(3, 3)")
    assert "%ddp pull model" in trainer.fail("model(X)", "OnTheRanks").error["evalue"]
    assert "%ddp pull" in trainer.fail("launch(train)", "TypeError").error["evalue"]
    assert "kept" in trainer.run("%ddp status").stdout
    trainer.run("%ddp pull model opt\nassert_close(model.state_dict(), alone.state_dict())")
    assert not any("Differ" in each["text/plain"] for each in trainer.run("%%ddp\nmodel(X);").displays)
    trainer.run("assert opt.param_groups[0]['params'][0] is model.body.weight; fit(model, opt, 1)")


@pytest.mark.parametrize("change", ["alias.head.bias.data.zero_()", "alias.big[5, 7] = 1", "alias.big.data.add_(1)"])
def test_a_change_through_another_name_is_a_conflict(trainer, change):
    trainer.run("alias = model; model.register_buffer('big', torch.zeros(1024, 1024))")
    trainer.run(KEEP)
    trainer.run(change)
    assert "%ddp push model" in trainer.fail("%%ddp\nmodel(X)", "RuntimeError").error["evalue"]
    trainer.run("%ddp push model\nassert model is alias; expected = snapshot(model)")
    trainer.run("%%ddp\nassert same(expected, snapshot(model))")


def test_a_launch_refuses_an_older_value_under_another_name(trainer):
    trainer.run("alias = model")
    trainer.run(KEEP)
    assert "%ddp pull model" in trainer.fail("launch(lambda: alias(X))", "RuntimeError").error["evalue"]


def test_wrong_names_are_refused(trainer):
    for names in ("modle", "model,", "model.body"):
        assert "--keep" in trainer.finish(trainer.start(f"%%ddp 2 --keep {names}\npass")).stderr
    assert not trainer.ranks()


def test_a_slow_way_back_mentions_it_once(trainer):
    trainer.run("from nbddp._kernel.cells import exchange\nusual, exchange._SLOW_RETURN = exchange._SLOW_RETURN, 0")
    notes = [trainer.run(f"%%ddp 2 --devices cpu\n{line}").notes for line in ("x = 1", "train()", "train()")]
    trainer.run("exchange._SLOW_RETURN = usual")
    assert notes[0] == notes[2] == [] and "%%ddp --keep model,opt" in notes[1][0]


def test_recovery_has_no_limit_while_it_gets_further(trainer):
    @trainer.run
    def _():
        global supervisor, usual
        from nbddp._supervisor import supervisor

        usual, supervisor.SILENCE = supervisor.SILENCE, 2

    slowly = "from nbddp._devices import checksum as c\nc.of = lambda data, of=c.of: (time.sleep(0.25), of(data))[1]"
    try:
        trainer.run(f"%%ddp 2 --devices cpu\ntrain()\nexec({slowly!r}, {{'time': time}})")
        assert not trainer.fail("%%ddp\ntpyo", "NameError").notes  # 16 tensors, so four seconds
    finally:
        trainer.run("supervisor.SILENCE = usual")
