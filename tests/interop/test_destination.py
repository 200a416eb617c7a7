import pytest
import torch

import shardfmt as sf
from tests.interop.hf_models import write_hf

WRITERS = {
    "reshard": sf.reshard,
    "average": lambda source, output, **options: sf.average([source], output, **options),
    "hf": lambda *places, **options: sf.export(*places, format="hf", **options),
    "file": lambda *places, **options: sf.export(*places, format="safetensors", **options),
}


@pytest.fixture
def model(tmp_path):
    write_hf(tmp_path / "model", files=2)
    return tmp_path / "model"


@pytest.mark.parametrize("writer", WRITERS)
def test_nothing_is_written_into_the_source(model, tmp_path, writer):
    before = sorted(model.rglob("*"))
    (tmp_path / "link").symlink_to(model)
    for folder in (model, tmp_path / "link"):
        with pytest.raises(sf.UsageError, match="lies in the source"):
            WRITERS[writer](model, folder / "model.safetensors", overwrite=True)
    assert sorted(model.rglob("*")) == before
    WRITERS[writer](model, tmp_path / "model-2")


@pytest.mark.parametrize("writer", ["reshard", "average"])
@pytest.mark.parametrize("mark", ["latest.txt", ".metadata", "checkpoint_metadata.json", "model.safetensors"])
def test_output_never_hides_a_checkpoint_of_another_format(model, tmp_path, writer, mark):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / mark).write_text("10")
    with pytest.raises(sf.ExistsError, match="would hide"):
        WRITERS[writer](model, tmp_path / "old", overwrite=True)
    assert [path.name for path in (tmp_path / "old").iterdir()] == [mark]


def test_a_file_needs_a_name_that_fits(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "in.pt")
    for name, message in (("out/", "names a folder"), ("out.safetensors", r"end its name in \.pt")):
        with pytest.raises(sf.UsageError, match=message):
            sf.export(tmp_path / "in.pt", f"{tmp_path}/{name}", format="torch")
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


@pytest.mark.parametrize("writer", WRITERS)
def test_no_step_of_a_source_run_is_replaced(tmp_path, writer):
    manager = sf.CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, {"model": {"w": torch.full((2,), float(step))}})
    with pytest.raises(sf.UsageError, match="lies in the source"):
        WRITERS[writer](tmp_path, manager.path(1), overwrite=True)
    assert sf.open(manager.path(1)).read("model/w").tolist() == [1, 1]
