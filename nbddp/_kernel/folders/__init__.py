"""Runs and sweeps as their folders have them, ended or live, whoever started them."""
