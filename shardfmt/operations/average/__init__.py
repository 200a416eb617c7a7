"""The mean of the weights of several checkpoints: a model soup."""

from shardfmt.operations.average.api import average

__all__ = ["average"]
