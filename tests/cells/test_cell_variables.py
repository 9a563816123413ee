"""What goes to the ranks for a %%ddp cell, what comes back, and what stays."""

import pytest

DDP = "%%ddp 2 --devices cpu\n"


def on_ranks(nb, expression):
    nb.run(f"{DDP}_seen = nbddp.gather({expression})")
    return nb.value("_seen")


def remarks(cell):
    texts = (bundle["text/plain"] for bundle in cell.displays)
    return " ".join(text for text in texts if "ranks" in text and not text.startswith("%%ddp: "))


@pytest.mark.parametrize("where", ["", DDP], ids=["notebook", "ranks"])
@pytest.mark.parametrize(
    ("change", "probe"),
    [
        ("model.head.weight.data.zero_()", "model.head.weight.abs().sum().item() == 0"),
        ("view[0, 0] = 7", "model.body.weight[0, 0].item() == 7"),
        ("X.numpy()[-1, -1] = 7", "X[-1, -1].item() == 7"),
        ("big[-1] = 7", "big[-1].item() == 7"),
        ("model.body.requires_grad_(False)", "not model.body.bias.requires_grad"),
        ("model.eval()", "not model.head.training"),
        ("model.head = nn.Linear(8, 3)", "model(X).shape[1] == 3"),
        ("model.double()", "opt.param_groups[0]['params'][0].dtype == torch.float64"),
        ("cfg['lr'] = 7", "cfg['lr'] == 7"),
        ("opt.param_groups[0]['lr'] = 7", "opt.param_groups[0]['lr'] == 7"),
        ("losses.append(7)", "holder['losses'] == [7]"),
        ("SCALE = 7", "scaled() == 7"),
        ("frame.loc[0, 'a'] = 7", "int(frame.a[0]) == 7"),
        ("rng.random()", "rng.bit_generator.state != np.random.default_rng(0).bit_generator.state"),
        ("Net.forward = lambda self, x: 7", "isinstance(model(X), int)"),
    ],
)
def test_changes_are_seen_however_they_were_made(trainer, where, change, probe):
    @trainer.run
    def _():
        global big, cfg, frame, holder, rng, scaled, view
        import pandas as pd

        view, big, cfg, losses, SCALE = model.body.weight.detach().numpy(), torch.zeros(99_999), {"lr": 1}, [], 1
        holder, scaled = {"losses": losses}, lambda: SCALE
        frame, rng = pd.DataFrame({"a": [1]}), np.random.default_rng(0)

    assert on_ranks(trainer, probe) == [False, False]
    trainer.run(f"{where}{change};")
    assert trainer.value(probe) is True and on_ranks(trainer, probe) == [True, True]


def test_training_over_cells_equals_one_process(trainer):
    trainer.run("alone, alone_opt = copy.deepcopy((model, opt)); weight = model.body.weight")
    steps = [
        "model.body.requires_grad_(False)",
        "opt.param_groups[0]['lr'] = 0.1",
        "model.body.requires_grad_(True)",
        "model.head.bias.data.add_(1)",
        "model.head = copy.deepcopy(model.head); opt.add_param_group({'params': model.head.parameters()})",
    ]
    for wrap, step in zip(["net = DDP(model)\n", *[""] * 4], steps, strict=True):
        trainer.run(f"{step}\n{step.replace('model', 'alone').replace('opt', 'alone_opt')}\nfit(alone, alone_opt, 2)")
        cell = trainer.run(f"{DDP}{wrap}fit(net, opt, 2)")  # after the first, it names only the wrapper
        assert cell.stderr == "" and "Differ" not in remarks(cell)
        trainer.run("assert_close(model.state_dict(), alone.state_dict())")

    @trainer.run
    def _():
        assert net is model and model.body.weight is weight and opt.param_groups[0]["params"][0] is weight  # noqa: F821
        run = nbddp.last_run()
        assert same(run.weights, snapshot(model)) and run.metrics.steps("loss") == [8, 9]


def test_a_model_made_on_the_ranks_can_be_changed_in_the_notebook(trainer):
    trainer.run(f"{DDP}model = nbddp.prepare(Net())\nopt = torch.optim.Adam(model.parameters())\nfit(model, opt, 2)")

    @trainer.run
    def _():
        global alone
        assert type(model) is Net
        opt.param_groups[0]["lr"] = 0.1
        model.head.bias.data.zero_()
        opt.state[model.head.bias]["exp_avg"].zero_()
        alone, alone_opt = copy.deepcopy((model, opt))
        fit(alone, alone_opt, 2)

    trainer.run(f"{DDP}fit(model, opt, 2)")
    trainer.run("assert_close(model.state_dict(), alone.state_dict())")


def test_an_optimizer_sent_later_points_at_the_model_sent_earlier(trainer):
    trainer.run(f"{DDP}model")
    trainer.run("later = torch.optim.SGD(model.parameters())")
    assert on_ranks(trainer, "later.param_groups[0]['params'][0] is model.body.weight") == [True, True]


def test_rank_local_values_stay_rank_local(nb):
    cell = nb.run(f"{DDP}x = nbddp.rank()\nsame = 5\nshard = [torch.ones(x + 1)]\nif x: only_on_one = 1")
    assert remarks(cell).endswith("only_on_one, shard, x.") and cell.stderr == ""
    assert nb.value("x, len(shard[0]), 'only_on_one' in globals()") == (0, 1, False)
    assert on_ranks(nb, "(x, len(shard[0]))") == [(0, 1), (1, 2)]
    nb.run("if False: x = 0")
    nb.run("%ddp pull x --rank 1")
    assert nb.value("x") == 1 and on_ranks(nb, "x") == [0, 1]
    nb.run("x = 1")  # the very object that the notebook has
    assert on_ranks(nb, "x") == [1, 1]
    nb.run("shard[0] += 4")
    cell = nb.run(f"{DDP}shard")
    assert "All ranks now have the notebook's shard" in cell.notes[0]
    assert on_ranks(nb, "shard[0].tolist()") == [[5], [5]]


def test_assigning_an_equal_value_through_a_function_and_push(nb):
    nb.run("def reset():\n    global x\n    x = 0")
    nb.run(f"{DDP}x = nbddp.rank()\npair = (x, [x])")
    nb.run("reset()")
    nb.run("%ddp push pair")
    assert on_ranks(nb, "(x, pair)") == [(0, (0, [0]))] * 2


@pytest.mark.parametrize("wrap", ["nbddp.prepare", "DDP"])
def test_wrappers_stay_on_the_ranks_and_wrapping_twice_does_no_harm(trainer, wrap):
    trainer.run("alone, alone_opt = copy.deepcopy((model, opt)); fit(alone, alone_opt, 4); own = model; held = {}")
    for start in (0, 2):
        trainer.run(f"{DDP}held['net'] = model = {wrap}(model)\nfit(model, opt, 2, {start})")
    trainer.run("assert model is own is held['net']; assert_close(model.state_dict(), alone.state_dict())")
    trainer.run("held['more'] = 1")
    probe = "(isinstance(model, DDP), type(model.module).__name__, held['net'] is model, held['more'])"
    assert on_ranks(trainer, probe) == [(True, "Net", True, 1)] * 2


def test_a_new_model_starts_over_and_frees_the_old_on_both_sides(trainer):
    train = f"{DDP}net = nbddp.prepare(model)\nfit(net, opt, 2)\nsys.refs = [*getattr(sys, 'refs', []), ref(model)]"
    trainer.run("from weakref import ref; old = ref(model)")
    trainer.run(train)
    trainer.run("model = Net(); opt = torch.optim.Adam(model.parameters())")
    trainer.run(train)
    assert on_ranks(trainer, "[each() is None for each in sys.refs]") == [[True, False]] * 2
    assert trainer.value("old() is None, opt.state[model.head.bias]['step'].item()") == (True, 2)


def test_only_what_the_cell_reaches_and_the_ranks_lack_is_sent(nb):
    @nb.run
    def _():
        global f, lock, unused, used, written, x
        import threading

        import psutil

        used, unused, lock, x = torch.ones(4 << 20), torch.ones(4 << 20), threading.Lock(), torch.ones(4 << 20)
        f = open(os.devnull)
        written = lambda: psutil.Process().io_counters().write_chars

    nb.run(f"{DDP}pass")
    for expected in (1, 0):
        nb.run("before = written()")
        nb.run(f"{DDP}for x in [1]:\n    used.sum() + x\nif used[0]: f = None\nf")
        assert nb.value("round((written() - before) / used.nbytes)") == expected
    cell = nb.fail(f"{DDP}lock.locked()", "TypeError")
    assert "lock -> _thread.lock" in cell.error["evalue"]


def test_what_belongs_to_a_rank_is_a_placeholder(nb):
    nb.run("data = torch.arange(4); OFFSET = 0")
    cell = nb.run(f"""{DDP}
batches = nbddp.loader(data, 2)
group, file, count = dist.new_group([0, 1]), open(os.devnull), 3
numbers = (n + OFFSET for n in range(9))
""")
    assert "Stay on the ranks: batches, file, group, numbers." in remarks(cell)
    for use in ("len(batches)", "file.read()", "group == 1", "torch.cat([numbers])"):
        assert "%ddp pull" in nb.fail(use, "OnTheRanks").error["evalue"]
    assert "share of the data" in nb.fail("%ddp pull batches", "RuntimeError").error["evalue"]
    nb.run("data += 10; OFFSET = 100")
    assert on_ranks(nb, "(next(iter(batches)).tolist(), next(numbers))") == [([10, 12], 100), ([11, 13], 100)]
    assert "batches" in nb.run("%ddp stop").stdout
    assert "have ended" in nb.fail(f"{DDP}len(batches)", "NameError").error["evalue"]


@pytest.mark.slow
def test_large_data_stays_until_it_is_used_but_models_always_come_back(nb):
    cell = nb.run(f"{DDP}big = torch.ones(65 << 20)\nwide = nn.Embedding.from_pretrained(torch.ones(65 << 10, 1024))")
    assert remarks(cell).endswith("Stay on the ranks: big.") and "260 MiB" in nb.value("repr(globals()['b' + 'ig'])")
    nb.run("holder = [big]; assert big[-1] == 1")
    nb.run(f"{DDP}big += 1")
    nb.run("holder[0][0] += 7")
    assert nb.value("big is holder[0], big[:2].tolist()") == (True, [9, 2])
    assert on_ranks(nb, "big[:2].tolist()") == [[9, 2]] * 2


def test_a_rank_that_fails_before_an_assignment_still_has_the_variable(nb):
    nb.run("best, history = 0.0, [1]")
    body = "if nbddp.rank():\n    dist.barrier(), tpyo\nbest, history = 0.9, [2]\ndist.barrier()"
    nb.fail(f"{DDP}{body}", "NameError")
    assert on_ranks(nb, "(best, history)") == [(0.9, [2]), (0.0, [2])]


def test_an_object_that_gains_something_unsendable_is_kept_and_named(trainer):
    cell = trainer.run(f"{DDP}model.file = open(os.devnull)\ntrain()")
    assert len(cell.notes) == 1 and "model.file -> _io.TextIOWrapper" in cell.notes[0]
    assert trainer.run(f"{DDP}train()\n_there = snapshot(model)").notes == []
    trainer.run("assert same(_there, snapshot(model)) and not hasattr(model, 'file')")


def test_a_value_that_does_not_load_here_costs_no_other(trainer):
    @trainer.run
    def _():
        global OnlyThere

        class OnlyThere:
            def __getstate__(self):
                return 1

            def __setstate__(self, state):
                raise OSError("not here")

    trainer.run(f"{DDP}odd, fine = OnlyThere(), [1]\ntrain()")
    assert "not here" in trainer.value("repr(odd)") and trainer.value("fine, len(opt.state)") == ([1], 4)


def test_surroundings_and_modules_follow_the_notebook(nb, tmp_path):
    (tmp_path / "cell_config.py").write_text("LR = 1")
    nb.run("import cell_config")
    nb.run(f"{DDP}cell_config.LR; os.environ['ON_RANKS'] = 'kept'")
    nb.run("cell_config.LR = 2; os.environ['LATER'] = 'yes'; os.mkdir('sub'); os.chdir('sub')")
    nb.run("from torch.backends import cudnn; cudnn.benchmark = True")
    probe = "(cell_config.LR, os.environ['LATER'], os.environ['ON_RANKS'], os.getcwd()[-3:], cudnn.benchmark)"
    assert on_ranks(nb, probe) == [(2, "yes", "kept", "sub", True)] * 2
    (tmp_path / "cell_config.py").write_text("LR = 10")
    assert "Reload it" in nb.run(f"{DDP}pass").notes[0]
    nb.run("torch.backends.cudnn.benchmark = False; del sys.modules['cell_config'], os.environ['LATER']")


def test_only_what_the_user_can_see_is_said_to_differ(trainer):
    cell = trainer.run(f"""{DDP}
model(X[nbddp.rank()]).sum().backward()
padded = torch.tensor([1.0, nbddp.rank()]).resize_(())  # as mse_loss leaves its result
own = torch.tensor([nbddp.rank(), 1.0]).resize_(())""")
    assert "(the notebook has rank 0's): own." in remarks(cell)
    assert trainer.run("%ddp stop").stdout.endswith("differed between ranks: own.\n")
