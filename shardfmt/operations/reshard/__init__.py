"""Rewrites a checkpoint for another mesh."""
