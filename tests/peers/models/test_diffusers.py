"""Models and pipelines, with diffusers as the judge."""

import copy

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.loaders import PeftAdapterMixin
from peft import LoraConfig, inject_adapter_in_model

import shardfmt as sf
from tests.interop.hf_models import assert_same_weights, contents
from tests.interop.tiny_models import load_whole, randomized


@pytest.fixture
def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    model = UNet2DModel(
        sample_size=4, block_out_channels=(8,), layers_per_block=1, norm_num_groups=2, **blocks
    )
    return randomized(model)


def config_of(unet):
    return {"config.json": unet.to_json_string().encode()}


@pytest.mark.parametrize("cap", ["5GB", "10KB"])
def test_a_model_keeps_its_file_names(unet, cap, tmp_path):
    unet.save_pretrained(tmp_path / "unet", max_shard_size="20KB")
    sf.export(tmp_path / "unet", tmp_path / "out", format="hf", dtype="float16", max_file_size=cap)
    files = contents(tmp_path / "out")
    assert files.pop("config.json") == (tmp_path / "unet/config.json").read_bytes()
    assert all(name.startswith("diffusion_pytorch_model") for name in files)
    loaded = load_whole(tmp_path / "out", UNet2DModel).half()
    assert_same_weights(loaded.state_dict(), unet.half().state_dict())


def test_a_wrapped_model_of_a_trainer_loads(unet, tmp_path):
    sf.save({"model": torch.nn.ModuleDict({"unet": unet})}, tmp_path / "c", attachments=config_of(unet))
    sf.export(tmp_path / "c", tmp_path / "out", format="hf")
    assert_same_weights(load_whole(tmp_path / "out", UNet2DModel).state_dict(), unet.state_dict())


def test_a_pipeline_survives_a_reshard_and_an_export(unet, tmp_path):
    DDPMPipeline(unet, DDPMScheduler(num_train_timesteps=7)).save_pretrained(tmp_path / "pipeline")
    sf.reshard(tmp_path / "pipeline", tmp_path / "c")
    report = sf.export(tmp_path / "c", tmp_path / "out", format="hf")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "pipeline").keys(), report.notices
    loaded = DDPMPipeline.from_pretrained(tmp_path / "out")
    assert loaded.scheduler.config.num_train_timesteps == 7
    assert_same_weights(loaded.unet.state_dict(), unet.state_dict())


@pytest.mark.parametrize("resharded", [False, True])
def test_a_lora_file_keeps_its_name_and_its_scale(unet, tmp_path, resharded):
    unet = type("UNet2DModel", (UNet2DModel, PeftAdapterMixin), {}).from_config(unet.config)
    plain = copy.deepcopy(unet)
    unet.add_adapter(LoraConfig(r=2, lora_alpha=9, target_modules=["to_q"], init_lora_weights=False))
    unet.save_lora_adapter(tmp_path / "lora")
    source = sf.reshard(tmp_path / "lora", tmp_path / "ours").path if resharded else tmp_path / "lora"
    assert not sf.export(source, tmp_path / "out", format="hf", max_file_size=1).notices
    assert list(contents(tmp_path / "out")) == ["pytorch_lora_weights.safetensors"]
    plain.load_lora_adapter(tmp_path / "out", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert [config.lora_alpha for config in plain.peft_config.values()] == [9]


def test_an_adapter_on_convolutions_is_merged(unet, tmp_path):
    config = LoraConfig(r=2, lora_alpha=1, target_modules=["conv1", "to_q"], init_lora_weights=False)
    inject_adapter_in_model(config, unet)
    config.save_pretrained(tmp_path)
    attachments = config_of(unet) | {"adapter_config.json": tmp_path / "adapter_config.json"}
    sf.save({"model": unet}, tmp_path / "c", attachments=attachments)
    sf.export(tmp_path / "c", tmp_path / "out", format="hf", merge_adapter=True)
    sample = torch.linspace(-1, 1, 48).reshape(1, 3, 4, 4)
    with torch.no_grad():
        merged = load_whole(tmp_path / "out", UNet2DModel)(sample, 3).sample
        torch.testing.assert_close(merged, unet(sample, 3).sample, atol=1e-4, rtol=1e-4)
