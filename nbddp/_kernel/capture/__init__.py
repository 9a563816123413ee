"""Gathers what a job needs from the notebook."""
