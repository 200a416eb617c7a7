"""Each way to store a model is held against the same rearrangement in plain torch."""

import pytest
import torch
from safetensors.torch import save_file

import shardfmt as sf
from shardfmt.interop.detect import open_source
from shardfmt.interop.families import layouts
from shardfmt.interop.families.architecture import Architecture
from shardfmt.interop.families.assembly import assemblies
from shardfmt.interop.families.convert import StoredModel
from shardfmt.interop.families.layouts import CANONICAL, EXPERT, QKV, ModelLayout, Stored
from shardfmt.interop.families.table import FAMILIES
from shardfmt.interop.model_weights import find_weights
from tests.interop.hf_models import normal_weights
from tests.tensors import assert_same

CONFIG = {
    "model_type": "qwen2_moe",
    "vocab_size": 5,
    "hidden_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "num_experts": 3,
    "moe_intermediate_size": 2,
    "shared_expert_intermediate_size": 7,
}
ARCHITECTURE = Architecture(FAMILIES["qwen2_moe"], CONFIG)
WEIGHTS = normal_weights({key: each.shape for key, each in assemblies(ARCHITECTURE, CANONICAL).items()})
GATE_UP = (EXPERT + ".gate_proj.weight", EXPERT + ".up_proj.weight")


def qkv(leaf):
    return [WEIGHTS[f"model.layers.0.self_attn.{part}_proj.{leaf}"] for part in "qkv"]


def pairs(rows):
    """In each head of 4 rows, the order 0, 2, 1, 3."""
    return rows.unflatten(0, (-1, 2, 2)).transpose(1, 2).flatten(0, 2)


def by_group(parts):
    return torch.cat([part.unflatten(0, (2, -1)) for part in parts], dim=1).flatten(0, 1)


def experts():
    names = [[part.format(layer=0, expert=expert) for part in GATE_UP] for expert in range(3)]
    return torch.stack([torch.cat([WEIGHTS[gate], WEIGHTS[up]]) for gate, up in names])


def rotated(leaf):
    q, k, v = qkv(leaf)
    return [pairs(q), pairs(k), v]


CASES = {
    "fused": (Stored("x.{leaf}", QKV), {f"x.{leaf}": torch.cat(qkv(leaf)) for leaf in ("weight", "bias")}),
    "by group": (
        Stored("x.{leaf}", QKV, by_group=True),
        {f"x.{leaf}": by_group(qkv(leaf)) for leaf in ("weight", "bias")},
    ),
    "RoPE pairs": (
        Stored("x.{leaf}", QKV, rope_pairs=True),
        {f"x.{leaf}": torch.cat(rotated(leaf)) for leaf in ("weight", "bias")},
    ),
    "both": (
        Stored("x.{leaf}", QKV, by_group=True, rope_pairs=True),
        {f"x.{leaf}": by_group(rotated(leaf)) for leaf in ("weight", "bias")},
    ),
    "stacked": (Stored("x", GATE_UP), {"x": experts()}),
    "stacked and transposed": (Stored("x", GATE_UP, transposed=True), {"x": experts().mT}),
}


def convert(tmp_path, tensors, old, new):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "w.safetensors")
    source = open_source(tmp_path / "w.safetensors")
    converted = StoredModel(ARCHITECTURE, old, find_weights(source).tensors).in_layout(new)
    results = {}
    for key, tensor in converted.tensors.items():
        data = b"".join(bytes(chunk) for chunk in source.stream(tensor, None, 44))
        results[key] = torch.frombuffer(bytearray(data), dtype=torch.float32).reshape(tensor.shape)
    return results


@pytest.mark.parametrize("case", CASES)
def test_both_directions(tmp_path, case):
    stored, expected = CASES[case]
    layout = ModelLayout(case, (stored,))
    there = convert(tmp_path, WEIGHTS, CANONICAL, layout)
    assert there.keys() == expected.keys()
    for key in expected:
        assert_same(there[key], expected[key], key)
    back = convert(tmp_path, expected, layout, CANONICAL)
    assert len(back) == 6
    for key in back:
        assert_same(back[key], WEIGHTS[key], key)


def test_from_one_fused_layout_straight_to_another(tmp_path):
    (old, tensors), (new, expected) = CASES["RoPE pairs"], CASES["by group"]
    result = convert(tmp_path, tensors, ModelLayout("old", (old,)), ModelLayout("new", (new,)))
    assert_same(result["x.weight"], expected["x.weight"])


@pytest.mark.parametrize("case", CASES)
def test_the_rule_of_a_fused_tensor_gives_each_rank_the_shards_of_its_parts(case):
    stored, fused = CASES[case]
    canonical = assemblies(ARCHITECTURE, CANONICAL)

    def elements(whole, split):
        layout = sf.Mesh(tp=2).layout(whole.shape, split, rank=1)
        return {x for pair in layout.pairs for x in whole[pair.global_slices].flatten().tolist()}

    for key, assembly in assemblies(ARCHITECTURE, ModelLayout(case, (stored,))).items():
        of_parts = [elements(WEIGHTS[part], canonical[part].split) for part in assembly.parts]
        assert elements(fused[key], assembly.split) == set().union(*of_parts)


def test_padding_rows_are_cut_only_from_a_layout_that_has_them(tmp_path):
    padded = {"table": torch.cat([WEIGHTS[layouts.EMBEDDING], torch.ones(3, 6)])}
    layout = ModelLayout("padded", (Stored("table", (layouts.EMBEDDING,)),), padded_vocabulary=True)
    assert_same(convert(tmp_path, padded, layout, CANONICAL)[layouts.EMBEDDING], WEIGHTS[layouts.EMBEDDING])
    assert convert(tmp_path, padded, layout._replace(padded_vocabulary=False), CANONICAL) == {}


def test_parts_of_several_dtypes_are_not_fused(tmp_path):
    key = "model.layers.0.self_attn.k_proj.weight"
    with pytest.raises(sf.MismatchError, match="several dtypes"):
        convert(tmp_path, WEIGHTS | {key: WEIGHTS[key].half()}, CANONICAL, layouts.FUSED_PROJECTIONS)


@pytest.mark.parametrize("setting", ["num_hidden_layers", "num_experts", "head_dim"])
def test_a_config_cannot_ask_for_billions_of_names_or_rows(setting):
    with pytest.raises(sf.DamagedError):
        Architecture(FAMILIES["qwen2_moe"], CONFIG | {setting: 10**12})
