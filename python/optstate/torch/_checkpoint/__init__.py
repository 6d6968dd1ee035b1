"""Saving and loading a state, and a run's numbered checkpoints."""
