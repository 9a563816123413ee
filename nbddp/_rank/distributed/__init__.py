"""Process groups, DDP wrappers, and their recovery after a failure or a stop."""
