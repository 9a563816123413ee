"""%%ddp --keep. devices/scenarios has what it saves."""

import pytest
from kernels import FSDP_ON_CPU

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
    assert "%ddp pull model" in trainer.fail("globals()['mod' + 'el'](X)", "OnTheRanks").error["evalue"]
    assert "kept" in trainer.run("%ddp status").stdout
    trainer.run("%ddp pull model opt\nassert_close(model.state_dict(), alone.state_dict())")
    assert not any("Differ" in each["text/plain"] for each in trainer.run("%%ddp\nmodel(X);").displays)
    trainer.run("assert opt.param_groups[0]['params'][0] is model.body.weight; fit(model, opt, 1)")


def on_ranks(nb):
    lines = nb.run("%ddp status").stdout.splitlines()
    return {line.split()[0] for line in lines if "newer on the ranks" in line}


def test_a_value_comes_by_any_route_to_it_and_by_no_other(trainer):
    trainer.run(f"open({trainer.folder.name + '.py'!r}, 'w').write('HELD = []\\ndef get(): return HELD[0]')")
    trainer.run(f"import {trainer.folder.name} as mine")

    @trainer.run
    def _():
        global Holder, bias, bound, closed, indirect, table, view
        bias = model.head.bias
        view, table, bound = bias.detach().numpy(), {"nets": [(model,)]}, model.state_dict
        closed = (lambda net: lambda: net.head.bias)(model)
        indirect = lambda: Holder().read()
        mine.HELD.append(bias)  # noqa: F821

        class Holder:
            def read(self):
                return model.head.bias

    routes = "bias", "view", "table['nets'][0][0].head.bias", "bound()['head.bias']", "closed()", "indirect()"
    for count, route in enumerate([*routes, "mine.get()", "eval('model.head.bias')", "launch(indirect).value"]):
        trainer.run(f"%%ddp 2 --devices cpu --keep model\nmodel.head.bias.data.fill_({count});")
        trainer.run("X.sum()\ndef later(): return model\nclass Later:\n    def read(self): return model")
        assert "model" in on_ranks(trainer)
        assert trainer.value(f"{route}.item()") == count
    assert "model" not in on_ranks(trainer) and "kept" in trainer.run("%ddp status").stdout


@pytest.mark.parametrize("drop", ["model = opt = None", "del model, opt", "%%ddp\nmodel = opt = None"])
def test_the_training_outlives_the_name_if_the_notebook_holds_the_model_otherwise(trainer, drop):
    trainer.run("held = [model]; alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 3)")
    trainer.run(KEEP)
    trainer.run(drop)
    trainer.run("assert_close(held[0].state_dict(), alone.state_dict())")


def test_a_write_that_no_cell_shows_is_a_conflict(trainer):
    trainer.run("model.register_buffer('big', torch.zeros(1024, 1024)); sys.hidden = model")
    trainer.run(KEEP)
    trainer.run("sys.hidden.big[5, 7] = 1")
    assert "%ddp push model" in trainer.fail("%%ddp\nmodel(X)", "RuntimeError").error["evalue"]
    assert "%ddp pull model" in trainer.fail("launch(len, sys.hidden.big)", "RuntimeError").error["evalue"]
    trainer.run("%ddp push model\nassert model is sys.hidden; expected = snapshot(model); del sys.hidden")
    trainer.run("%%ddp\nassert same(expected, snapshot(model)) and model.big[5, 7] == 1")


@pytest.mark.parametrize("ending", ["%ddp stop", "%%ddp --fresh\npass", "%%ddp 1\npass"])
def test_ending_the_ranks_brings_what_they_have_or_is_refused(trainer, ending):
    trainer.run("alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 3)")
    trainer.run(KEEP)
    trainer.run("from nbddp._transfer.memory import free_memory\nfits, free_memory.fits = free_memory.fits, (0).__eq__")
    try:
        refusal = trainer.fail(ending, "RuntimeError").error["evalue"]
    finally:
        trainer.run("free_memory.fits = fits")
    assert "would lose model, opt" in refusal and "GiB are free" in refusal and "%ddp stop --discard" in refusal
    cell = trainer.run(ending)
    assert "older" not in cell.stdout + cell.stderr and "Lost" not in cell.stdout + cell.stderr
    trainer.run("assert_close(model.state_dict(), alone.state_dict())")
    trainer.run("assert_close(opt.state_dict()['state'], alone_opt.state_dict()['state'])")


@FSDP_ON_CPU
@pytest.mark.slow
def test_a_sharded_model_is_not_lost_with_its_ranks(trainer):
    trainer.run("alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 3)")
    shard = "from torch.distributed.fsdp import fully_shard\nfully_shard(model)"
    trainer.run(
        KEEP.replace("train()", f"{shard}\nopt = torch.optim.Adam(model.parameters(), 0.01)\nfit(model, opt, 3)")
    )
    assert "older" not in trainer.run("%ddp stop").stdout
    trainer.run("assert_close(model.state_dict(), alone.state_dict())")


def test_changes_that_find_no_room_come_once_there_is_some(trainer):
    trainer.run("held = [model]; alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 3)")
    trainer.run(
        "from nbddp._transfer.memory import free_memory as free\nfits, free.fits = free.fits, lambda size: False"
    )
    trainer.run("free.check, check = id, free.check")
    try:
        trainer.run("%%ddp 2 --devices cpu\ntrain()")
        assert "GiB are free" in trainer.fail("held[0](X)", "RuntimeError").error["evalue"]
    finally:
        trainer.run("free.fits, free.check = fits, check")
    trainer.run("assert_close(held[0].state_dict(), alone.state_dict()); assert model is held[0]")


def test_discard_drops_it_and_says_so(trainer):
    trainer.run("before = snapshot(model)")
    trainer.run(KEEP)
    assert "older value: model, opt" in trainer.run("%ddp stop --discard").stdout
    trainer.run("assert same(before, snapshot(model)) and not opt.state")


def test_wrong_names_are_refused(trainer):
    for names in ("modle", "model,", "model.body"):
        assert "--keep" in trainer.finish(trainer.start(f"%%ddp 2 --keep {names}\npass")).stderr
    assert not trainer.ranks()


def test_a_slow_way_back_mentions_it_once(trainer):
    trainer.run("from nbddp._kernel.cells import exchange\nusual, exchange._SLOW_RETURN = exchange._SLOW_RETURN, 0")
    notes = [
        trainer.run(f"%%ddp 2 --devices cpu\n{line}").stderr.splitlines() for line in ("x = 1", "train()", "train()")
    ]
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
