import json

import pytest
import torch
from safetensors.torch import save_file

import shardfmt as sf
from tests.tensors import assert_same

FP8 = torch.float8_e4m3fn
# The codes and the scale of one layer, as each scheme names them.
SCHEMES = {
    "block fp8": ("up.weight", FP8, "up.weight_scale_inv"),
    "int8": ("up.weight", torch.int8, "up.weight_scale"),
    "gptq": ("up.qweight", torch.int32, "up.scales"),
    "bitsandbytes": ("up.weight", torch.uint8, "up.weight.absmax"),
}


def write(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def layer(scheme, code, scale, bias):
    codes, dtype, scales = SCHEMES[scheme]
    return {
        codes: torch.full((2, 2), code).to(dtype),
        scales: torch.tensor([scale]),
        "up.bias": torch.tensor([bias]),
    }


@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_and_scales_have_no_mean(tmp_path, scheme):
    first = write(tmp_path / "first", layer(scheme, 1, 1.0, 0.0))
    refusal = sf.UnsupportedError if scheme == "block fp8" else sf.MismatchError
    for name, other in (("codes", layer(scheme, 2, 1.0, 0.0)), ("scale", layer(scheme, 1, 2.0, 0.0))):
        with pytest.raises(refusal, match="quantized"):
            sf.average([first, write(tmp_path / name, other)], tmp_path / "mean")
        assert not list((tmp_path / "mean").rglob("*.*"))

    # A frozen quantized layer is no obstacle to the mean of what was trained.
    sf.average([first, write(tmp_path / "frozen", layer(scheme, 1, 1.0, 4.0))], tmp_path / "mean")
    for key, expected in layer(scheme, 1, 1.0, 2.0).items():
        assert_same(sf.open(tmp_path / "mean").read(f"model/{key}"), expected)


def test_a_config_marks_codes_whose_scales_have_unknown_names(tmp_path):
    sources = [
        write(
            tmp_path / str(n), {"up.weight": torch.full((2, 2), n).to(FP8)}, quantization_config={"bits": 8}
        )
        for n in (1, 2)
    ]
    with pytest.raises(sf.UnsupportedError, match="quantized"):
        sf.average(sources, tmp_path / "mean")
