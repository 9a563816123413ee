"""`%%ddp` and `%ddp`."""
