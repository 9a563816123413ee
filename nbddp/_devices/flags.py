"""The global flags of torch's GPU libraries, by their paths below `torch`."""

from __future__ import annotations

import torch
import torch.backends.cudnn.rnn

ATTRIBUTES = (
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    "backends.cuda.matmul.allow_tf32",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_fp16_accumulation",
)
# Without matmul's allow_tf32, which follows from the precision of float32.
DEFAULTS = {
    name: not name.endswith(("benchmark", "deterministic", "accumulation"))
    for name in ATTRIBUTES
    if not name.endswith("matmul.allow_tf32")
}
PRECISIONS = tuple(f"backends.{owner}.fp32_precision" for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul"))
GETTERS_AND_SETTERS = {
    f"{name}_sdp": (f"backends.cuda.{name}_sdp_enabled", f"backends.cuda.enable_{name}_sdp")
    for name in ("flash", "mem_efficient", "math", "cudnn")
}


def make_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
