"""Reshard, export, verify, diff and average, on any catalogue."""
