import datasets
import peft
import tokenizers
import torch
import transformers
import trl

torch.manual_seed(0)
words = ["<end>", *"abcdefghij"]
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<end>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="<end>", pad_token="<end>")
lines = [" ".join(words[at] for at in row) for row in torch.randint(1, 11, (64, 8))]
texts = datasets.Dataset.from_dict({"text": lines})
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes))
model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def make_trainer():
    options = {"num_train_epochs": 1, "learning_rate": 0.01, "save_strategy": "no", "report_to": []}
    arguments = trl.SFTConfig("out", bf16=True, use_cpu=True, **options)
    return trl.SFTTrainer(model, arguments, train_dataset=texts, eval_dataset=texts, processing_class=tokenizer)


def train():
    make_trainer().train()


def evaluate():
    return make_trainer().evaluate()["eval_loss"]
