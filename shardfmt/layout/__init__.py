"""Which part of a whole tensor a rank holds, and how to get from one such part to another. Pure."""

from shardfmt.layout.boxes import Box, Shape
from shardfmt.layout.layout import Layout, SlicesPair
from shardfmt.layout.mesh import Axes, Hint, Mesh
from shardfmt.layout.planner import Copy, Planner
from shardfmt.layout.rules import Flat, Rule, Split

__all__ = [
    "Axes",
    "Box",
    "Copy",
    "Flat",
    "Hint",
    "Layout",
    "Mesh",
    "Planner",
    "Rule",
    "Shape",
    "SlicesPair",
    "Split",
]
