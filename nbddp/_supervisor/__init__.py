"""Starts a job's ranks and watches them. It knows neither IPython, nor the notebook, nor the object table."""
