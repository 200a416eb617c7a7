"""A training state as both a save and a load see it."""
