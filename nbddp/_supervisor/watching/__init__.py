"""Lets other processes of the same user follow a run, and stop it."""
