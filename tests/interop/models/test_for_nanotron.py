"""From Hugging Face to nanotron. The judges are the safetensors library and transformers."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

import shardfmt as sf
from tests.interop.hf_models import assert_same_weights, normal_weights, read_hf, write_hf
from tests.interop.nanotron.folders import Run, assert_same_folder, contents_of
from tests.interop.nanotron.plain_forward import assert_computes
from tests.interop.tiny_models import download_real_model, load_whole, logits, tiny_model
from tests.tensors import assert_same

WINDOW = {"sliding_window": 3}
LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}


def test_each_rank_s_file_holds_its_part_of_each_projection(tmp_path):
    weights = write_hf(tmp_path / "m", num_hidden_layers=2)
    report = sf.reshard(tmp_path / "m", tmp_path / "n", format="nanotron", tp=2, pp=2)

    def shard(module, leaf, rank):
        folder = tmp_path / "n/model/model/decoder/1/pp_block" / module
        return load_file(folder / f"model_{leaf}_pp-rank-0-of-2_tp-rank-{rank}-of-2.safetensors")["data"]

    def parts(names, rank, dim=0):
        return torch.cat([weights[f"model.layers.1.{name}"].chunk(2, dim)[rank] for name in names])

    for rank in range(2):
        for leaf in ("weight", "bias"):
            qkv = [f"self_attn.{part}_proj.{leaf}" for part in "qkv"]
            assert_same(shard("attn/qkv_proj", leaf, rank), parts(qkv, rank))
        gate_up = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
        assert_same(shard("mlp/gate_up_proj", "weight", rank), parts(gate_up, rank))
        assert_same(shard("mlp/down_proj", "weight", rank), parts(["mlp.down_proj.weight"], rank, dim=1))

    config = yaml.safe_load((tmp_path / "n/config.yaml").read_text())
    assert config["parallelism"] == {"dp": 1, "pp": 2, "tp": 2}
    assert config["model"]["init_method"] == {"path": str(tmp_path / "n")}
    assert config["model"]["model_config"]["vocab_size"] == 31
    assert contents_of(tmp_path / "n/model_config.json") == config["model"]["model_config"] | {
        "vocab_size": 32
    }
    assert any("init_method.path" in notice for notice in report.notices)

    sf.export(tmp_path / "n", tmp_path / "back", format="hf")
    assert_same_weights(read_hf(tmp_path / "back"), weights)
    assert (tmp_path / "back/tokenizer.json").read_bytes() == (tmp_path / "m/tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", LINEAR | {"tie_word_embeddings": True}),
        ("mistral", WINDOW),
        ("qwen2", {}),
        ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 0}),
        ("phi3", {}),
        ("smollm3", {}),
        (
            "smollm3",
            WINDOW | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("qwen2_moe", {}),
    ],
)
def test_nanotron_s_weights_and_settings_compute_what_transformers_does(family, settings, tmp_path):
    model = tiny_model(family, **settings)
    model.save_pretrained(tmp_path / "m")
    sf.reshard(tmp_path / "m", tmp_path / "n", format="nanotron", tp=2)
    assert contents_of(tmp_path / "n/model_config.json")["pad_token_id"] is None
    checkpoint = sf.open(tmp_path / "n")
    weights = {name.removeprefix("model/"): checkpoint.read(name) for name in checkpoint.tensors}
    assert_computes(tmp_path / "m", weights, contents_of(tmp_path / "n/model_config.json"), vocabulary=23)

    sf.export(tmp_path / "n", tmp_path / "back", format="hf")
    torch.testing.assert_close(logits(load_whole(tmp_path / "back")), logits(model))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3", {}, "it is a qwen3"),
        ("llama", {"head_dim": 6}, "head_dim is 6"),
        ("llama", {"mlp_bias": True}, "biases only on q, k and v"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
            "scales RoPE as 'llama3'",
        ),
        ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}, "only some layers"),
        ("qwen2_moe", {"norm_topk_prob": True}, "normalises"),
        ("phi3", {"partial_rotary_factor": 0.5}, "only a part of each head"),
        ("smollm3", {"no_rope_layers": [0, 1]}, "not every n-th one"),
    ],
)
def test_what_nanotron_would_compute_differently_is_refused(family, settings, message, tmp_path):
    tiny_model(family, **settings).save_pretrained(tmp_path / "m")
    with pytest.raises(sf.UsageError, match=message):
        sf.reshard(tmp_path / "m", tmp_path / "n", format="nanotron")
    assert not (tmp_path / "n").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2"}, "it is a gpt2"),
        ({"quantization_config": {"bits": 4}}, "it is quantized"),
        ({"num_hidden_layers": 3}, "do not fit config.json"),
        ({"rope_scaling": {"type": "linear"}}, r"config\.json of .* is damaged.*factor"),
    ],
)
def test_a_config_that_is_of_no_use_is_refused(settings, message, tmp_path):
    write_hf(tmp_path / "m", **settings)
    with pytest.raises(sf.CheckpointError, match=message):
        sf.reshard(tmp_path / "m", tmp_path / "n", format="nanotron")


def test_an_average_of_nanotron_checkpoints_starts_a_run(tmp_path):
    state = Run().tensors
    shapes = {name: tensor.shape for name, tensor in state.items() if name.startswith("model/")}
    a, b = (state | normal_weights(shapes, seed) for seed in (0, 1))
    sources = [Run(tensors=a).write(tmp_path / "a", tp=2), Run(tensors=b).write(tmp_path / "b", dp=2)]
    sf.average(sources, tmp_path / "soup")
    sf.reshard(tmp_path / "soup", tmp_path / "n", format="nanotron", tp=2, pp=2)

    means = a | {name: ((a[name].double() + b[name]) / 2).float() for name in shapes}
    expected = Run(version="1.2", tensors=means).write(tmp_path / "expected", tp=2, stages=[2, 0])
    assert_same_folder(tmp_path / "n/model", expected / "model")
    assert json.loads((tmp_path / "n/checkpoint_metadata.json").read_text())["metas"]["last_train_step"] == 0
    assert not (tmp_path / "n/optimizer").exists()


def test_a_real_model_goes_to_tp_3_by_pp_2_and_back_bit_for_bit(tmp_path):
    real_model = download_real_model()
    sf.reshard(real_model, tmp_path / "n", format="nanotron", tp=3, pp=2)
    last = tmp_path / "n/model/model/decoder/29/pp_block/attn/qkv_proj"
    assert (last / "model_weight_pp-rank-1-of-2_tp-rank-2-of-3.safetensors").exists()
    sf.export(tmp_path / "n", tmp_path / "back", format="hf")
    assert_same_weights(read_hf(tmp_path / "back"), read_hf(real_model))
    assert_same(logits(load_whole(tmp_path / "back")), logits(load_whole(real_model)))
