"""What keeps other users of a machine or a network out of a run."""
