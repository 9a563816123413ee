"""How each sort of object is written and read."""
