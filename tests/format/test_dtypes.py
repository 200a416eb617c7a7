import pytest
import torch

import shardfmt as sf


def test_a_dtype_that_an_older_torch_lacks_is_named(tmp_path, monkeypatch):
    sf.save({"x": torch.zeros(2, dtype=torch.float8_e5m2)}, tmp_path)
    monkeypatch.delattr(torch, "float8_e5m2")
    with pytest.raises(sf.UnsupportedError, match="has no dtype float8_e5m2; upgrade torch"):
        sf.open(tmp_path).read("x")
