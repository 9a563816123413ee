"""The ranks that stay between `%%ddp` cells, and their variables."""
