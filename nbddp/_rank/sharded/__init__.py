"""Models that `fully_shard` has spread over the ranks: making them, and showing them to the notebook."""
