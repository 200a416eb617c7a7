import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf

WEIGHT = torch.arange(400_000, dtype=torch.float32)  # more than the least memory budget


def flip_last_value(file):
    data = bytearray(file.read_bytes())
    data[data.index(WEIGHT[-4:].numpy().tobytes()) + 15] ^= 1
    file.write_bytes(data)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", ["torch", "dcp"])
def test_a_flipped_bit_fails_the_crc_from_torch_save(tmp_path, format):
    state = {"empty": torch.ones(0), "first": torch.ones(3), "w": WEIGHT}
    path = file = tmp_path / "saved"
    if format == "dcp":
        dcp.save(state, checkpoint_id=path)
        file = path / "__0_0.distcp"
    else:
        torch.save(state, path)
    report = sf.verify(path, max_memory="1MiB")
    assert "CRC-32 from torch.save in 1 of 1 files" in report.notices[0]
    assert report.bytes_read == WEIGHT.nbytes + 12
    flip_last_value(file)
    with pytest.raises(sf.DamagedError, match=f"{file.name}.*does not match its CRC"):
        sf.verify(path, max_memory="1MiB")


def test_a_file_saved_without_crcs_is_not_called_checked(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": WEIGHT}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    flip_last_value(tmp_path / "w.pt")
    assert "only its structure was checked" in sf.verify(tmp_path / "w.pt").notices[0]
