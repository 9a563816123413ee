"""Shared memory, and the bytes of tensors and arrays in it."""
