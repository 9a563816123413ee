"""Patches to libraries, in ranks only: one file for each library, and each patch with its reason."""
