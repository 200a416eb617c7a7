"""A run's checkpoints over time."""

from shardfmt.manager.manager import CheckpointManager

__all__ = ["CheckpointManager"]
