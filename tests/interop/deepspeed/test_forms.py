"""Checkpoints with files of their own: no ZeRO, pipelines, experts, and the universal form."""

import pytest
import torch

import shardfmt as sf
from tests.interop.deepspeed.folders import (
    GROUPS,
    MOMENTS,
    SHAPES,
    TP_RULES,
    optimizer_file,
    partition,
    state,
    write,
)
from tests.interop.reassembly.checks import (
    assert_exact,
    assert_reads,
    edit,
    settings_by_parameter,
    trained,
    weights_of,
)
from tests.tensors import assert_same


def model_file(module, dp=1, mp=1, **keys):
    return {"module": module, "dp_world_size": dp, "mp_world_size": mp, "ds_version": "0.9.0", **keys}


def save_zero(folder, expected, groups, counts, rank, mp_rank=0):
    """`groups` has, for each group, the parameters and this rank's place among those that share them."""
    masters, states = [], {}
    for index, ((names, place), count) in enumerate(zip(groups, counts, strict=True)):
        flats = {
            key: partition([expected[f"optimizer/state/{name}/{key}"] for name in names], 1, count, place)[0]
            for key in ("master", *MOMENTS)
        }
        masters.append(flats.pop("master"))
        states[index] = flats
    inner = {"state": states, "param_groups": [{"step": 5, "params": [index]} for index in states]}
    saved = {
        "single_partition_of_fp32_groups": masters,
        "base_optimizer_state": inner,
        "partition_count": counts,
    }
    torch.save({"optimizer_state_dict": saved}, optimizer_file(folder, rank, mp_rank))


def write_without_zero(folder, expected, flat):
    module = {name.removeprefix("model/"): tensor for name, tensor in weights_of(expected).items()}
    inner, masters = {"state": {}, "param_groups": []}, []
    for names in GROUPS:
        entries = [
            {key: expected[f"optimizer/state/{n}/{key}"] for key in ("master", *MOMENTS)} for n in names
        ]
        if flat:
            entries = [{key: torch.cat([each[key].flatten() for each in entries]) for key in entries[0]}]
        own = [entry.pop("master") for entry in entries]
        masters.append(own[0] if flat else own)
        positions = range(len(inner["state"]), len(inner["state"]) + len(entries))
        inner["state"].update(zip(positions, entries, strict=True))
        inner["param_groups"].append({"lr": len(masters), "step": 5, "params": list(positions)})
    optimizer = {"optimizer_state_dict": inner, "fp32_groups_flat" if flat else "fp32_groups": masters}
    torch.save(model_file(module, optimizer=optimizer), folder / "mp_rank_00_model_states.pt")


@pytest.mark.parametrize("flat", [False, True])
def test_without_zero_the_masters_name_the_state(flat, tmp_path):
    write_without_zero(tmp_path, state(torch.float16), flat)
    checkpoint = assert_reads(tmp_path, state(torch.float16))
    assert settings_by_parameter(checkpoint)["up.bias"]["lr"] == 2
    assert checkpoint.values["optimizer/state/gain/step"] == 5


@pytest.mark.parametrize("flat", [False, True])
def test_without_zero_equal_weights_leave_the_state_unnamed(flat, tmp_path):
    expected = state()
    expected["model/twin"] = expected["model/up.bias"].clone()
    write_without_zero(tmp_path, expected, flat)
    checkpoint = assert_reads(tmp_path, weights_of(expected), only="model/")
    assert any("up.bias, twin have equal values" in notice for notice in checkpoint.notices)
    assert "optimizer/state/up.bias/exp_avg" not in checkpoint.tensors
    if not flat:
        assert_same(checkpoint.read("optimizer/state/3/master"), expected["optimizer/state/up.bias/master"])


def write_pipeline(folder, tp=1):
    """Two stages of two data-parallel ranks. Under tp, all is split by rows but layer 2 and the buffer."""
    tied = "tied_modules.embed.weight"
    expected = trained({tied: (6, 3), "2.weight": (3, 4), "10.weight": (4, 3)})
    expected["model/10.mean"] = torch.ones(3)
    layers = {0: {"weight": tied}, 2: {"weight": "2.weight"}, 10: {"weight": "10.weight", "mean": "10.mean"}}
    rules = {"vocabulary_parameter_patterns": [tied], "parameter_with_row_parallelism_patterns": ["2.weight"]}
    for tp_rank in range(tp):
        local = {name: whole.chunk(tp, int("2." in name))[tp_rank] for name, whole in expected.items()}
        local["model/10.mean"] = expected["model/10.mean"]
        for layer, names in layers.items():
            saved = {key: local[f"model/{name}"] for key, name in names.items()}
            torch.save(saved, folder / f"layer_{layer:02}-model_{tp_rank:02}-model_states.pt")
        for stage, names in enumerate([[tied, "2.weight"], [tied, "10.weight"]]):
            shapes = [{name: local[f"model/{name}"].shape for name in names}]
            model = model_file(None, 2, 2 * tp, param_shapes=shapes, universal_checkpoint_info=rules)
            torch.save(model, folder / f"mp_rank_{stage * tp + tp_rank:02}_model_states.pt")
            for rank in range(2):
                save_zero(folder, local, [(names, rank)], [2], rank, stage * tp + tp_rank)
    return expected


@pytest.mark.parametrize("tp", [1, 2])
def test_pipeline_with_a_tie(tp, tmp_path):
    (tmp_path / "tag").mkdir()
    expected = write_pipeline(tmp_path / "tag", tp)
    checkpoint = assert_exact(tmp_path / "tag", expected, tmp_path / "out", pp=1, tp=1)
    assert checkpoint.metadata.mesh == {"pp": 2, "dp": 2, "tp": tp}
    assert len(checkpoint.values["optimizer/param_groups"].groups) == 1


def test_a_missing_layer_file_is_named(tmp_path):
    write_pipeline(tmp_path)
    (tmp_path / "layer_10-model_00-model_states.pt").unlink()
    with pytest.raises(sf.DamagedError, match=r"lacks the file with 10\.weight"):
        sf.open(tmp_path)


def write_experts(folder, data_first):
    """Four experts over two expert-parallel and three data-parallel ranks."""
    experts = [f"moe.deepspeed_moe.experts.deepspeed_experts.{index}.weight" for index in range(4)]
    expected = trained({"gate": (4, 3), **dict.fromkeys(experts, (3, 3))})
    for index, name in enumerate(experts):
        torch.save(
            {name: expected[f"model/{name}"]}, folder / f"layer_0_expert_{index}_mp_rank_00_model_states.pt"
        )
    shapes = [{"gate": (4, 3)}, dict.fromkeys(experts[:2], (3, 3))]
    config = {"use_data_before_expert_parallelism": data_first}
    model = model_file(
        {"gate": expected["model/gate"]}, 6, param_shapes=shapes, num_experts=[4], ds_config=config
    )
    torch.save(model, folder / "mp_rank_00_model_states.pt")
    for rank in range(6):
        ep_rank, place = divmod(rank, 3) if data_first else divmod(rank, 2)[::-1]
        save_zero(folder, expected, [(["gate"], rank), (experts[2 * ep_rank :][:2], place)], [6, 3], rank)
    return expected


@pytest.mark.parametrize("data_first", [False, True])
def test_experts_in_either_order_of_ranks(data_first, tmp_path):
    assert_reads(tmp_path, write_experts(tmp_path, data_first))


def test_a_wrong_order_of_expert_ranks_is_caught_by_the_masters(tmp_path):
    write_experts(tmp_path, data_first=True)
    edit(tmp_path / "mp_rank_00_model_states.pt", lambda saved: saved.update(ds_config={}))
    with pytest.raises(sf.DamagedError, match="not those of the weight"):
        sf.open(tmp_path)


def test_a_missing_expert_is_named(tmp_path):
    write_experts(tmp_path, data_first=False)
    (tmp_path / "layer_0_expert_3_mp_rank_00_model_states.pt").unlink()
    with pytest.raises(sf.DamagedError, match="lacks layer_0_expert_3_"):
        sf.open(tmp_path)


def write_universal(folder, stage, tp, **keys):
    expected = state()
    for file in write(folder, expected, stage, 2, tp, **keys).glob("*optim_states.pt"):
        file.unlink()
    for name in SHAPES:
        (folder / "zero" / name).mkdir(parents=True)
        for key, stem in {"master": "fp32", "exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}.items():
            whole = expected[f"optimizer/state/{name}/{key}"]
            is_flat = stage == 3 and tp == 1
            torch.save(
                whole.flatten() if is_flat else {"param": whole}, folder / "zero" / name / f"{stem}.pt"
            )
    groups = [{"lr": index, "step": 3, "params": [index]} for index in range(len(GROUPS))]
    torch.save({"param_groups": groups}, folder / "zero/optimizer_state.pt")
    return expected


@pytest.mark.parametrize(("stage", "tp"), [(2, 1), (2, 2), (3, 1), (3, 2)])
def test_universal(stage, tp, tmp_path):
    expected = write_universal(tmp_path / "tag", stage, tp)
    checkpoint = assert_exact(tmp_path / "tag", expected, tmp_path / "out", dp=3, zero=1)
    assert settings_by_parameter(checkpoint)["gain"]["lr"] == 2
    assert checkpoint.values["optimizer/state/gain/step"] == 3


def test_universal_needs_no_rule_that_cannot_be_matched(tmp_path):
    rules = {**TP_RULES, "vocabulary_parameter_patterns": ["(a+)+$"]}
    expected = write_universal(tmp_path / "tag", 2, 2, universal_checkpoint_info=rules)
    assert_reads(tmp_path / "tag", expected)


@pytest.mark.parametrize("path", ["optimizer_state.pt", "up.bias/fp32.pt", "up.bias/exp_avg_sq.pt"])
def test_a_missing_universal_file_is_named(path, tmp_path):
    write_universal(tmp_path / "tag", 2, 1)
    (tmp_path / "tag/zero" / path).unlink()
    with pytest.raises(sf.DamagedError, match=f"lacks zero/{path}"):
        sf.open(tmp_path / "tag")


def test_an_affine_map_with_heads_that_two_ranks_share(tmp_path):
    whole = torch.arange(24.0).reshape(6, 4)
    ranks = {}
    for rank in range(2):  # each has two rows of its own, and the last two
        pieces = [
            {"shape": [2, 4], "source": [8 * start, [4, 1]], "dest": [8 * at, [4, 1]]}
            for at, start in enumerate([rank, 2])
        ]
        ranks[rank] = {"shard_shape": [4, 4], "pieces": pieces}
    info = {
        "affine_map": {"version": 1, "params": {r"^qkv\.weight$": {"logical_shape": [6, 4], "ranks": ranks}}}
    }
    for rank in range(2):
        module = {"qkv.weight": torch.cat([whole[2 * rank :][:2], whole[4:]])}
        model = model_file(module, mp=2, universal_checkpoint_info=info)
        torch.save(model, tmp_path / f"mp_rank_{rank:02}_model_states.pt")
    assert_reads(tmp_path, {"model/qkv.weight": whole})

    ranks[1]["pieces"][1]["scale"] = 0.5
    edit(tmp_path / "mp_rank_00_model_states.pt", lambda saved: saved.update(universal_checkpoint_info=info))
    with pytest.raises(sf.UnsupportedError, match="multiplied by a factor"):
        sf.open(tmp_path)
