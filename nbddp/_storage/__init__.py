"""The run folder's format, which docs/checkpoints.md describes. Later releases must open what this one writes."""
