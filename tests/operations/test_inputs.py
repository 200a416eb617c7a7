"""What every command says about, or refuses in, its sources."""

import pytest
import torch

import shardfmt as sf
from tests.interop.hf_models import write_hf

WRITERS = {
    "reshard": sf.reshard,
    "reshard to dcp": lambda source, output: sf.reshard(source, output, format="dcp"),
    "average": lambda source, output: sf.average([source, source], output),
    "copy with a selection": lambda source, output: sf.copy(source, output, only="model"),
}
READERS = {"diff": lambda source, _: sf.diff(source, source), "scan": lambda source, _: sf.scan(source)}


@pytest.mark.parametrize("command", [*WRITERS, *READERS])
def test_a_file_that_is_left_behind_is_named(tmp_path, command):
    write_hf(tmp_path / "hf")
    sf.save({"model": {"w": torch.ones(1)}}, tmp_path / "ours")
    for source in ("hf", "ours"):
        (tmp_path / source / "notes.txt").write_text("important")
        report = (WRITERS | READERS)[command](tmp_path / source, tmp_path / f"{source}-out")
        assert sum("notes.txt" in notice for notice in report.notices) == 1


@pytest.mark.parametrize("command", WRITERS)
def test_one_shard_is_never_written_as_the_whole(tmp_path, command):
    write_hf(tmp_path / "hf", files=2)
    with pytest.raises(sf.UsageError, match="not a whole checkpoint"):
        WRITERS[command](tmp_path / "hf/model-00001-of-00002.safetensors", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", [sf.reshard, sf.copy])
def test_a_trainer_does_not_prune_the_step_that_is_being_read(tmp_path, command):
    with sf.CheckpointManager(tmp_path / "run", keep_last=1) as manager:
        manager.save(1, {"w": torch.full((2,), 1.0)})

        def train_on(_):
            if not (tmp_path / "run/step-2").exists():
                manager.save(2, {"w": torch.full((2,), 2.0)})

        command(tmp_path / "run", tmp_path / "out", progress=train_on)
        assert sf.open(tmp_path / "out").read("w").tolist() == [1, 1]
        manager.save(3, {"w": torch.full((2,), 3.0)})
        assert [entry.step for entry in manager.list()] == [3]
