import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import shardfmt as sf
from shardfmt.interop import formats
from tests.interop.hf_models import write_hf
from tests.interop.trainers.folders import write_trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

STATE = {"model": {"w": torch.ones(2)}}
WRITERS = {
    "shardfmt": lambda folder: sf.save(STATE, folder),
    "dcp": lambda folder: dcp.save(STATE, checkpoint_id=folder),
    "hf": write_hf,
    "transformers": write_trainer,
}


@pytest.mark.parametrize("format", WRITERS)
def test_every_command_names_the_files_that_were_not_read(tmp_path, format):
    folder = tmp_path / "source"
    WRITERS[format](folder)
    assert "no part of the checkpoint" not in str(sf.verify(folder).notices)
    (folder / "logs").mkdir()
    for name in ("ema.pt", "logs/events", ".DS_Store", ".gitattributes"):
        (folder / name).write_text("x")
    for notices in (
        sf.inspect(folder)["notices"],
        sf.verify(folder).notices,
        sf.reshard(folder, tmp_path / "ours").notices,
        sf.export(folder, tmp_path / "out.pt", format="torch").notices,
    ):
        assert sum(notice.endswith("no part of the checkpoint: ema.pt, logs/") for notice in notices) == 1


def one_of_our_data_files(folder):
    sf.save(STATE, folder / "ours")
    return next(folder.glob("ours/*/*.safetensors"))


def a_hugging_face_shard(folder):
    save_file({"w": torch.ones(2)}, folder / "model-00001-of-00002.safetensors")
    return folder / "model-00001-of-00002.safetensors"


def a_nanotron_shard(folder):
    save_file({"data": torch.ones(2)}, folder / "w.safetensors", {"local_global_slices_pairs": "0,2,1#0,2,1"})
    return folder / "w.safetensors"


def an_inference_engines_shard(folder):
    for rank in range(2):
        save_file({"w": torch.ones(2)}, folder / f"model-rank-{rank}-part-0.safetensors")
    return folder / "model-rank-1-part-0.safetensors"


def a_shard_of_dcps_hugging_face_writer(folder):
    dcp.save({"w": torch.ones(2)}, storage_writer=dcp.HuggingFaceStorageWriter(folder, save_distributed=True))
    (path,) = folder.rglob("shard-00001-*")
    assert sf.open(path).notices == []
    shutil.copy(path, path.with_name(path.name.replace("shard-00001", "shard-00002")))
    return path


def a_llama_shard(folder):
    for rank in range(2):
        torch.save({"w": torch.ones(2)}, folder / f"consolidated.0{rank}.pth")
    return folder / "consolidated.00.pth"


@pytest.mark.parametrize(
    "write",
    [
        one_of_our_data_files,
        a_hugging_face_shard,
        a_nanotron_shard,
        an_inference_engines_shard,
        a_shard_of_dcps_hugging_face_writer,
        a_llama_shard,
    ],
)
def test_a_shard_can_be_looked_at_but_not_written_as_the_whole(tmp_path, write):
    (tmp_path / "in").mkdir()
    path = write(tmp_path / "in")
    checkpoint = sf.open(path)
    assert checkpoint.tensors and "not a whole checkpoint" in checkpoint.notices[0]
    for command in (
        lambda: sf.export(path, tmp_path / "out", format="safetensors"),
        lambda: sf.reshard(path, tmp_path / "out"),
        lambda: sf.average([path, path], tmp_path / "out"),
    ):
        with pytest.raises(sf.UsageError, match="not a whole checkpoint"):
            command()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model-00001-of-00001.bin", "consolidated.00.pth", "lora_rank8.pt"])
def test_a_whole_model_under_a_shards_name(tmp_path, name):
    torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert sf.export(tmp_path / name, tmp_path / "out.safetensors", format="safetensors").notices == []


class Tagged(torch.Tensor):
    pass


def test_a_subclass_in_a_dcp_folder_is_unsupported_and_costs_no_other(tmp_path):
    dcp.save({"odd": torch.ones(2).as_subclass(Tagged), "w": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(sf.UnsupportedError, match="Tagged"):
        sf.open(tmp_path / "dcp").read("odd")
    assert "odd was not checked: it holds" in sf.verify(tmp_path / "dcp").notices[1]
    assert "Tagged" in sf.reshard(tmp_path / "dcp", tmp_path / "ours").notices[0]
    assert list(sf.open(tmp_path / "ours").tensors) == ["w"]


def test_every_function_in_the_table_exists():
    for format in formats.FORMATS:
        for name in filter(None, (format.open, format.detect, format.shard, format.saved_step)):
            assert callable(formats._function(name))


def test_the_data_of_a_killed_save_is_named(tmp_path):
    sf.save(STATE, tmp_path / "ours")
    (tmp_path / "ours" / f"data-{'0' * 16}").mkdir()
    (tmp_path / "ours" / f"data-{'0' * 16}" / "part.safetensors").write_text("x")
    (notice,) = sf.verify(tmp_path / "ours").notices
    assert "a save that was killed" in notice
