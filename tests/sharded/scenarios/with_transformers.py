"""A Llama from the meta device, whole and with LoRA, to an export that `from_pretrained` loads."""

# %%
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
config = LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes)
twin = AutoModelForCausalLM.from_config(config)
twin.save_pretrained("base", max_shard_size=4000)
with torch.device("meta"):
    model, base = AutoModelForCausalLM.from_config(config), AutoModelForCausalLM.from_config(config)
lora = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))


def tune(net):
    opt, tokens = torch.optim.SGD(net.parameters(), 0.5), TOKENS[nbddp.rank() :: nbddp.world_size()]
    for _ in range(2):
        net(tokens, labels=tokens).loss.backward()
        opt.step(), opt.zero_grad()
    with torch.no_grad():
        return net.eval()(TOKENS).logits


# %% %%ddp 2
net, adapted = (nbddp.prepare(each, shard=True, weights="base") for each in (model, lora))
assert hasattr(model.model.layers[0], "unshard") and hasattr(base.model.layers[1], "unshard")
logits, adapted_logits = tune(net), tune(adapted)
written = adapted.generate(input_ids=TOKENS[:1], max_new_tokens=3, min_new_tokens=3, do_sample=False)
nbddp.save_weights(net, "tuned", max_file_size=4000), nbddp.save_weights(adapted, "adapter")

# %%
assert NOTES == [] and "Warning" not in SHOWN, SHOWN
loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter")
assert_close(loaded(TOKENS).logits, adapted_logits)
assert not torch.allclose(twin(TOKENS).logits, adapted_logits)
assert loaded.generate(input_ids=TOKENS[:1], max_new_tokens=3, min_new_tokens=3, do_sample=False).equal(written)
assert_close(logits, tune(twin))
tuned, report = AutoModelForCausalLM.from_pretrained("tuned", output_loading_info=True)
assert not any(report.values()) and tuned.config.architectures == ["LlamaForCausalLM"], report
assert_close(tuned(TOKENS).logits, logits)

# %%
# Files that have other names than the model, experts that it joins, and positions that it computes.
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

halves = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
experts = {"num_local_experts": 11, "num_key_value_heads": 2, "experts_implementation": "eager"}
marian = {"d_model": 8, "pad_token_id": 0, "decoder_start_token_id": 0, "dropout": 0.0, **halves}
twins, blanks = {}, {}
for kind, auto, options in [
    ("gpt_neox", AutoModelForCausalLM, sizes),
    ("mixtral", AutoModelForCausalLM, {**sizes, **experts}),
    ("marian", AutoModelForSeq2SeqLM, marian),
]:
    of_kind = AutoConfig.for_model(kind, vocab_size=11, **options)
    twins[kind] = auto.from_config(of_kind).eval()
    twins[kind].save_pretrained(kind)
    with torch.device("meta"):
        blanks[kind] = auto.from_config(of_kind).eval()
with torch.device("meta"):
    blank_base, classifier = copy.deepcopy(blanks["gpt_neox"]), AutoModelForSequenceClassification.from_config(config)
blank_lora = get_peft_model(blank_base, LoraConfig(r=2, target_modules=["dense"]))
with pytest.raises(ValueError, match=r"lacks score\.weight.*build it outside the meta device"):
    nbddp.prepare(classifier, weights="base")
classifier.score = nn.Linear(16, 2, bias=False)
assert_close(
    nbddp.prepare(classifier, weights="base").model.state_dict(), loaded.base_model.unload().model.state_dict()
)
prompted = get_peft_model(copy.deepcopy(twin), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
# %% %%ddp
prompted_logits = tune(nbddp.prepare(prompted, shard=True))
nbddp.save_weights(prompted, "prompt")
# %% raises RuntimeError %%ddp
model.save_pretrained(f"not-on-{nbddp.rank()}")
# %%
assert "nbddp.save_weights(model, folder)" in SHOWN, SHOWN
assert_close(PeftModel.from_pretrained(copy.deepcopy(twin), "prompt")(TOKENS).logits, prompted_logits)
# %% %%ddp
found = []
for kind, each in [*blanks.items(), ("gpt_neox", blanks["gpt_neox"]), ("gpt_neox", blank_lora)]:
    with torch.no_grad():
        found.append((kind, nbddp.prepare(each, shard=True, weights=kind)(TOKENS, labels=TOKENS).logits))
# %%
assert NOTES == [] and "Warning" not in SHOWN, SHOWN
for kind, each in found:
    assert_close(each, twins[kind](TOKENS, labels=TOKENS).logits)
