"""Objects and tensors between processes. `mirror.py` is the way in."""
