import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import shardfmt as sf
from tests.interop.nanotron.folders import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    QKV,
    Run,
    assert_holds,
    contents_of,
    files_of,
)

QKV_FOLDER = "model/model/decoder/0/pp_block/attn/qkv_proj"
SHARD = QKV_FOLDER + "/model_weight_pp-rank-0-of-2_tp-rank-{}-of-2.safetensors"
OPTIMIZER = "optimizer/optimizer_pp-0-of-2_dp-{}-of-2_tp-1-of-2_exp-0-of-1.pt"
SCHEDULER = "lr_scheduler/lr_scheduler_pp-1-of-2_tp-1-of-2_exp-0-of-1.pt"


@pytest.fixture(scope="module")
def run():
    return Run()


@pytest.fixture
def folder(run, tmp_path):
    return run.write(tmp_path / "3", tp=2, dp=2, zero=1, stages=[2, 0])


def edit(path, change):
    saved = contents_of(path)
    change(saved)
    if path.suffix == ".pt":
        torch.save(saved, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(saved))
    else:
        path.unlink()  # its tensors may be mapped from the file
        save_file(saved["tensors"], path, saved["metadata"])


def test_the_catalogue(run, folder):
    checkpoint = sf.open(folder)
    assert_holds(checkpoint, run.tensors)
    assert list(checkpoint.tensors)[: len(run.parameters)] == [f"model/{name}" for name in run.parameters]
    assert checkpoint.aliases == {f"model/{HEAD}": f"model/{EMBEDDING}"}
    assert checkpoint.attachments["config.yaml"] == (folder / "config.yaml").read_bytes()

    def ranks(name):
        return [piece.rank for piece in checkpoint.tensors[name].pieces]

    assert ranks(f"model/{QKV}") == [0, 1]
    assert ranks(f"optimizer/state/{QKV}/master") == [0, 1, 2, 3]
    assert ranks(f"optimizer/state/{FINAL_NORM}/exp_avg") == [4, 6]

    metadata = checkpoint.metadata
    assert (metadata.pp, metadata.dp, metadata.tp) == (2, 2, 2)
    assert metadata.custom_metas == {"note": "naïve", "scores": [1, 2.5]}
    assert metadata.metas.data_stages[0].consumed_tokens_per_dataset_folder == {"data/train": 720}
    rates = {name: 1 / (2 + index) for index, name in enumerate(run.parameters)}
    groups = checkpoint.values["optimizer/param_groups"].by_parameter()
    assert {name: group["initial_lr"] for name, group in groups.items()} == rates
    assert checkpoint.values["scheduler"]["base_lrs"].by_parameter() == rates


def test_rules_are_inferred_at_tp_1_with_whole_heads(run, tmp_path):
    tensors = sf.open(run.write(tmp_path)).tensors
    assert tensors[f"model/{QKV}"].rules == (sf.Split("tp", 0, (8, 4, 4), unit=2),)
    assert tensors[f"model/{QKV.replace('qkv', 'o')}"].rules == (sf.Split("tp", 1, unit=2),)
    assert tensors[f"model/{FINAL_NORM}"].rules == ()


def test_every_form_of_file_name(run, folder):
    for path in list(folder.rglob("*.safetensors")):
        faulty = path.name.replace("model_weight_", "model_model_weight.safetensors_")
        path.rename(path.with_name("weight" if path.name == "model_weight.safetensors" else faulty))
    (folder / QKV_FOLDER / ".DS_Store").write_bytes(b"\0")
    assert_holds(sf.open(folder), run.tensors)


def test_expert_shards_are_read_by_their_pairs(run, tmp_path):
    folder = run.write(tmp_path / "in")
    shutil.rmtree(folder / "optimizer")
    shutil.rmtree(folder / "lr_scheduler")
    whole, home = torch.arange(8.0), folder / "model/model/decoder/0/pp_block/mlp/experts"
    home.mkdir()
    for expert in range(2):
        pairs = f"None,None,None#{4 * expert},{4 * expert + 4},None"
        metadata = {"version": "1.2", "unsharded_shape": "(np.int64(8),)", "local_global_slices_pairs": pairs}
        name = f"model_w_1_pp-rank-0-of-1_tp-rank-0-of-1_exp-rank-{expert}-of-2.safetensors"
        save_file({"data": whole.chunk(2)[expert]}, home / name, metadata)
    assert_holds(sf.open(folder), {"model/model.decoder.0.pp_block.mlp.experts.w_1": whole})
    with pytest.raises(sf.UsageError, match="no place for ep"):
        sf.reshard(folder, tmp_path / "out", tp=2)


@pytest.mark.parametrize("text", [b"3", b"\xef\xbb\xbf 03\r\n", "3\n".encode("utf-16")])
def test_a_run_folder_opens_as_its_latest_step(folder, text):
    (folder.parent / "latest.txt").write_bytes(text)
    assert sf.open(folder.parent).path == str(folder)


@pytest.mark.parametrize(
    ("text", "error"), [("", sf.DamagedError), ("../3", sf.DamagedError), ("4", sf.NotFoundError)]
)
def test_a_bad_latest_step(folder, text, error):
    (folder.parent / "latest.txt").write_text(text)
    with pytest.raises(error, match=r"latest\.txt"):
        sf.open(folder.parent)


def test_json_as_an_editor_saves_it(run, folder):
    for path in folder.rglob("*.json"):
        path.write_text(json.dumps(contents_of(path), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_holds(sf.open(folder), run.tensors)


def test_weights_load_without_an_optimizer(run, folder):
    shutil.rmtree(folder / "optimizer")
    assert_holds(sf.open(folder), {name: t for name, t in run.tensors.items() if name.startswith("model/")})


def test_losing_any_needed_file_is_an_error(folder, tmp_path):
    for name in set(files_of(folder)) - {"config.yaml", "model_config.json"}:
        (folder / name).rename(tmp_path / "aside")
        with pytest.raises(sf.DamagedError, match="missing"):
            sf.open(folder)
        (tmp_path / "aside").rename(folder / name)


@pytest.mark.parametrize("lost", ["decoder/1", "final_layer_norm", "decoder/0/pp_block/input_layernorm"])
def test_a_lost_tensor_is_noticed_without_an_optimizer(folder, lost):
    shutil.rmtree(folder / "optimizer")
    shutil.rmtree(folder / "model/model" / lost)
    with pytest.raises(sf.DamagedError, match=f"missing the weight model.{lost.replace('/', '.')}"):
        sf.open(folder)


@pytest.mark.parametrize(
    ("original", "stray"),
    [
        (SHARD.format(0), SHARD.format(2)),
        (SHARD.format(0), SHARD.format(0).replace("tp-rank-0-of-2", "tp-rank-0-of-4")),
        (SHARD.format(0), SHARD.format(0).replace("pp-rank-0", "pp-rank-1")),
        (SHARD.format(0), SHARD.format(0).replace("model_weight", "model_model_weight.safetensors")),
        (SHARD.format(0), SHARD.format(0).replace("decoder/0", "decoder/7")),
        (SHARD.format(0), f"{QKV_FOLDER}/model_weight.safetensors"),
        (SHARD.format(0), f"{QKV_FOLDER}/model_weight (copy).safetensors"),
        (OPTIMIZER.format(0), OPTIMIZER.format(2)),
        (SCHEDULER, "lr_scheduler/lr_scheduler.pt"),
    ],
)
def test_a_stray_file_is_an_error(folder, original, stray):
    (folder / stray).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / original, folder / stray)
    with pytest.raises(sf.DamagedError, match="stray") as raised:
        sf.open(folder)
    assert stray in str(raised.value)


def test_a_shard_under_another_rank_s_name(folder):
    shutil.copy(folder / SHARD.format(0), folder / SHARD.format(1))
    with pytest.raises(sf.DamagedError, match=r"tp-rank-1-of-2.*holds the shard of tp rank 0"):
        sf.open(folder)


@pytest.mark.parametrize(
    "name", [SHARD.format(1), OPTIMIZER.format(1), SCHEDULER, "checkpoint_metadata.json", "model_config.json"]
)
def test_a_file_cut_short_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size - 9)
    with pytest.raises(sf.DamagedError, match=name):
        sf.open(folder)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (SHARD.format(1), lambda s: s["metadata"].pop("unsharded_shape"), "lacks 'unsharded_shape'"),
        (SHARD.format(1), lambda s: s["metadata"].update(unsharded_shape="(32, 8)"), "unsharded shape"),
        (SHARD.format(1), lambda s: s["tensors"].update(data=torch.zeros(8, 8)), "dtype"),
        (SHARD.format(1), lambda s: s["tensors"].update(more=torch.zeros(1)), "one tensor"),
        (OPTIMIZER.format(1), lambda s: s["state"][0].update(step=torch.tensor(2.0)), "another step"),
        (OPTIMIZER.format(1), lambda s: s["state"][2].update(exp_avg=torch.zeros(3)), "exp_avg of"),
        (OPTIMIZER.format(1), lambda s: s["state"][2].pop("exp_avg"), "does not hold"),
        (OPTIMIZER.format(1), lambda s: s["param_groups"][1].update(lr=9.0), "disagrees"),
        (OPTIMIZER.format(1), lambda s: s["names"].update({1: QKV}), "one to one"),
        (OPTIMIZER.format(1), lambda s: s["gradient_accumulator"].update(x=0), "same parameters"),
        (OPTIMIZER.format(1), lambda s: s.update(state=[]), "must be a dict"),
        (SCHEDULER, lambda s: s.update(last_epoch=4), "disagree"),
        (SCHEDULER, lambda s: s["base_lrs"].pop(), "number of parameter groups"),
        ("optimizer/optimizer_config.json", lambda s: s["parallelism"].update(tp_size="4"), "tp=4"),
        ("checkpoint_metadata.json", lambda s: s.update(dp=1 << 20), "ranks"),
        ("checkpoint_metadata.json", lambda s: s.update(version="1.1"), "only 1.2"),
        ("checkpoint_metadata.json", lambda s: s["metas"].update(consumed_train_samples=1), "consumed"),
        ("model_config.json", lambda s: s.update(num_attention_heads=0), "num_attention_heads"),
    ],
)
def test_a_file_that_does_not_fit(folder, name, change, message):
    edit(folder / name, change)
    with pytest.raises(sf.DamagedError, match=message):
        sf.open(folder)


def test_a_newer_version(folder):
    edit(folder / "checkpoint_metadata.json", lambda saved: saved.update(version="1.10"))
    with pytest.raises(sf.TooNewError, match=r"1\.10"):
        sf.open(folder)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_pickle_is_executed(run, folder, tmp_path):
    code = MakesFolder(tmp_path / "executed")
    (folder / "random").mkdir()
    (folder / "random/tp-0-of-2_dp-0-of-2_pp-0-of-2.pt").write_bytes(pickle.dumps(code))
    edit(folder / SCHEDULER, lambda saved: saved.update(hook=code))
    notices = "\n".join(sf.reshard(folder, tmp_path / "out", tp=1).notices)
    assert "random/ is left behind" in notices
    assert "scheduler is left behind: it holds posix.mkdir" in notices
    assert_holds(sf.open(tmp_path / "out"), run.tensors)
    assert not (tmp_path / "executed").exists()


def test_resharding_does_not_import_torch(folder, tmp_path):
    code = "import sys, shardfmt; shardfmt.reshard(*sys.argv[1:], tp=1); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder, tmp_path / "out"], check=True)


@pytest.mark.parametrize("rewritten", [False, True])
def test_swapped_optimizer_files_are_noticed(folder, tmp_path, rewritten):
    if rewritten:
        folder = tmp_path / sf.reshard(folder, tmp_path / "again").path
    first, second = (folder / OPTIMIZER.format(replica) for replica in range(2))
    first.rename(tmp_path / "spare")
    second.rename(first)
    (tmp_path / "spare").rename(second)
    with pytest.raises(sf.DamagedError, match="another rank's"):
        sf.open(folder)
