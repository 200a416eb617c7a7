import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardfmt as sf
from shardfmt.storage import open_store
from tests.interop.trainers.folders import trained, write_trainer
from tests.tensors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def folder(tmp_path):
    return write_trainer(tmp_path / "checkpoint-5")


def assert_resumes(path, suffix=""):
    (model, optimizer), (saved_model, saved_optimizer) = trained(0), trained(5)
    sf.load({f"model{suffix}": model, f"optimizer{suffix}": optimizer}, path)
    for parameter, saved in zip(model.parameters(), saved_model.parameters(), strict=True):
        assert_same(parameter.detach(), saved.detach())
        assert_same(optimizer.state[parameter]["exp_avg"], saved_optimizer.state[saved]["exp_avg"])


def test_a_trainers_folder_is_carried_over_whole(folder, tmp_path):
    assert sf.reshard(folder, tmp_path / "ours").notices == []
    assert (sf.open(folder).format, sf.inspect(folder)["trainer"]) == ("hf", "transformers")
    for path in (folder, tmp_path / "ours"):
        assert_resumes(path)
        checkpoint = sf.open(path)
        assert checkpoint.values["scheduler"] == {"last_epoch": 5}
        assert [state["cpu"].item() for state in checkpoint.values["rng_state"].values()] == [0, 1]
        names = ("config.json", "trainer_state.json", "training_args.bin")
        assert dict(checkpoint.attachments) == {name: (folder / name).read_bytes() for name in names}


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt", "rng_state_1.pth", "trainer_state.json"])
def test_a_cut_file_is_damage_but_the_weights_can_be_rescued(folder, tmp_path, file):
    (folder / file).write_bytes((folder / file).read_bytes()[:-3])
    for command in (sf.verify, lambda path: sf.reshard(path, tmp_path / "ours")):
        with pytest.raises(sf.DamagedError, match=file):
            command(folder)
    sf.load({"model": torch.nn.Linear(3, 2)}, folder)
    sf.export(folder, tmp_path / "out.safetensors", format="safetensors")
    assert_same(load_file(tmp_path / "out.safetensors")["weight"], trained(5)[0].weight.detach())


def test_verify_finds_a_flipped_bit_in_the_moments(folder):
    data = bytearray((folder / "optimizer.pt").read_bytes())
    model, optimizer = trained(5)
    data[data.index(optimizer.state[model.weight]["exp_avg"].numpy().tobytes())] ^= 1
    (folder / "optimizer.pt").write_bytes(data)
    with pytest.raises(sf.DamagedError, match=r"optimizer\.pt.*CRC"):
        sf.verify(folder)


def test_a_lost_optimizer_and_a_second_copy_of_the_weights_are_named(folder):
    (folder / "optimizer.pt").unlink()
    torch.save({}, folder / "pytorch_model_fsdp.bin")
    notices = "\n".join(sf.open(folder).notices)
    assert "no optimizer" in notices and "pytorch_model_fsdp.bin is left behind" in notices


def test_accelerates_dcp_subfolders(tmp_path):
    folder = tmp_path / "state"
    for number, seed in enumerate((1, 5)):
        weights, moments = get_state_dict(*trained(seed))
        dcp.save({"model": weights}, checkpoint_id=folder / f"pytorch_model_fsdp_{number}")
        dcp.save({"optimizer": moments}, checkpoint_id=folder / f"optimizer_{number}")
    torch.save({"step": 1}, folder / "random_states_0.pkl")
    (folder / "optimizer_1" / "notes.txt").touch()
    assert_resumes(folder, "_1")
    assert sf.open(folder).notices[0].endswith(": optimizer_1/notes.txt")
    assert "in 4 of 4 files" in sf.verify(folder).notices[0]


def test_models_that_hooks_have_saved_in_subfolders(folder):
    (folder / "unet").mkdir()
    (folder / "model.safetensors").unlink()
    (folder / "trainer_state.json").unlink()
    save_file({"w": torch.ones(2)}, folder / "unet" / "diffusion_pytorch_model.safetensors")
    torch.save({}, folder / "random_states_0.pkl")
    assert sf.open(folder).read("unet/w").tolist() == [1, 1]


def test_an_index_may_name_shards_of_any_name(folder):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    index = {"weight_map": dict.fromkeys(["weight", "bias"], "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_resumes(folder)
    assert sf.open(folder).notices == []


def test_a_run_in_a_bucket(folder, bucket):
    store = open_store(bucket)
    for file in folder.iterdir():
        store.write(f"checkpoint-5/{file.name}", [file.read_bytes()], file.stat().st_size)
    assert_resumes(bucket)
    assert "in 1 of 2 files" in sf.verify(bucket).notices[0]


def test_deepspeed_inside_a_trainers_folder(samples, folder):
    case = samples / "deepspeed" / "zero3-3rank-two-groups"
    for name in ("optimizer.pt", "scheduler.pt"):
        (folder / name).unlink()
    shutil.copytree(case / "checkpoint", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    checkpoint = sf.open(folder)
    for name, tensor in load_file(case / "expected.safetensors").items():
        assert_same(checkpoint.read(name), tensor, name)
    assert "model.safetensors is left behind" in str(sf.verify(folder).notices)
    assert "trainer_state.json" in checkpoint.attachments


def test_two_deepspeed_models_in_accelerates_folder(samples, tmp_path):
    cases = {"": "zero3-3rank-two-groups", "_1": "zero2-3rank-tied-frozen"}
    for suffix, case in cases.items():
        (tag,) = (samples / "deepspeed" / case / "checkpoint").glob("global_step*")
        shutil.copytree(tag, tmp_path / f"pytorch_model{suffix}")
    (tmp_path / "latest").write_text("pytorch_model_1")
    torch.save({}, tmp_path / "random_states_0.pkl")
    checkpoint = sf.open(tmp_path)
    for suffix, case in cases.items():
        for name, tensor in load_file(samples / "deepspeed" / case / "expected.safetensors").items():
            assert_same(checkpoint.read(name.replace("/", f"{suffix}/", 1)), tensor, name)


def test_a_cut_optimizer_is_never_loaded_as_an_absent_one(folder):
    (folder / "optimizer.pt").write_bytes(b"PK")
    model, optimizer = trained()
    with pytest.raises(sf.DamagedError, match=r"optimizer\.pt"):
        sf.load({"model": model, "optimizer": optimizer}, folder, allow_missing=True)
