"""The helpers that training code calls. Each works in a rank, alone in the kernel, and under torchrun."""

from nbddp._training import checkpoints, collectives, loading, logging, ranks, wrapping

__all__ = ["checkpoints", "collectives", "loading", "logging", "ranks", "wrapping"]
