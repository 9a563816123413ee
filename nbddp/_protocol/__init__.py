"""Typed messages, and the channel that carries them between processes."""
