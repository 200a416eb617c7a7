import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from tests.interop.losses import assert_no_loss_is_silent
from tests.interop.trainers.folders import write_trainer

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


def writable_copy(source, destination):
    shutil.copytree(source, destination, copy_function=shutil.copyfile)
    for path in [destination, *destination.rglob("*")]:
        path.chmod(0o755)
    return destination


@pytest.mark.slow
@pytest.mark.parametrize("library", ["dcp", "deepspeed", "megatron", "nanotron"])
def test_no_file_of_a_sample_is_lost_in_silence(samples, library, tmp_path):
    for case in (samples / library).iterdir():
        assert_no_loss_is_silent(writable_copy(case / "checkpoint", tmp_path / case.name))


def test_a_universal_checkpoint_without_one_step_count_is_damaged(samples, tmp_path):
    run = writable_copy(samples / "deepspeed/universal-zero2/checkpoint", tmp_path / "run")
    (run / "global_step3_universal/zero/gain/step.pt").unlink()
    with pytest.raises(sf.DamagedError, match=r"lacks zero/gain/step\.pt"):
        sf.verify(run)


def test_a_usual_file_is_named_only_when_it_is_absent(samples, tmp_path):
    step = writable_copy(samples / "nanotron/v1.2-tp2/checkpoint", tmp_path / "step")
    trainer = write_trainer(tmp_path / "checkpoint-5")
    assert "or lost" not in str([sf.verify(step).notices, sf.verify(trainer).notices])
    (step / "lr_scheduler/lr_scheduler.pt").unlink()
    assert sf.verify(step).notices[-1].endswith("or lost: lr_scheduler/")
    assert_no_loss_is_silent(trainer)
