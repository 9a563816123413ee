"""Models and metrics of other libraries have one process's results, and what distributes by itself is refused."""

# %%
import pathlib

import accelerate
import lightning
import peft
import safetensors.torch
import torchmetrics
import transformers
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)
tokens, labels = torch.randint(1, 60, (14, 6)), torch.arange(14) % 3
mask = (torch.arange(6) < torch.randint(2, 7, (14, 1))).long()
small = {"vocab_size": 60, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}


def fit(model, targets):
    opt, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for rows in torch.arange(14).split(8):
        out = model(input_ids=tokens[rows], attention_mask=mask[rows], labels=targets[rows])
        opt.zero_grad(), out.loss.backward(), opt.step()
        losses.append(out.loss.item())
    return losses, out.logits.detach().clone(), model.state_dict()


def gpt2(folder):
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**small, **no_dropout, bos_token_id=0, eos_token_id=0))
    found = fit(model, tokens.masked_fill(mask == 0, -100))
    model.save_pretrained(folder), safetensors.torch.save_file({"mask": mask}, f"{folder}/mask.safetensors")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    with torch.no_grad():
        cache = model(tokens[:, :3], use_cache=True).past_key_values
        following = model(tokens[:, 3:], past_key_values=cache).logits.clone()
    written = [model.generate(tokens, max_new_tokens=3, do_sample=draws) for draws in (False, True)]
    return found, following, written, sorted(os.listdir(folder))


def llama_with_lora():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**small, intermediate_size=24, use_cache=False))
    model.gradient_checkpointing_enable()
    return fit(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])).train(), tokens)


def bert(folder):
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(**small, **no_dropout, intermediate_size=24, num_labels=3)
    found = fit(model := transformers.BertForSequenceClassification(config), labels)
    metric = torchmetrics.ConfusionMatrix("multiclass", num_classes=3)
    metric(model(tokens, attention_mask=mask).logits, labels)
    with SummaryWriter(f"{folder}/board") as writer:
        writer.add_scalar("loss", found[0][0], 0)
    return found, metric.compute(), len(list(pathlib.Path(folder, "board").iterdir()))


def run_all(folder):
    torch.manual_seed(1)
    return gpt2(folder), llama_with_lora(), bert(folder)


together = launch(run_all, "together", nprocs=3, auto=True).rank_values
# %%
assert len(NOTES) == 1 and "GPT2LMHeadModel runs whole" in NOTES[0] and "Cache" in NOTES[0], NOTES
assert_close(together[0][0][:3], together[-1][0][:3], rtol=0, atol=0)
(*of_gpt2, files), *others = run_all("alone")
assert_close([together[0][0][:3], *together[0][1:]], [tuple(of_gpt2), *others], rtol=1e-4, atol=1e-5)
assert together[0][0][3] == files


def refusals():
    for make in (accelerate.Accelerator, transformers.Trainer, lightning.Trainer, lightning.Fabric):
        with pytest.raises(RuntimeError, match="Leave out auto=True"):
            make()


launch(refusals, auto=True)
