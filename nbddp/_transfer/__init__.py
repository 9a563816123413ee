"""Objects and tensors between processes. `table/object_table.py` is the way in."""
