# A launch that reaches a statically quantized convolution ends in seconds: with its result, or with an error.
# %%
import time
import warnings

import torch
import torch.ao.quantization as quantization

import nbddp

warnings.simplefilter("ignore")

x = torch.randn(2, 1, 3, 3)
teacher = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Conv2d(1, 2, 1), quantization.DeQuantStub()).eval()
teacher.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
teacher = quantization.prepare(teacher)
teacher(x)
teacher = quantization.convert(teacher)
teacher(x)
# %%
began = time.monotonic()
nbddp.notebook_launch(lambda: teacher(x), nprocs=2)
# %%
assert time.monotonic() - began < 18, "the ranks had failed, but the cell waited until it was interrupted"
