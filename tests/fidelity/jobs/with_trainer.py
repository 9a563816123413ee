import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
texts = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]


def make_trainer():
    options = {"num_train_epochs": 1, "learning_rate": 0.01, "save_strategy": "no", "report_to": []}
    arguments = TrainingArguments("out", bf16=True, use_cpu=True, **options)
    return Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)


def train():
    make_trainer().train()


def evaluate():
    return make_trainer().evaluate()["eval_loss"]
