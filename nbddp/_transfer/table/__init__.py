"""The table of the objects that two processes share, and the deltas that keep it in step."""
