import json

import pytest
import torch
from safetensors.torch import save_file

import shardfmt as sf


def test_of_several_forms_the_plain_safetensors_are_read(tmp_path):
    save_file({"w": torch.tensor(1.0)}, tmp_path / "diffusion_pytorch_model.safetensors")
    save_file({"w": torch.tensor(2.0)}, tmp_path / "diffusion_pytorch_model.fp16.safetensors")
    torch.save({"w": torch.tensor(3.0)}, tmp_path / "diffusion_pytorch_model.bin")
    checkpoint = sf.open(tmp_path)
    (notice,) = checkpoint.notices
    assert checkpoint.read("model/w") == 1
    assert "fp16.safetensors" in notice and "model.bin" in notice


def test_a_pickled_adapter_beside_a_trainers_arguments(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "adapter_model.bin")
    torch.save(torch.nn.Identity(), tmp_path / "training_args.bin")
    (tmp_path / "adapter_config.json").write_text("{}")
    checkpoint = sf.open(tmp_path)
    assert (list(checkpoint.tensors), list(checkpoint.attachments)) == (["model/w"], ["adapter_config.json"])
    assert "training_args.bin" in checkpoint.notices[0]


@pytest.fixture
def pipeline(tmp_path):
    folder = tmp_path / "pipeline"
    index = {"_class_name": "P", "checker": [None, None], "../outside": ["diffusers", "X"]}
    for part, stem in {"unet": "diffusion_pytorch_model", "text_encoder": "model", "tokenizer": None}.items():
        index[part] = ["library", "Class"]
        (folder / part).mkdir(parents=True)
        (folder / part / ("config.json" if stem else "tokenizer_config.json")).write_text("{}")
        if stem:
            save_file({"w": torch.full((1,), len(part))}, folder / part / f"{stem}.safetensors")
    (folder / "model_index.json").write_text(json.dumps(index))
    (folder / "unet" / "custom.py").touch()
    return folder


def test_a_pipeline_has_each_part_under_its_name(pipeline, tmp_path):
    lacking, unread = sf.reshard(pipeline, tmp_path / "ours").notices
    assert "../outside, which the folder lacks" in lacking and unread.endswith(": unet/custom.py")
    checkpoint = sf.open(tmp_path / "ours")
    assert {name: checkpoint.read(name) for name in checkpoint.tensors} == {"unet/w": 4, "text_encoder/w": 12}
    assert len(checkpoint.attachments) == 4 and "tokenizer/tokenizer_config.json" in checkpoint.attachments
