"""Follows the user's training loop: its steps, its models, its speed, and where it can stop."""
