"""What a process has beside its variables: code, the content of modules, and settings. It imports no table."""
