"""Adapters, with PEFT as the judge."""

import copy
import json

import pytest
import torch
from peft import IA3Config, LoHaConfig, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import shardfmt as sf
from tests.interop.hf_models import assert_same_weights, read_hf
from tests.interop.tiny_models import config_file, load_whole, logits, randomized, tiny_model
from tests.tensors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ATTENTION = {"target_modules": ["q_proj", "o_proj"]}
BIASED = {"attention_bias": True}
TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"o_proj": 5}, "alpha_pattern": {r"1\.self_attn\.q_proj": 1}}

# The family, its settings, and those of the adapter.
LORAS = {
    "plain": ("llama", {}, ATTENTION),
    "all linear, fused": ("phi3", {}, {"target_modules": "all-linear"}),
    "rsLoRA with patterns": ("llama", {}, ATTENTION | PATTERNS | {"use_rslora": True}),
    "DoRA": ("llama", {}, ATTENTION | {"use_dora": True}),
    "all biases": ("llama", BIASED, ATTENTION | {"bias": "all"}),
    "adapted biases": ("llama", BIASED, ATTENTION | {"bias": "lora_only"}),
    "a bias on B": ("llama", BIASED, ATTENTION | {"lora_bias": True}),
    "a tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens", "v_proj"]}),
    "DoRA on an embedding": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "a tied head, trained whole": ("llama", TIED, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "a norm, trained whole": ("llama", {}, ATTENTION | {"modules_to_save": ["input_layernorm"]}),
    "beside experts": ("mixtral", {}, ATTENTION),
    "with a vision tower": ("gemma3", {}, {"target_modules": ["q_proj"]}),
    "GPT-2": ("gpt2", {}, {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "square layers of GPT-2, and its head": ("gpt2", {}, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "DoRA on GPT-2": ("gpt2", {}, {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": True}),
}


def base_model(family, **settings):
    if family != "gpt2":
        return tiny_model(family, **settings)
    config = AutoConfig.for_model("gpt2", vocab_size=23, n_embd=16, n_layer=1, n_head=2, n_positions=16)
    return randomized(AutoModelForCausalLM.from_config(config))


def adapt(base, config, folder):
    """A trained adapter on a copy of `base`. The folder gets `base`, `peft` and `live`."""
    base.save_pretrained(folder / "base")
    model = get_peft_model(copy.deepcopy(base), config)
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn(parameter.shape)
    model.save_pretrained(folder / "peft")
    attachments = config_file(base) | {"adapter_config.json": folder / "peft/adapter_config.json"}
    sf.save({"model": model}, folder / "live", attachments=attachments)
    return model.eval()


@pytest.fixture(params=LORAS)
def lora(request, tmp_path):
    family, settings, options = LORAS[request.param]
    base = base_model(family, **settings)
    return base, adapt(base, LoraConfig(r=3, lora_alpha=7, **options), tmp_path)


def test_an_adapter_comes_out_as_a_folder_that_peft_loads(lora, tmp_path):
    base, model = lora
    for source in ("peft", "live"):
        out = tmp_path / f"{source}-out"
        sf.export(tmp_path / source, out, format="hf", max_file_size=1)
        assert {path.name for path in out.iterdir()} == {"adapter_config.json", "adapter_model.safetensors"}
        assert_same(logits(PeftModel.from_pretrained(copy.deepcopy(base), out)), logits(model))
    assert_same_weights(read_hf(tmp_path / "peft-out"), read_hf(tmp_path / "peft"))
    assert read_hf(tmp_path / "live-out").keys() <= read_hf(tmp_path / "peft").keys()


@pytest.mark.parametrize("name", ["default", "mine"])
def test_load_fills_a_live_model_from_a_peft_folder(lora, name, tmp_path):
    base, model = lora
    fresh = get_peft_model(copy.deepcopy(base), LoraConfig.from_pretrained(tmp_path / "peft"), name)
    report = sf.load({"model": fresh}, tmp_path / "peft")
    assert_same(logits(fresh), logits(model))
    assert report.frozen and not any("lora_" in frozen for frozen in report.frozen)


def test_an_adapter_layer_that_the_folder_lacks_is_missing_and_not_frozen(tmp_path):
    model = adapt(tiny_model("llama"), LoraConfig(**ATTENTION), tmp_path)
    added = tiny_model("llama")
    added.add_adapter(LoraConfig(target_modules=["q_proj", "o_proj", "up_proj"]))
    with pytest.raises(sf.MismatchError, match=r"up_proj\.lora_A"):
        sf.load({"model": added}, tmp_path / "peft")
    sf.load({"model": added}, tmp_path / "peft", allow_missing=True)
    assert_same(logits(added), logits(model))


def test_a_merged_model_computes_what_the_adapted_one_does(lora, tmp_path):
    base, model = lora
    assert (logits(model) - logits(base)).abs().max() > 0.01
    sf.export(tmp_path / "live", tmp_path / "own", format="hf", merge_adapter=True)
    sf.export(tmp_path / "peft", tmp_path / "apart", format="hf", base=tmp_path / "base")
    for folder in ("own", "apart"):
        assert not (tmp_path / folder / "adapter_config.json").exists()
        torch.testing.assert_close(logits(load_whole(tmp_path / folder)), logits(model), atol=2e-5, rtol=1e-4)


def test_a_checkpoint_without_its_frozen_weights_needs_the_base(tmp_path):
    model = adapt(tiny_model("llama"), LoraConfig(**ATTENTION), tmp_path)
    attachments = {"adapter_config.json": tmp_path / "peft/adapter_config.json"}
    sf.save({"model": model}, tmp_path / "small", attachments=attachments, skip_frozen=True)
    sf.export(tmp_path / "small", tmp_path / "adapter", format="hf")
    assert_same_weights(read_hf(tmp_path / "adapter"), read_hf(tmp_path / "peft"))
    with pytest.raises(sf.UsageError, match="give that as base"):
        sf.export(tmp_path / "small", tmp_path / "merged", format="hf", merge_adapter=True)
    sf.export(tmp_path / "small", tmp_path / "merged", format="hf", base=tmp_path / "base")
    torch.testing.assert_close(logits(load_whole(tmp_path / "merged")), logits(model))


def test_a_weight_that_was_trained_beside_the_adapter_goes_with_it(tmp_path):
    model = adapt(tiny_model("llama"), LoraConfig(**ATTENTION), tmp_path)
    norm = model.get_base_model().model.norm
    norm.weight = torch.nn.Parameter(norm.weight + 1)
    attachments = {"adapter_config.json": tmp_path / "peft/adapter_config.json"}
    sf.save({"model": model}, tmp_path / "small", attachments=attachments, skip_frozen=True)
    sf.export(tmp_path / "small", tmp_path / "adapter", format="hf")
    assert_same(logits(PeftModel.from_pretrained(tiny_model("llama"), tmp_path / "adapter")), logits(model))
    sf.export(tmp_path / "small", tmp_path / "merged", format="hf", base=tmp_path / "base")
    torch.testing.assert_close(logits(load_whole(tmp_path / "merged")), logits(model))


def test_the_base_may_be_published_without_its_head_as_gpt_2_is(tmp_path):
    base = base_model("gpt2")
    model = adapt(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True), tmp_path)
    base.transformer.save_pretrained(tmp_path / "trunk")
    sf.export(tmp_path / "peft", tmp_path / "merged", format="hf", base=tmp_path / "trunk")
    torch.testing.assert_close(logits(load_whole(tmp_path / "merged")), logits(model))


@pytest.mark.parametrize("form", ["model", "wrapped", "adapter alone", "wrapped adapter alone"])
def test_an_adapter_that_transformers_added_needs_no_peft_model_around_it(form, tmp_path):
    base, model = tiny_model("llama"), tiny_model("llama")
    model.add_adapter(LoraConfig(init_lora_weights=False, **ATTENTION), adapter_name="mine")
    model.peft_config["mine"].save_pretrained(tmp_path)
    attachments = config_file(base) | {"adapter_config.json": tmp_path / "adapter_config.json"}
    forms = {
        "model": model,
        "wrapped": torch.nn.ModuleDict({"net": model, "critic": torch.nn.Linear(1, 1)}),
        "adapter alone": model.get_adapter_state_dict("mine"),
        "wrapped adapter alone": {
            f"net.{key}": item for key, item in model.get_adapter_state_dict("mine").items()
        },
    }
    sf.save({"model": forms[form]}, tmp_path / "live", attachments=attachments)
    notices = sf.export(tmp_path / "live", tmp_path / "out", format="hf").notices
    assert ("left behind: critic.weight" in " ".join(notices)) == (form == "wrapped")
    assert_same(logits(PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_new_tokens_reach_the_merged_config(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "original")
    longer = tiny_model("llama")
    longer.resize_token_embeddings(26, mean_resizing=False)
    model = adapt(longer, LoraConfig(modules_to_save=["embed_tokens", "lm_head"], **ATTENTION), tmp_path)
    sf.export(tmp_path / "peft", tmp_path / "out", format="hf", base=tmp_path / "original")
    torch.testing.assert_close(logits(load_whole(tmp_path / "out")), logits(model))


@pytest.mark.parametrize(
    ("config", "from_live"),
    [
        (IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), True),
        (LoHaConfig(**ATTENTION), False),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), False),
    ],
    ids=["IA3", "LoHa", "prompt tuning"],
)
def test_other_kinds_are_carried_over_but_not_merged(config, from_live, tmp_path):
    adapt(tiny_model("llama"), config, tmp_path)
    for source in ("peft", "live") if from_live else ("peft",):
        sf.export(tmp_path / source, tmp_path / f"{source}-out", format="hf")
        assert_same_weights(read_hf(tmp_path / f"{source}-out"), read_hf(tmp_path / "peft"))
    if not from_live:
        with pytest.raises(sf.UsageError, match="only from a folder that PEFT saved"):
            sf.export(tmp_path / "live", tmp_path / "refused", format="hf")
    with pytest.raises(sf.UsageError, match="only LoRA is merged"):
        sf.export(tmp_path / "peft", tmp_path / "refused", format="hf", base=tmp_path / "base")


def test_what_would_merge_into_another_model_is_refused(tmp_path):
    model = adapt(tiny_model("llama"), LoraConfig(r=2, init_lora_weights="pissa", **ATTENTION), tmp_path)
    with pytest.raises(sf.UsageError, match="changed the base model's weights"):
        sf.export(tmp_path / "peft", tmp_path / "out", format="hf", base=tmp_path / "base")
    sf.export(tmp_path / "live", tmp_path / "own", format="hf", merge_adapter=True)
    torch.testing.assert_close(logits(load_whole(tmp_path / "own")), logits(model))

    path = tmp_path / "peft/adapter_config.json"
    config = json.loads(path.read_text()) | {"init_lora_weights": True}
    path.write_text(json.dumps(config))
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / "shorter")
    with pytest.raises(sf.MismatchError, match=r"the model has no model\.layers\.1\.self_attn"):
        sf.export(tmp_path / "peft", tmp_path / "out", format="hf", base=tmp_path / "shorter")
    path.write_text(json.dumps(config | {"r": 4}))
    with pytest.raises(sf.MismatchError, match="gives it the rank 4"):
        sf.export(tmp_path / "peft", tmp_path / "out", format="hf")

    model.add_adapter("second", LoraConfig(r=2, **ATTENTION))
    sf.save(
        {"model": model}, tmp_path / "two", attachments={"adapter_config.json": json.dumps(config).encode()}
    )
    with pytest.raises(sf.UsageError, match="adapters default, second"):
        sf.export(tmp_path / "two", tmp_path / "out", format="hf")
    assert not (tmp_path / "out").exists()


def save_added_adapter(family, prefix, form, folder):
    """Returns the base, and the model with the adapter."""
    base = base_model(family)
    model = copy.deepcopy(base)
    layers = {"target_modules": ["c_attn"], "fan_in_fan_out": True} if family == "gpt2" else ATTENTION
    model.add_adapter(LoraConfig(init_lora_weights=False, **layers))
    model.peft_config["default"].save_pretrained(folder)
    attachments = {"adapter_config.json": folder / "adapter_config.json"}
    if form != "alone, with no config":
        attachments |= config_file(base)
    state = torch.nn.ModuleDict({prefix.rstrip("."): model}) if prefix else model
    if form.startswith("alone"):
        state = {prefix + key: tensor for key, tensor in model.get_adapter_state_dict().items()}
    sf.save({"model": state}, folder / "live", attachments=attachments, skip_frozen=form == "not frozen")
    return base, model


@pytest.mark.parametrize("form", ["whole", "not frozen", "alone", "alone, with no config"])
@pytest.mark.parametrize("prefix", ["", "net.", "model."])
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2"])
def test_an_added_adapter_loses_its_wrapper_or_the_error_says_how(family, prefix, form, tmp_path):
    base, model = save_added_adapter(family, prefix, form, tmp_path)
    rename = None
    if prefix and (form == "alone, with no config" or (form, family) == ("alone", "gpt2")):
        rename = {f"model/{prefix}": "model/base_model.model."}
        with pytest.raises(sf.UsageError, match=f"--rename 'model/{prefix}=model/base_model.model.'"):
            sf.export(tmp_path / "live", tmp_path / "out", format="hf")
    sf.export(tmp_path / "live", tmp_path / "out", format="hf", rename=rename)
    assert_same(logits(PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))


def test_an_added_adapter_whose_names_are_the_models_own_can_be_declared_so(tmp_path):
    base, model = save_added_adapter("opt", "", "alone", tmp_path)
    with pytest.raises(sf.UsageError, match=r"--rename 'model/=model/base_model\.model\.'"):
        sf.export(tmp_path / "live", tmp_path / "out", format="hf")
    sf.export(tmp_path / "live", tmp_path / "out", format="hf", rename={"model/": "model/base_model.model."})
    assert_same(logits(PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))
