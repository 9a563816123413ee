"""A small GPT-2 and its training loop. Under torchrun, this prints a rank's peak in units of the weights' size."""

import os

import simdevice
import torch
from transformers import GPT2Config, GPT2LMHeadModel


def new_model():
    sizes = {"vocab_size": 1024, "n_positions": 16, "n_embd": 192, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def tokens():
    return torch.arange(8, device="sim")[None]


def loop(net, opt):
    for _ in range(3):
        opt.zero_grad()
        net(tokens(), labels=tokens()).loss.backward()
        opt.step()


if __name__ == "__main__":
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("gloo")
    model = new_model().to("sim")
    loop(torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters()))
    if torch.distributed.get_rank() == 0:
        print(simdevice.stats().peak / sum(each.nbytes for each in model.parameters()), flush=True)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads may abort an orderly exit
