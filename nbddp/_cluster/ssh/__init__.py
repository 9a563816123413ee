"""Ranks on machines that the system's ssh reaches."""
