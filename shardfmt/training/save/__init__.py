"""Saves a training state, in the foreground or behind the trainer."""
