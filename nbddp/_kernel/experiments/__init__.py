"""`sweep` and `parallel_map`, as the notebook has them."""
