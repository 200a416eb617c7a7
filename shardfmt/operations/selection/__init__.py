"""What a command takes from a source, and under which names. Each step is a view: no tensor is read."""

from shardfmt.operations.selection.api import Selection
from shardfmt.operations.selection.attachments import Attachments

__all__ = ["Attachments", "Selection"]
