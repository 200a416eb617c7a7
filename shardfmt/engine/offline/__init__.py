"""Writes the output of a command, in one process or divided among ranks."""
