"""What the notebook shows, and the magics. It only reads a run's state."""
