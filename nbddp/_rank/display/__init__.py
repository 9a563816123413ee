"""Rich output in a rank."""
