"""Brings results and errors into the notebook."""
