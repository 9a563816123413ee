"""`auto=True`: every rank runs the whole program, and only the calls of its models are split by rows."""
