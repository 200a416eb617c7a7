"""Imports what is slow to import before any rank is forked, and lets tests import the examples."""

import sys
from pathlib import Path

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel  # noqa: F401

import shardfmt.training.load.api
import shardfmt.training.save.api  # noqa: F401

sys.path.append(str(Path(__file__).parents[2] / "examples"))
