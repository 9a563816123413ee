"""Where hosts run. The rest of the kernel sees a group of ranks that takes and gives messages."""
