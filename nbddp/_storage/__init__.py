"""The run folder's format, which docs/run-folder.md describes. Later releases must open what this one writes."""
