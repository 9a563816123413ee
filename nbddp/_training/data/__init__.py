"""The parts of `loader`: where a pass gets its batches, and how the ranks get through it together."""
