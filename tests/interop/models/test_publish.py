"""A Hugging Face export loads in transformers as the same model, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import shardfmt as sf
from tests.interop.hf_models import CONFIG, assert_same_weights, contents, normal_weights, read_hf, write_hf
from tests.interop.tiny_models import config_file, load_whole, logits, randomized, tiny_config, tiny_model
from tests.tensors import assert_same

Q = "model.layers.1.self_attn.q_proj"


def export(tmp_path, weights, attachments, **options):
    sf.save({"model": weights}, tmp_path / "c", attachments=attachments)
    return " | ".join(sf.export(tmp_path / "c", tmp_path / "out", format="hf", **options).notices)


def prefixed(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


@pytest.mark.parametrize("prefix", ["net.", "model.", "module._orig_mod.", "module.policy.model."])
def test_wrapper_prefixes_go(prefix, tmp_path):
    model = tiny_model("llama", tie_word_embeddings=True)
    weights = {
        key.replace("layers.0.", "layers.0._checkpoint_wrapped_module."): tensor
        for key, tensor in prefixed(prefix, model).items()
    }
    export(tmp_path, weights, config_file(model))
    assert_same(logits(load_whole(tmp_path / "out")), logits(model))


def test_what_lies_beside_the_model_is_named(tmp_path):
    model = tiny_model("llama")
    weights = prefixed("net.", model) | {"loss.weight": torch.ones(3), "net.v_head.weight": torch.ones(1, 16)}
    notices = export(tmp_path, weights, config_file(model))
    assert "left behind: loss.weight" in notices and "v_head.weight: kept" in notices
    assert read_hf(tmp_path / "out").keys() == {*model.state_dict(), "v_head.weight"}


def test_of_two_models_one_must_be_chosen(tmp_path):
    student, teacher = tiny_model("llama"), tiny_model("llama", seed=1)
    with pytest.raises(sf.UsageError, match=r"several models, under student\., teacher\."):
        export(tmp_path, prefixed("student.", student) | prefixed("teacher.", teacher), config_file(student))
    sf.export(tmp_path / "c", tmp_path / "out", format="hf", exclude="model/student.*")
    assert_same(logits(load_whole(tmp_path / "out")), logits(teacher))


@pytest.mark.parametrize("prefix", ["", "encoder."])
def test_a_model_without_a_head_keeps_its_names(prefix, tmp_path):
    trunk = tiny_model("llama").model
    trunk.config.architectures = ["LlamaModel"]
    export(tmp_path, prefixed(prefix, trunk), config_file(trunk))
    assert_same_weights(read_hf(tmp_path / "out"), trunk.state_dict())


@pytest.mark.parametrize("prefix", ["", "net.", "model."])
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, AutoModel])
def test_a_family_outside_the_table_loses_its_wrapper_too(loader, prefix, tmp_path):
    config = AutoConfig.for_model("gpt2", vocab_size=23, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    model = randomized(loader.from_config(config))
    model.config.architectures = [type(model).__name__]
    assert "not checked against config.json" in export(tmp_path, prefixed(prefix, model), config_file(model))
    assert_same_weights(load_whole(tmp_path / "out", loader).state_dict(), model.state_dict())


def test_a_trunk_under_the_name_of_its_family_shows_where_the_wrapper_ends(tmp_path):
    config = AutoConfig.for_model("distilbert", vocab_size=23, dim=12, n_layers=1, hidden_dim=8)
    model = randomized(transformers.AutoModelForMaskedLM.from_config(config))
    export(tmp_path, prefixed("model.", model), config_file(model))
    assert_same_weights(load_whole(tmp_path / "out", type(model)).state_dict(), model.state_dict())


def test_a_loss_beside_a_model_outside_the_table_does_not_hide_the_wrapper(tmp_path):
    config = AutoConfig.for_model("distilbert", vocab_size=23, dim=12, n_layers=1, hidden_dim=8)
    model = randomized(transformers.AutoModelForSequenceClassification.from_config(config))
    weights = prefixed("model.", model) | {"loss.weight": torch.ones(2)}
    assert "left behind: loss.weight" in export(tmp_path, weights, config_file(model))
    assert_same_weights(load_whole(tmp_path / "out", type(model)).state_dict(), model.state_dict())


@pytest.mark.parametrize(("family", "prefix"), [("clip", "net."), ("dpr", "")])
def test_a_shared_prefix_is_a_wrappers_unless_the_family_has_it(family, prefix, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = sizes if family == "dpr" else {"text_config": sizes, "vision_config": sizes}
    model = randomized(AutoModel.from_config(AutoConfig.for_model(family, **settings)))
    export(tmp_path, prefixed(prefix, model), config_file(model))
    assert_same_weights(load_whole(tmp_path / "out", AutoModel).state_dict(), model.state_dict())


def test_a_model_that_is_all_decoder_keeps_its_names(tmp_path):
    tiny_model("opt", ffn_dim=8, word_embed_proj_dim=16).save_pretrained(tmp_path / "m")
    sf.reshard(tmp_path / "m", tmp_path / "c")
    sf.export(tmp_path / "c", tmp_path / "out", format="hf")
    assert_same_weights(read_hf(tmp_path / "out"), read_hf(tmp_path / "m"))


def test_a_classifier_needs_no_language_head_though_its_config_names_no_class(tmp_path):
    model = randomized(transformers.AutoModelForSequenceClassification.from_config(tiny_config("llama")))
    export(tmp_path, model, config_file(model))
    assert_same(logits(load_whole(tmp_path / "out", type(model))), logits(model))


@pytest.mark.parametrize(
    ("settings", "changed", "message"),
    [
        ({"vocab_size": 30}, {}, r"embed_tokens\.weight has the shape \(31, 16\), not \(30, 16\)"),
        ({"num_hidden_layers": 3}, {}, r"missing: model\.layers\.2\."),
        ({"num_hidden_layers": 1}, {}, r"no place for model\.layers\.1\."),
        ({"model_type": "llama"}, {}, r"q_proj\.bias is there, and the config switches it off"),
        ({"tie_word_embeddings": False}, {}, r"missing: lm_head\.weight"),
        ({}, {f"{Q}.weight": None, f"{Q}.kernel": torch.ones(16, 16)}, r"no place for .*q_proj\.kernel"),
        ({}, {f"{Q}.weight": torch.ones(0)}, r"q_proj\.weight has the shape \(0,\)"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(settings, changed, message, tmp_path):
    weights = {key: value for key, value in (write_hf(tmp_path / "m") | changed).items() if value is not None}
    with pytest.raises(sf.MismatchError, match=message):
        export(tmp_path, weights, {"config.json": json.dumps(CONFIG | settings).encode()})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("task", ["SequenceClassification", "QuestionAnswering"])
def test_a_model_with_another_head_is_exported_whole(task, tmp_path):
    loader = getattr(transformers, f"AutoModelFor{task}")
    model = randomized(loader.from_config(tiny_config("llama")))
    model.save_pretrained(tmp_path / "m")
    assert len(sf.export(tmp_path / "m", tmp_path / "out", format="hf").notices) == 1  # of the tokenizer
    assert_same_weights(load_whole(tmp_path / "out", loader).state_dict(), model.state_dict())
    if task == "SequenceClassification":
        with pytest.raises(sf.MismatchError, match=r"missing: score\.weight"):
            sf.export(tmp_path / "m", tmp_path / "headless", format="hf", exclude="model/score.*")


def test_a_lone_top_level_tensor_is_not_taken_for_the_model(tmp_path):
    net = nn.Linear(2, 2)
    sf.save(
        {"loss_weight": torch.ones(1), "net": net, "optimizer": torch.optim.SGD(net.parameters())},
        tmp_path / "c",
    )
    sf.export(tmp_path / "c", tmp_path / "out", format="hf")
    assert read_hf(tmp_path / "out").keys() == {"loss_weight", "net.weight", "net.bias"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_any_editor_comes_out_as_transformers_reads_it(encoding, tmp_path):
    model = tiny_model("llama")
    export(tmp_path, model, {"config.json": model.config.to_json_string().encode(encoding)})
    assert_same(logits(load_whole(tmp_path / "out")), logits(model))


def test_buffers_of_old_releases_are_no_obstacle(tmp_path):
    weights = write_hf(tmp_path / "m") | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    export(tmp_path, weights, {"config.json": tmp_path / "m/config.json"})
    assert_same_weights(read_hf(tmp_path / "out"), weights)


def test_a_head_that_has_drifted_from_the_embedding_is_no_longer_tied(tmp_path):
    model = tiny_model("llama")
    expected = logits(model)
    model.config.tie_word_embeddings = True
    assert "no longer ties" in export(tmp_path, model, config_file(model))
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    assert_same(logits(load_whole(tmp_path / "out")), expected)


@pytest.mark.parametrize("family", ["llama", "olmo"])  # in the table, and not
def test_the_config_does_not_make_transformers_round_the_weights(family, tmp_path):
    model = tiny_model(family)
    model.config.dtype = torch.bfloat16
    assert "now says that and not bfloat16" in export(tmp_path, model, config_file(model))
    assert_same(logits(load_whole(tmp_path / "out")), logits(model))


def test_a_cast_leaves_codes_and_scales_alone_though_the_config_does_not_tell_of_them(tmp_path):
    quantized = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(0.1234)}
    config = {"config.json": b'{"model_type": "other"}'}
    assert "not cast" in export(tmp_path, quantized | {"b.weight": torch.ones(2)}, config, dtype="bfloat16")
    assert_same_weights(read_hf(tmp_path / "out"), quantized | {"b.weight": torch.ones(2).bfloat16()})


def test_the_config_does_not_go_on_naming_the_source_s_file_of_weights(tmp_path):
    model = tiny_model("llama")
    config = model.config.to_dict() | {"transformers_weights": "other.safetensors"}
    export(tmp_path, model, {"config.json": json.dumps(config).encode()})
    assert_same(logits(load_whole(tmp_path / "out")), logits(model))


def test_diffusers_gets_a_tied_tensor_under_each_name(tmp_path):
    weights = dict.fromkeys(["time_embed.weight", "class_embed.weight"], torch.ones(2))
    export(tmp_path, weights, {"config.json": b'{"_class_name": "UNet2DModel"}'})
    assert_same_weights(read_hf(tmp_path / "out"), weights)


@pytest.mark.parametrize("has_own_code", [False, True])
def test_each_file_of_the_source_is_carried_over_or_named(has_own_code, tmp_path):
    write_hf(tmp_path / "m", **({"auto_map": {"AutoModel": "modeling.Model"}} if has_own_code else {}))
    carried = [
        "normalizer.json",
        "modules.json",
        "1_Pooling/config.json",
        "additional_chat_templates/a.jinja",
    ]
    named = ["README.md", "onnx/model.onnx", "1_Pooling/notes.txt"]
    (carried if has_own_code else named).append("modeling.py")
    for name in carried + named:
        (tmp_path / "m" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "m" / name).write_text(json.dumps(name))
    notices = sf.reshard(tmp_path / "m", tmp_path / "c", tp=2).notices
    assert sf.export(tmp_path / "c", tmp_path / "out", format="hf").notices == []
    files = contents(tmp_path / "out")
    assert files.keys() == {*carried, "config.json", "tokenizer.json", "model.safetensors"}
    assert all(files[name] == json.dumps(name).encode() for name in carried)
    assert all(name.removesuffix("model.onnx") in " ".join(notices) for name in named)


def test_a_weight_that_differs_by_rank_is_refused(tmp_path):
    with pytest.raises(sf.UsageError, match="model/scale is among the weights"):
        export(tmp_path, {"weight": torch.ones(2), "scale": sf.PerRank(torch.ones(1))}, {})


def test_a_trainer_s_state_beside_top_level_weights_is_not_exported(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = {"state.weight.exp_avg": torch.ones(2, 2), "param_groups.weight.lr": 0.1}
    state = {**model.state_dict(), "optimizer": optimizer, "train_state": {"step": torch.tensor(3)}}
    sf.save(state, tmp_path / "c")
    notices = sf.export(tmp_path / "c", tmp_path / "out", format="hf").notices
    assert_same_weights(read_hf(tmp_path / "out"), model.state_dict())
    assert any("optimizer" in notice and "train_state" in notice for notice in notices)


class TestAdapters:
    """PEFT itself judges these in the peer tests."""

    @pytest.fixture
    def lora(self, tmp_path):
        tensors = normal_weights(
            {f"base_model.model.{Q}.lora_{x}.weight": s for x, s in (("A", (2, 16)), ("B", (16, 2)))}
        )
        (tmp_path / "lora").mkdir()
        save_file(tensors, tmp_path / "lora/adapter_model.safetensors")
        (tmp_path / "lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 6}')
        return tensors

    def test_a_folder_keeps_its_names(self, lora, tmp_path):
        sf.export(tmp_path / "lora", tmp_path / "out", format="hf", dtype="float16")
        assert contents(tmp_path / "out").keys() == contents(tmp_path / "lora").keys()
        assert_same_weights(read_hf(tmp_path / "out"), {key: value.half() for key, value in lora.items()})

    def test_a_folder_whose_names_are_not_known_stays_an_adapter(self, lora, tmp_path):
        save_file({"w": torch.ones(2, 2)}, tmp_path / "lora/adapter_model.safetensors")
        sf.export(tmp_path / "lora", tmp_path / "out", format="hf")
        assert contents(tmp_path / "out").keys() == contents(tmp_path / "lora").keys()
        assert_same_weights(read_hf(tmp_path / "out"), {"w": torch.ones(2, 2)})

    def test_a_merge_adds_the_scaled_product(self, lora, tmp_path):
        expected = write_hf(tmp_path / "m")
        sf.export(tmp_path / "lora", tmp_path / "out", format="hf", base=tmp_path / "m")
        a, b = lora.values()
        expected[f"{Q}.weight"] += 3 * b @ a
        torch.testing.assert_close(read_hf(tmp_path / "out"), expected)

    @pytest.mark.parametrize("module", ["embedding", "linear"])
    def test_a_weight_larger_than_the_memory_budget_is_merged_in_bands(self, module, tmp_path):
        base = normal_weights({"w.weight": (3000, 100)})
        parts = {"lora_embedding_A": (2, 3000), "lora_embedding_B": (100, 2), "lora_magnitude_vector": (100,)}
        if module == "linear":
            parts = {"lora_A.weight": (2, 100), "lora_B.weight": (3000, 2), "lora_magnitude_vector": (3000,)}
        adapter = normal_weights({f"base_model.model.w.{key}": shape for key, shape in parts.items()}, seed=1)
        save_file(base, tmp_path / "base.safetensors")
        config = {"adapter_config.json": b'{"peft_type": "LORA", "r": 2, "lora_alpha": 2, "use_dora": true}'}
        export(tmp_path, adapter, config, base=tmp_path / "base.safetensors", max_memory="1MiB")
        a, b, magnitude = adapter.values()
        outputs_first = (base["w.weight"] if module == "linear" else base["w.weight"].T) + b @ a
        expected = magnitude[:, None] * nn.functional.normalize(outputs_first)
        torch.testing.assert_close(
            read_hf(tmp_path / "out")["w.weight"], expected if module == "linear" else expected.T
        )

    def test_an_adapter_without_its_config_is_refused(self, lora, tmp_path):
        with pytest.raises(sf.UsageError, match=r"no adapter_config\.json"):
            export(tmp_path, lora, {})

    def test_an_adapter_without_one_of_its_factors_is_refused(self, lora, tmp_path):
        with pytest.raises(sf.MismatchError, match=r"missing: .*q_proj\.lora_A\.weight"):
            sf.export(tmp_path / "lora", tmp_path / "out", format="hf", exclude="*lora_A*")

    def test_a_merged_model_is_no_adapter_though_that_config_is_still_attached(self, lora, tmp_path):
        weights = write_hf(tmp_path / "m")
        export(tmp_path, weights, {"adapter_config.json": tmp_path / "lora/adapter_config.json"})
        assert contents(tmp_path / "out").keys() == {"model.safetensors"}

    def test_a_merge_needs_an_adapter_and_a_folder(self, lora, tmp_path):
        write_hf(tmp_path / "m")
        with pytest.raises(sf.UsageError, match="nothing to merge"):
            sf.export(tmp_path / "m", tmp_path / "out", format="hf", merge_adapter=True)
        with pytest.raises(sf.UsageError, match="only into the format hf"):
            sf.export(tmp_path / "lora", tmp_path / "out.pt", format="torch", base=tmp_path / "m")
