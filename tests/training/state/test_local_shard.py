"""Tensors whose memory is not what it seems."""

import pytest
import torch
from torch import nn

import shardfmt as sf


def test_tensors_without_memory_of_their_own_are_refused(tmp_path):
    sf.save({"w": torch.ones(2)}, tmp_path / "good")
    with pytest.raises(sf.UsageError, match="forward"):
        sf.save({"model": nn.LazyLinear(2)}, tmp_path / "lazy")
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises(sf.UsageError, match=r"w: .*freed"):
        sf.save({"w": freed}, tmp_path / "freed")
    with pytest.raises(sf.UsageError, match=r"w: .*freed"):
        sf.load({"w": freed}, tmp_path / "good")
