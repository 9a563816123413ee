"""Many small objects of plain data, looked at, written and loaded together."""
