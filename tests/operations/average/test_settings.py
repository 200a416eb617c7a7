import json

import pytest
import torch

import shardfmt as sf


def save(folder, name, **config):
    sf.save({"model": {"w": torch.ones(2)}}, folder, attachments={name: json.dumps(config).encode()})
    return folder


def test_adapters_that_are_scaled_differently_have_no_mean(tmp_path):
    first, same, other = (
        save(
            tmp_path / str(index),
            "adapter_config.json",
            peft_type="LORA",
            lora_alpha=alpha,
            lora_dropout=index,
        )
        for index, alpha in enumerate([8, 8, 32])
    )
    with pytest.raises(sf.MismatchError, match="differ in lora_alpha"):
        sf.average([first, same, other], tmp_path / "mean")
    (notice,) = sf.average([first, same], tmp_path / "mean").notices
    assert "averaged apart" in notice


def test_an_adapter_from_before_rslora_counts_as_one_without(tmp_path):
    old, plain, scaled = (
        save(tmp_path / str(index), "adapter_config.json", peft_type="LORA", **setting)
        for index, setting in enumerate([{}, {"use_rslora": False}, {"use_rslora": True}])
    )
    with pytest.raises(sf.MismatchError, match="differ in use_rslora"):
        sf.average([old, scaled], tmp_path / "mean")
    sf.average([old, plain], tmp_path / "mean")


def test_a_config_that_is_left_behind_is_named_where_it_differs(tmp_path):
    first = save(tmp_path / "first", "config.json", rope_theta=1e4, use_cache=True)
    second = save(tmp_path / "second", "config.json", rope_theta=5e5, use_cache=False)
    assert sf.average([first, second], tmp_path / "mean").notices == [
        f"config.json of {second} differs in rope_theta; the first source's is kept"
    ]
