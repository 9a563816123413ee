"""Splits a model's call by rows where that is known to give the same result, and averages the gradients."""
