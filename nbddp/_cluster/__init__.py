"""Places where ranks run. The supervisor sees a group of ranks that takes and gives messages."""
