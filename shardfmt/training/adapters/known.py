"""The table of the trainers whose objects are recognised."""

from shardfmt.training.adapters.nanotron import NanotronAdapter
from shardfmt.training.adapters.trainer import TrainerAdapter

ADAPTERS: tuple[TrainerAdapter, ...] = (NanotronAdapter(),)
