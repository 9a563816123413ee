"""Keeps a record of a job, in its folder."""
