import pytest
import torch

from shardfmt.engine.rounding import round_float32
from shardfmt.format.dtypes import dtype_named


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_as_torch_does_around_every_tie(dtype):
    upper = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int32) << 16
    lower = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (upper[:, None] | lower.int()).flatten().view(torch.float32)
    data = round_float32(values.numpy().tobytes(), dtype_named(dtype))
    rounded = torch.frombuffer(bytearray(data), dtype=dtype)
    numbers = ~values.isnan()
    assert torch.equal(rounded[numbers].view(torch.int16), values[numbers].to(dtype).view(torch.int16))
    assert rounded[~numbers].isnan().all()
