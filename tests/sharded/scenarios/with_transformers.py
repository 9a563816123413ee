"""A Llama from the meta device, whole and with LoRA, to an export that `from_pretrained` loads."""

# %%
from peft import LoraConfig, PeftModel, get_peft_model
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
