import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardfmt as sf
from shardfmt.interop.detect import open_source
from tests.interop.hf_models import write_hf


@pytest.fixture
def own(tmp_path):
    write_hf(tmp_path / "m")
    sf.reshard(tmp_path / "m", tmp_path / "own")
    return tmp_path / "own"


def test_a_path_to_the_manifest_opens_its_folder(own):
    assert open_source(own / "manifest.json").store.url() == str(own)


def test_another_programs_manifest_is_passed_over(tmp_path):
    write_hf(tmp_path / "m")
    for folder in (tmp_path, tmp_path / "m"):
        (folder / "manifest.json").write_text('{"name": "an extension"}')
    assert sf.open(tmp_path / "m").format == "hf"
    with pytest.raises(sf.NotFoundError, match="belongs to another program"):
        sf.open(tmp_path)


@pytest.mark.parametrize("data", [b"", bytes(100)])
def test_a_wiped_manifest_is_damage(own, data):
    (own / "manifest.json").write_bytes(data)
    with pytest.raises(sf.DamagedError, match=r"manifest\.json"):
        sf.open(own)


def test_a_save_without_its_manifest_is_called_unfinished(own):
    (own / "manifest.json").unlink()
    with pytest.raises(sf.NotFoundError, match="never finished"):
        sf.open(own)


def test_a_run_opens_as_its_latest_checkpoint(tmp_path):
    manager = sf.CheckpointManager(tmp_path / "run")
    for step in (9, 10):
        manager.save(step, {"w": torch.tensor(step)})
    checkpoint = sf.open(tmp_path / "run")
    assert checkpoint.read("w") == 10
    assert sf.open(checkpoint.path).read("w") == 10 and checkpoint.path != str(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_and_torch_files_are_told_apart(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "d")
    torch.save({"w": torch.ones(2)}, tmp_path / "no-ending")
    assert [sf.open(tmp_path / name).format for name in ("d", "no-ending")] == ["dcp", "torch"]


@pytest.mark.parametrize(
    ("file", "location", "message"),
    [
        ("notes.txt", "absent", "does not exist"),
        ("notes.txt", "", r"it has notes\.txt"),
        ("notes.txt", "notes.txt", "neither a safetensors file nor"),
        ("model.pt", "", "name that file"),
        ("__0_0.distcp", "", r"no \.metadata"),
    ],
)
def test_anything_else_is_described(tmp_path, file, location, message):
    (tmp_path / file).write_text("hello")
    with pytest.raises(sf.NotFoundError, match=message):
        sf.open(tmp_path / location)


@pytest.mark.parametrize("location", ["", "model.safetensors"])
def test_a_git_lfs_pointer_is_explained(tmp_path, location):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(sf.DamagedError, match="git lfs pull"):
        sf.open(tmp_path / location)
