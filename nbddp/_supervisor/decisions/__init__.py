"""What the ranks' messages mean: who failed first, whether they hang, and how to stop them."""
