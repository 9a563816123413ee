"""Passes a job's metrics and images on to the user's trackers, from the supervising side."""

from nbddp._supervisor.trackers.targets import Target, check, check_names

__all__ = ["Target", "check", "check_names"]
