"""OmegaConf's configs are stored as plain data, and restored in place."""

import dataclasses
import enum

import pytest
from omegaconf import OmegaConf

import shardfmt as sf
from tests.training.objects import Box


def config(rate, layers):
    made = OmegaConf.create(
        {"optimizer": {"rate": rate, "floor": "${.rate}"}, "layers": layers, "seed": "???"}
    )
    OmegaConf.set_struct(made, True)
    OmegaConf.set_readonly(made, True)
    return made


def test_a_config_is_restored_in_place_with_its_interpolations_and_flags(tmp_path):
    saved, live, box = config(0.5, [1, 2, 3]), config(1.0, [9]), Box({"config": config(1.0, [])})
    sf.save({"config": saved, "box": Box({"config": saved})}, tmp_path, metadata={"config": saved})
    plain = {"optimizer": {"rate": 0.5, "floor": 0.5}, "layers": [1, 2, 3], "seed": "???"}
    assert sf.open(tmp_path).values["config"] == sf.open(tmp_path).metadata.custom_metas["config"] == plain
    section = live.optimizer
    assert not sf.load({"config": live, "box": box}, tmp_path).notices
    assert (
        OmegaConf.to_container(live)
        == OmegaConf.to_container(box.state["config"])
        == OmegaConf.to_container(saved)
    )
    assert section.rate == 0.5 and OmegaConf.is_readonly(live)


@pytest.mark.parametrize("text", ["${oc.env:HOME}", "\\${oc.env:HOME}"])
def test_saved_text_never_becomes_an_interpolation(tmp_path, text):
    sf.save({"config": {"name": text, "more": [text]}}, tmp_path)
    sf.load({"config": (live := OmegaConf.create({"name": "a"}))}, tmp_path)
    assert (live.name, live.more[0]) == (text, text)


class Mode(enum.Enum):
    WARM = "warm"
    COLD = "cold"


@dataclasses.dataclass
class Schema:
    mode: Mode = Mode.WARM
    steps: int = 1


def test_a_structured_config_keeps_its_types(tmp_path):
    sf.save({"config": OmegaConf.structured(Schema(Mode.COLD, 2))}, tmp_path / "good")
    sf.load({"config": (live := OmegaConf.structured(Schema))}, tmp_path / "good")
    assert OmegaConf.to_object(live) == Schema(Mode.COLD, 2)
    sf.save({"config": {"mode": "warm", "steps": "many"}}, tmp_path / "bad")
    with pytest.raises(sf.MismatchError, match="many"):
        sf.load({"config": live}, tmp_path / "bad")
    assert live.mode is Mode.COLD
