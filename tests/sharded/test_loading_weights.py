"""`weights=` and `save_weights` in one process, and how a model's blocks are found."""

import copy
import json
import pickle

import pytest
import torch
from safetensors import torch as safetensors
from small_lm import LM, TOKENS, Block, adam, new_lm, steps, write_weights
from torch import nn
from torch.testing import assert_close

import nbddp
from nbddp._rank.sharded import blocks
from nbddp._storage import safetensors_files, scratch, stored_tensors


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NBDDP_RUN_DIR", str(tmp_path / "run"))
    monkeypatch.setattr("nbddp._training.ranks.device", lambda: torch.device("cpu"))


@pytest.mark.parametrize("source", ["file", "indexed", "unindexed", "run", "run/checkpoints/last.pt"])
@pytest.mark.parametrize("meta", [True, False])
def test_weights_fill_a_model_and_its_optimizer_follows(tmp_path, source, meta):
    steps(saved := new_lm(), adam(saved))
    write_weights(saved, "file"), nbddp.save({"net": saved})
    nbddp.save_weights(saved, "indexed", max_file_size=900), nbddp.save_weights(saved, "unindexed", max_file_size=900)
    (tmp_path / "unindexed" / safetensors_files.INDEX).unlink()
    opt = adam(model := new_lm(meta=meta))
    net = nbddp.prepare(model, shard=True, weights=source, reshard_after_forward=False)
    assert net.module is model and model.head.weight is model.embed.weight
    steps(net, opt), steps(saved, adam(saved))
    assert_close(net(TOKENS), saved(TOKENS), atol=0, rtol=0)


def test_an_export_is_what_the_library_reads_and_replaces_only_weights(tmp_path):
    model = nn.Sequential(nn.Linear(3, 5).bfloat16(), nn.BatchNorm1d(5), nn.Linear(5, 1, bias=False))
    (
        model.register_buffer("nothing", torch.empty(0, 2)),
        model.register_buffer("mask", torch.tensor([True, False, True])),
    )
    (tmp_path / "out").mkdir()
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / "out" / name).write_text("old")
    folder = nbddp.save_weights(nbddp.prepare(model), "out", max_file_size=64)
    index = json.loads((folder / safetensors_files.INDEX).read_text())["weight_map"]
    assert {path.name for path in folder.iterdir()} == {*index.values(), "tokenizer.json", safetensors_files.INDEX}
    assert len(set(index.values())) > 2
    assert_close({key: safetensors.load_file(folder / name)[key] for key, name in index.items()}, model.state_dict())
    loaded = nbddp.prepare(copy.deepcopy(model).to("meta"), weights=folder)
    assert_close(loaded.state_dict(), model.state_dict())


def test_a_file_with_two_values_for_a_tied_weight_is_refused_and_the_remedy_works():
    saved, model = new_lm(), new_lm(meta=True)
    saved.head.weight = nn.Parameter(saved.head.weight.clone())
    saved.head.weight.data[-1, -1] += 1
    nbddp.save_weights(saved, "untied")
    with pytest.raises(ValueError, match=r"other values for head\.weight than for embed\.weight") as raised:
        nbddp.prepare(model, weights="untied")
    exec(str(raised.value).split("`")[1], {"model": model, "nn": nn})
    assert_close(nbddp.prepare(model, weights="untied").state_dict(), saved.state_dict())


def test_what_does_not_fit_is_named_and_nothing_is_loaded(tmp_path):
    def refused(error, words, model=None, **options):
        model = new_lm(meta=True) if model is None else model
        before = list(model.parameters())
        with pytest.raises(error, match=words):
            nbddp.prepare(model, **options)
        assert all(old is new and new.is_meta for old, new in zip(before, model.parameters()))

    write_weights(new_lm(), "good")
    refused(ValueError, r"lacks blocks.3.up.weight, blocks.3.up.bias", new_lm(8, 4, meta=True), weights="good")
    refused(ValueError, r"embed.weight is \[11, 8\] there and \[11, 9\] in", new_lm(9, meta=True), weights="good")
    refused(ValueError, "meta device, and have no values: embed.weight.*weights=", shard=True)
    refused(FileNotFoundError, "nothing at .*gpt2.*snapshot_download", weights="gpt2")
    refused(FileNotFoundError, "no safetensors file and no checkpoint", weights=".")
    refused(TypeError, "by its path, not a dict", weights={})
    refused(TypeError, "mp_policy is an option of fully_shard", mp_policy=None)
    refused(TypeError, "no option 'static_graph'. fully_shard's are", shard=True, static_graph=True)
    refused(TypeError, "shard takes True, or the classes", shard=2)
    (tmp_path / "cut").write_bytes((tmp_path / "good").read_bytes()[:-8])
    refused(ValueError, "cut is truncated", weights="cut")
    torch.save(new_lm().state_dict(), "plain.pt")
    refused(ValueError, "not written by nbddp.save", weights="plain.pt")
    (model := new_lm(meta=True)).blocks[1].register_buffer("freqs", torch.ones(3, device="meta"), persistent=False)
    model.mask = torch.ones(2, device="meta")
    refused(ValueError, "no file holds them: mask, blocks.1.freqs", model, weights="good")
    with pytest.raises(ValueError, match=r"lacks blocks\.3"):
        nbddp.prepare(new_lm(8, 4), weights="good")
    with pytest.warns(UserWarning, match=r"no place for these tensors of good: blocks\.2"):
        nbddp.prepare(new_lm(8, 2, meta=True), weights="good")
    with pytest.raises(ValueError, match=r"have no values here: scale, embed\.weight"):
        nbddp.save_weights(new_lm(meta=True), "out")


def test_a_new_layer_beside_a_meta_base_keeps_its_values():
    write_weights(new_lm(), "base")
    model = new_lm(meta=True)
    model.blocks.append(new := Block(8).double())
    before = copy.deepcopy(new.state_dict())
    assert_close(nbddp.prepare(model, weights="base").blocks[3].state_dict(), before)


def test_blocks_are_the_repeated_children_unless_the_model_or_the_user_names_them():
    def names(model, shard=True):
        paths = {module: path for path, module in model.named_modules()}
        return sorted(paths[each] for each in blocks.of(model, blocks.choice_from(shard)))

    model = LM()
    assert names(model) == names(model, Block) == names(model, ["Block"]) == ["blocks.0", "blocks.1", "blocks.2"]
    assert len(names(model, nn.Linear)) == 6  # the head is tied to the embedding, and stays with the root
    model.blocks[2].up.weight = model.blocks[1].up.weight
    assert names(model) == ["blocks.0"]
    model._no_split_modules = ["Linear"]
    assert names(model) == ["blocks.0.down", "blocks.0.up", "blocks.1.down", "blocks.2.down"]
    stages = nn.Sequential(*(nn.Sequential(Block(width), Block(width)) for width in (2, 16)))
    assert names(stages) == ["0", "1", "1.0", "1.1"]
    with pytest.raises(ValueError, match=r"no Conv2d to shard by\. It has: Block, Embedding, Linear"):
        names(model, nn.Conv2d)


def test_a_large_state_reads_on_use_and_otherwise_is_a_dict(monkeypatch):
    write_weights(model := new_lm(), "base")
    monkeypatch.setattr(stored_tensors, "LARGE", 1)
    state = stored_tensors.on_use(safetensors_files.in_file("base"))
    assert "read from disk on use" in repr(state) and state["scale"] is not state["scale"]
    for whole in (dict(state), {**state}, dict(state.items()), state.copy(), pickle.loads(pickle.dumps(state))):
        assert_close(whole, safetensors.load_file("base"))
    assert model.load_state_dict(state, strict=False).missing_keys == ["head.weight"]


def test_a_scratch_folder_goes_with_its_last_user_or_with_the_next_after_a_crash(tmp_path):
    (orphan := tmp_path / ".nbddp-weights-dead").mkdir(), (orphan / ".nbddp-lock").touch()
    first = scratch.Scratch(str(tmp_path))
    root, second = stored_tensors.Root(first.path), scratch.Scratch(str(tmp_path))
    del first, second
    assert [str(path) for path in tmp_path.iterdir()] == [root.path]
    del root
    assert not list(tmp_path.iterdir())
