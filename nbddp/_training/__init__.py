"""The helpers that training code calls. Each works in a rank, alone in the kernel, and under torchrun."""

from nbddp._training import collectives, loading, logging, ranks, wrapping

__all__ = ["collectives", "loading", "logging", "ranks", "wrapping"]
