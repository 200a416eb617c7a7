import json

import pytest
import torch
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.megatron.folders import EMBEDDING, state, write_legacy
from tests.interop.reassembly.checks import assert_exact, edit
from tests.tensors import assert_same


def export(tmp_path, tied=False, **args):
    folder = write_legacy(tmp_path / "iter", state(tied=tied), **args)
    report = sf.export(folder, tmp_path / "hf", format="hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    return load_file(tmp_path / "hf/model.safetensors"), config, report


@pytest.mark.parametrize("tied", [False, True])
def test_fused_weights_are_taken_apart_and_the_padding_is_cut(tied, tmp_path):
    weights, config, _ = export(tmp_path, tied, rotary_base=500, norm_epsilon=1e-3)
    expected = state(tied=tied)
    groups = expected["model/decoder.layers.1.self_attention.linear_qkv.weight"].reshape(2, 12, 12)
    for name, rows in zip("qkv", groups.split([6, 3, 3], dim=1), strict=True):
        assert_same(weights[f"model.layers.1.self_attn.{name}_proj.weight"], rows.flatten(0, 1))
    assert_same(
        weights["model.layers.1.mlp.up_proj.weight"],
        expected["model/decoder.layers.1.mlp.linear_fc1.weight"][10:],
    )
    assert_same(weights["model.embed_tokens.weight"], expected[f"model/{EMBEDDING}"][:14])
    assert ("lm_head.weight" not in weights) == config["tie_word_embeddings"] == tied
    wanted = {
        "model_type": "llama",
        "intermediate_size": 10,
        "head_dim": 3,
        "rope_theta": 500,
        "rms_norm_eps": 1e-3,
    }
    assert {key: config[key] for key in wanted} == wanted


def test_rows_that_a_tokenizer_may_have_added_are_kept(tmp_path):
    weights, config, report = export(tmp_path, tokenizer_type="NullTokenizer")
    assert config["vocab_size"] == len(weights["lm_head.weight"]) == 16
    assert any("all 16 rows" in notice for notice in report.notices)


def test_each_argument_that_transformers_cannot_follow_is_named(tmp_path):
    with pytest.raises(sf.UsageError) as caught:
        export(tmp_path, normalization="LayerNorm", rotary_percent=0.5, apply_layernorm_1p=True, swiglu=False)
    assert all(
        word in str(caught.value) for word in ("LayerNorm", "rotary_percent", "layernorm_1p", "SwiGLU")
    )
    assert not (tmp_path / "hf").exists()


def test_a_model_that_transformers_lacks_is_still_read_and_exported_under_its_own_names(tmp_path):
    folder = write_legacy(tmp_path / "iter", state(), normalization="LayerNorm")
    sf.export(folder, tmp_path / "model.safetensors", format="safetensors")
    assert torch.equal(load_file(tmp_path / "model.safetensors")[EMBEDDING], state()[f"model/{EMBEDDING}"])
    assert_exact(folder, state(), tmp_path / "out", tp=1)


def test_without_args_an_attached_config_describes_the_model(tmp_path):
    weights, *_ = export(tmp_path)
    for file in tmp_path.glob("iter/*/model_optim_rng.pt"):
        edit(file, lambda saved: saved.pop("args"))
    with pytest.raises(sf.UsageError, match=r"config\.json"):
        sf.export(tmp_path / "iter", tmp_path / "bare", format="hf")
    assert_exact(tmp_path / "iter", state(), tmp_path / "out", tp=1)
    sf.export(
        tmp_path / "iter",
        tmp_path / "bare",
        format="hf",
        attachments={"config.json": tmp_path / "hf/config.json"},
    )
    exported = load_file(tmp_path / "bare/model.safetensors")
    assert exported.keys() == weights.keys()
    for name, tensor in weights.items():
        assert_same(exported[name], tensor, name)


def test_the_args_stay_with_weights_that_are_chosen_or_averaged(tmp_path):
    export(tmp_path, rotary_base=500)
    folder = tmp_path / "iter"
    sf.copy(folder, tmp_path / "chosen", only="model")
    sf.average([folder, folder], tmp_path / "mean")
    for source in (folder, tmp_path / "chosen", tmp_path / "mean"):
        sf.export(source, tmp_path / f"{source.name}-hf", format="hf", only="model")
        assert sf.diff(tmp_path / "hf", tmp_path / f"{source.name}-hf").equal
    sf.copy(folder, tmp_path / "bare", only="model", exclude="args")
    assert not sf.open(tmp_path / "bare").values


def test_an_attached_config_that_the_args_replace_is_named(tmp_path):
    folder = write_legacy(tmp_path / "iter", state())
    report = sf.export(
        folder, tmp_path / "hf", format="hf", attachments={"config.json": b'{"rope_theta": 5}'}
    )
    assert (
        "the attached config.json is left behind: the model's settings come from its args" in report.notices
    )
