import argparse
import fractions
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.deepspeed.folders import GROUPS, SHAPES, optimizer_file, state, write
from tests.interop.reassembly.checks import (
    assert_exact,
    assert_reads,
    edit,
    settings_by_parameter,
    swap,
    weights_of,
)
from tests.ranks import run_ranks
from tests.tensors import assert_same

SAMPLES = [
    "autotp2-dp2-zero1",
    "moe-ep2-4rank-zero2",
    "pipe2-dp2-zero1-tied",
    "universal-zero2",
    "zero0-3rank-bf16",
    "zero1-3rank-bf16optimizer",
    "zero2-3rank-elastic",
    "zero2-3rank-tied-frozen",
    "zero3-3rank-frozen-excluded",
    "zero3-3rank-two-groups",
]


@pytest.mark.parametrize("case", SAMPLES)
def test_samples(samples, case, tmp_path):
    folder = samples / "deepspeed" / case
    expected = load_file(folder / "expected.safetensors")
    only = "model/" if "zero0" in case else ""  # its optimizer was saved without names
    sizes = {"tp": 4} if "autotp" in case else {"dp": 5, "pp": 1, "zero": 1}
    checkpoint = assert_exact(folder / "checkpoint", expected, tmp_path / "out", only, **sizes)
    assert (checkpoint.format, checkpoint.values["epoch"]) == ("deepspeed", 1)
    assert checkpoint.metadata.metas.last_train_step == 3
    assert not [notice for notice in checkpoint.notices if "not read" in notice]


@pytest.mark.parametrize(
    ("stage", "dp", "tp", "dtype", "gap"),
    [
        (1, 1, 1, torch.float32, 0),
        (2, 11, 1, torch.float16, 0),  # rank 10 sorts before rank 2 as text, and some ranks hold nothing
        (2, 4, 2, torch.bfloat16, 3),
        (3, 1, 1, torch.bfloat16, 0),
        (3, 11, 1, torch.float16, 0),
        (3, 2, 1, torch.float32, 0),
        (3, 4, 2, torch.bfloat16, 0),
    ],
)
def test_any_mesh_and_dtype(stage, dp, tp, dtype, gap, tmp_path):
    expected = state(dtype)
    folder = write(tmp_path / "tag", expected, stage, dp, tp, gap=gap)
    checkpoint = assert_exact(folder, expected, tmp_path / "out", dp=3, zero=1, tp=1)
    assert checkpoint.aliases == {"model/head.weight": "model/embed.weight"}
    assert checkpoint.metadata.mesh == {"pp": 1, "dp": dp, "tp": tp}
    assert checkpoint.metadata.metas == sf.TrainingMetadata(24, 3)
    assert settings_by_parameter(checkpoint)["up.bias"] == {"lr": 0.2, "betas": (0.9, 0.95)}
    assert checkpoint.values["scheduler"]["base_lrs"].by_parameter()["gain"] == 0.3
    assert checkpoint.notices == []


def test_a_plain_model_and_optimizer_resume_from_zero_3(tmp_path):
    expected = state(torch.float32)
    folder = write(tmp_path / "tag", expected, 3, 2)
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(6, 10)})
    optimizer = torch.optim.AdamW([{"params": [model.up.bias]}, {"params": [model.up.weight]}])
    sf.load({"model": model, "optimizer": optimizer}, folder, allow_unused=True)
    assert [group["lr"] for group in optimizer.param_groups] == [0.2, 0.1]
    assert_same(model.up.weight, expected["model/up.weight"])
    assert_same(optimizer.state[model.up.bias]["exp_avg"], expected["optimizer/state/up.bias/exp_avg"])
    assert_same(optimizer.state[model.up.bias]["step"], torch.tensor(3.0))


def test_zero_3_weights_are_rounded_a_window_at_a_time_without_torch(tmp_path):
    expected = state(shapes={**SHAPES, "embed.weight": (1501, 401)})
    folder = write(tmp_path / "tag", expected, 3, 3)
    program = (
        "import sys, shardfmt as sf; sf.export(*sys.argv[1:], format='safetensors', max_memory='1MiB'); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folder, tmp_path / "model.safetensors"], check=True)
    assert_same(load_file(tmp_path / "model.safetensors")["embed.weight"], expected["model/embed.weight"])


def load_rounded_on_rank(rank, folder):
    columns = sf.Shard(torch.zeros(13, 3).bfloat16(), sf.Mesh(tp=2).layout((13, 6), sf.Split("tp", 1)))
    whole = torch.zeros(10, 6).bfloat16()
    sf.load(
        {"model": {"embed.weight": columns, "up.weight": whole}}, folder, allow_unused=True, read_once=True
    )
    assert_same(columns.tensor, state()["model/embed.weight"].chunk(2, 1)[rank])
    assert_same(whole, state()["model/up.weight"])


def test_ranks_that_pass_blocks_on_round_zero_3_weights_too(tmp_path):
    run_ranks(2, load_rounded_on_rank, write(tmp_path / "tag", state(), 3, 3))


def test_from_a_bucket(bucket, tmp_path):
    sf.copy(write(tmp_path / "tag", state(), 3, 2, 2), bucket)
    assert_reads(bucket, state())


def test_inside_a_trainers_folder(tmp_path):
    write(tmp_path / "checkpoint-3/global_step3", state(), 3, 2)
    (tmp_path / "checkpoint-3/latest").write_text("global_step3")
    (tmp_path / "checkpoint-3/trainer_state.json").write_text('{"global_step": 3}')
    assert_reads(tmp_path, state())


def test_opening_reads_only_samples_of_the_tensors(tmp_path):
    folder = write(tmp_path / "tag", state(shapes={**SHAPES, "embed.weight": (1000, 100)}), 2, 2)
    assert sf.open(folder)._source.bytes_read < 4096


@pytest.mark.parametrize("text", ["global_step3", "\ufeffglobal_step3\r\n", "best model"])
def test_a_run_folder_stands_for_the_tag_in_latest(text, tmp_path):
    expected = state()
    write(tmp_path / text.strip("\ufeff\r\n"), expected, 2, 2)
    write(tmp_path / "global_step9", state(seed=1), 2, 2)
    (tmp_path / "latest").write_bytes(text.encode())
    (tmp_path / "zero_to_fp32.py").write_text("raise SystemExit")
    assert_reads(tmp_path, expected)


def test_a_run_folder_without_latest_stands_for_its_highest_step(tmp_path):
    write(tmp_path / "global_step9", state(seed=1), 2, 1)
    write(tmp_path / "global_step10", state(), 2, 1)
    assert_reads(tmp_path, state())


@pytest.mark.parametrize("stage", [2, 3])
def test_every_missing_or_cut_file_is_named(stage, tmp_path):
    folder = write(tmp_path / "tag", state(), stage, 2, 2)
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        file.write_bytes(data[:-30])
        with pytest.raises(sf.DamagedError, match=f"/{file.name}"):
            sf.open(folder)
        file.unlink()
        with pytest.raises(sf.DamagedError, match=f"lacks {file.name}"):
            sf.open(folder)
        file.write_bytes(data)


@pytest.mark.parametrize("stage", [2, 3])
def test_swapped_files_are_refused(stage, tmp_path):
    folder = write(tmp_path / "tag", state(), stage, 3)
    swap(optimizer_file(folder, 0), optimizer_file(folder, 1))
    with pytest.raises(sf.DamagedError, match="another rank's"):
        sf.open(folder)


def test_swapped_files_that_were_saved_again_are_known_by_their_masters(tmp_path):
    folder = write(tmp_path / "tag", state(), 2, 3, groups=[[name for group in GROUPS for name in group]])
    swap(optimizer_file(folder, 0), optimizer_file(folder, 1))
    for rank in (0, 1):
        edit(optimizer_file(folder, rank), lambda saved: None)
    with pytest.raises(sf.DamagedError, match="mixed up"):
        sf.open(folder)


@pytest.mark.parametrize(
    ("stage", "other", "name", "message"),
    [
        (3, {"steps": 4}, "zero_pp_rank_1_mp_rank_00_optim_states.pt", "another step"),
        (3, {"steps": 4}, "zero_pp_rank_1_mp_rank_00_model_states.pt", "another save"),
        (2, {}, "zero_pp_rank_1_mp_rank_00_optim_states.pt", "different saves"),
        (2, {}, "mp_rank_00_model_states.pt", "different saves"),
        (3, {"dp": 3}, "zero_pp_rank_1_mp_rank_00_optim_states.pt", "different saves"),
        (2, {"dp": 3}, "zero_pp_rank_2_mp_rank_00_optim_states.pt", "mixes two saves"),
    ],
)
def test_a_file_of_another_save_is_refused(stage, other, name, message, tmp_path):
    folder = write(tmp_path / "tag", state(), stage, 2)
    shutil.copy(write(tmp_path / "other", state(seed=1), stage, **{"dp": 2, **other}) / name, folder)
    with pytest.raises(sf.DamagedError, match=message):
        sf.open(folder)


def test_a_run_that_diverged_still_opens(tmp_path):
    expected = state()
    for name in SHAPES:
        expected[f"optimizer/state/{name}/master"].fill_(float("nan"))
        expected[f"model/{name}"].view(torch.int16).fill_(-1)  # a NaN with other bits
    assert_reads(write(tmp_path / "tag", expected, 2, 2), expected)


def test_without_optimizer_files_zero_2_has_its_weights_and_zero_3_nothing(tmp_path):
    for stage in (2, 3):
        for file in write(tmp_path / f"zero{stage}", state(), stage, 2).glob("*optim_states.pt"):
            file.unlink()
    assert_reads(tmp_path / "zero2", weights_of(state()))
    sf.export(tmp_path / "zero2", tmp_path / "weights.safetensors", format="safetensors")
    with pytest.raises(sf.DamagedError, match="lacks"):
        sf.verify(tmp_path / "zero2")
    with pytest.raises(sf.DamagedError, match="hold the weights too"):
        sf.open(tmp_path / "zero3")


@pytest.mark.parametrize(
    ("stage", "tp", "name"),
    [
        (3, 1, "zero_pp_rank_0_mp_rank_00_model_states.pt"),
        (2, 1, "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        (2, 2, "mp_rank_00_model_states.pt"),
    ],
)
def test_one_ranks_file_is_never_exported_as_the_whole(stage, tp, name, tmp_path):
    file = write(tmp_path / "tag", state(), stage, 2, tp) / name
    for path in (file, shutil.copy(file, tmp_path / "renamed.pt")):
        with pytest.raises(sf.UsageError, match=r"not a whole checkpoint.*DeepSpeed"):
            sf.export(path, tmp_path / "model.safetensors", format="safetensors")


def test_the_model_file_of_zero_2_alone_has_the_whole_model(tmp_path):
    folder = write(tmp_path / "tag", state(), 2, 2)
    sf.export(folder / "mp_rank_00_model_states.pt", tmp_path / "model.safetensors", format="safetensors")
    assert_same(load_file(tmp_path / "model.safetensors")["up.weight"], state()["model/up.weight"])


def test_client_state_and_other_files_are_carried_or_named(tmp_path):
    client = {"args": argparse.Namespace(seed=1), "odd": fractions.Fraction(1, 3), "ema": torch.ones(2)}
    folder = write(tmp_path / "tag", state(), 2, 2, progress="theirs", **client)
    (folder / "notes.txt").write_text("")
    edit(optimizer_file(folder, 1), lambda saved: saved.update(novelty=1))
    report = sf.reshard(folder, tmp_path / "out")
    output = sf.open(tmp_path / "out")
    assert output.values["args"] == {"seed": 1}
    assert output.values["client_state"] == {"progress": "theirs"}
    assert output.values["deepspeed"]["optimizer"] == {"overflow": False}
    assert_same(output.read("ema"), torch.ones(2))
    for word in ("notes.txt", "Fraction", "novelty"):
        assert any(word in notice for notice in report.notices)


def test_each_ranks_own_client_state_is_kept(tmp_path):
    folder = write(tmp_path / "tag", state(), 3, 2, seed=0, epoch=1)
    edit(folder / "zero_pp_rank_1_mp_rank_00_model_states.pt", lambda saved: saved.update(seed=7))
    assert sf.open(folder).values["client_state_by_rank"] == {"zero_pp_rank_1_mp_rank_00": {"seed": 7}}


def test_a_zero_3_parameter_that_is_in_no_file_is_named_and_not_given_as_empty(tmp_path):
    folder = write(tmp_path / "tag", state(), 3, 2, groups=GROUPS[:2])
    checkpoint = sf.open(folder)
    assert "model/gain" not in checkpoint.tensors
    assert any("no file holds gain" in notice for notice in checkpoint.notices)


def test_state_that_is_not_elementwise_costs_the_optimizer_but_not_the_weights(tmp_path):
    folder = write(tmp_path / "tag", state(), 3, 2)

    def add_factor(saved):
        saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]["factor"] = torch.ones(2, 2)

    for rank in (0, 1):
        edit(optimizer_file(folder, rank), add_factor)
    checkpoint = assert_reads(
        folder, {name: tensor for name, tensor in state().items() if "exp_avg" not in name}
    )
    with pytest.raises(sf.UsageError, match="'factor'"):
        checkpoint.values["optimizer/param_groups"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ds_autoep_layers": [{}]}, "AutoEP"),
        ({"ds_config": {"zero_optimization": {"stage": 3, "mics_shard_size": 1}}}, "MiCS"),
        ({"param_shapes": {"gain": ()}}, "early release"),
        ({"param_shapes": None}, "early release"),
        ({"universal_checkpoint_info": None}, "no record of how they were cut"),
        ({"universal_checkpoint_info": {"tp_replicated_parameter_patterns": ["(a+)+$"]}}, "too intricate"),
        ({"universal_checkpoint_info": {"parameter_to_average_patterns": [".*"]}}, "would average them"),
        ({"universal_checkpoint_info": {"autotp_unsupported_parameter_patterns": {".*": ""}}}, "cannot join"),
    ],
)
def test_what_is_not_read_is_refused_by_name(keys, message, tmp_path):
    with pytest.raises(sf.UnsupportedError, match=message):
        sf.open(write(tmp_path / "tag", state(), 3, 2, 2, **keys))


def test_nvme_offload_is_refused(tmp_path):
    folder = write(tmp_path / "tag", state(), 3, 2)
    (folder / "offloaded_tensors/rank0").mkdir(parents=True)
    with pytest.raises(sf.UnsupportedError, match="NVMe"):
        sf.open(folder)
