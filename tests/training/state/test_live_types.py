"""Enums, dataclasses and the like are stored as plain data, and come back in the live state's types."""

import argparse
import copy
import dataclasses
import enum
from collections import namedtuple
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import pytest
import torch

import shardfmt as sf
from tests.training.objects import Box


class Mode(enum.Enum):
    WARM = 1
    COLD = (2, "b")
    ODD = object()


class Split(enum.StrEnum):
    TRAIN = "train"
    TEST = "test"


class Point(NamedTuple):
    x: int
    mode: Mode


class Label(str):
    pass


class CloudPath(PurePosixPath):
    """Like etils' epath, it keeps the two slashes of a URI."""

    def __str__(self):
        return super().__str__().replace("gs:/", "gs://")


@dataclasses.dataclass(frozen=True, slots=True)
class Stage:
    name: str
    split: Split = Split.TRAIN


@dataclasses.dataclass
class Config:
    rate: float = 1.0
    mode: Mode = Mode.WARM
    best: Stage | None = None
    stages: list[Stage] = dataclasses.field(default_factory=list)
    scale: torch.Tensor | None = None


STAGE = Stage("code", Split.TEST)
CASES = {
    "enum": (Mode.COLD, Mode.WARM, (2, "b")),
    "enum by name": (Mode.ODD, Mode.WARM, "ODD"),
    "string enum": (Split.TEST, Split.TRAIN, "test"),
    "str subclass": (Label("b"), Label("a"), "b"),
    "path of a library": (CloudPath("/data/a"), CloudPath("b"), Path("/data/a")),
    "path in a bucket": (CloudPath("gs://data/a"), CloudPath("b"), "gs://data/a"),
    "Windows path": (PureWindowsPath("c:/data"), PureWindowsPath("b"), Path("c:\\data")),
    "named tuple": (Point(1, Mode.COLD), Point(0, Mode.WARM), (1, (2, "b"))),
    "namespace": (
        argparse.Namespace(split=Split.TEST),
        argparse.Namespace(split=Split.TRAIN),
        {"split": "test"},
    ),
    "frozen dataclass": (STAGE, Stage("web"), {"name": "code", "split": "test"}),
    "longer list": ([Split.TEST] * 2, [Split.TRAIN], ["test"] * 2),
    "enum keys": ({Split.TEST: 1}, {Split.TRAIN: 0}, {"test": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_stored_as_plain_data_and_restored_in_the_live_type(tmp_path, case):
    saved, live, plain = CASES[case]
    sf.save({"x": saved, "box": Box({"x": saved}), "own": sf.PerRank(saved)}, tmp_path, metadata={"x": saved})
    checkpoint = sf.open(tmp_path)
    assert repr(checkpoint.values["x"]) == repr(checkpoint.metadata.custom_metas["x"]) == repr(plain)
    state = {"x": live, "box": Box({"x": live}), "own": sf.PerRank(live)}
    assert not sf.load(state, tmp_path).notices
    for loaded in (state["x"], state["box"].state["x"], state["own"].value):
        assert (type(loaded), repr(loaded)) == (type(saved), repr(saved))


@pytest.mark.parametrize("live_scale", [None, torch.zeros(1)])
@pytest.mark.parametrize("scale", [None, torch.ones(1)])
def test_a_dataclass_is_updated_in_place_by_its_annotations(tmp_path, scale, live_scale):
    saved, live = Config(0.5, Mode.COLD, STAGE, [STAGE, Stage("web")], scale), Config(scale=live_scale)
    sf.save({"config": saved}, tmp_path)
    sf.load({"config": live}, tmp_path)
    assert repr(live) == repr(saved)


@pytest.mark.parametrize("live", [None, Path("b")])
def test_a_uri_keeps_its_slashes_where_the_state_has_no_class_for_it(tmp_path, live):
    sf.save({"data": CloudPath("gs://data/a")}, tmp_path)
    state = {"data": live}
    (notice,) = sf.load(state, tmp_path).notices
    assert state["data"] == "gs://data/a" and "it held CloudPath" in notice


def test_an_objects_own_config_is_left_for_it_to_compare(tmp_path):
    sf.save({"box": Box({"config": Config(0.5)})}, tmp_path)
    box = Box({"config": (own := Config())})
    sf.load({"box": box}, tmp_path)
    assert (own.rate, box.state["config"].rate) == (1.0, 0.5)


def test_what_has_no_live_type_and_fields_that_were_not_saved_are_reported(tmp_path):
    sf.save({"stage": STAGE, "args": argparse.Namespace(rate=0.5)}, tmp_path)
    state = {"stage": None, "args": argparse.Namespace(rate=1.0, seed=3)}
    report = sf.load(state, tmp_path)
    assert state == {"stage": {"name": "code", "split": "test"}, "args": argparse.Namespace(rate=0.5, seed=3)}
    assert report.defaults == ["args/seed"] and "stage: it held Split, Stage" in report.notices[0]


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        ("valid", Split.TRAIN),
        ("TEST", Split.TRAIN),
        ("COLD", Mode.WARM),
        (True, Mode.WARM),
        (1.0, Mode.WARM),
        ("1", Mode.WARM),
        ((1, 1, 1), Point(0, Mode.WARM)),
        ({"name": "a", "split": "test", "size": 1}, STAGE),
        ({"__class__": "a"}, Config()),
        ({"3": 0.5}, {3: 0.0}),
        ("half", torch.float32),
    ],
)
def test_plain_data_that_is_no_value_of_the_live_type_comes_back_as_saved(tmp_path, saved, live):
    sf.save({"x": saved, "box": Box({"x": saved}), "own": sf.PerRank(saved)}, tmp_path)
    state = {"x": live, "box": Box({"x": live}), "own": sf.PerRank(copy.copy(live))}
    with pytest.warns(sf.CheckpointWarning, match="comes back as it was saved"):
        report = sf.load(state, tmp_path)
    assert not report.defaults
    for loaded in (state["x"], state["box"].state["x"], state["own"].value):
        assert repr(loaded) == repr(saved)


@pytest.mark.parametrize(("saved", "live"), [("3", 3), (3, "3"), (3.5, 3), (2, True), (3, Label("a"))])
def test_a_live_number_or_string_does_not_convert_the_saved_one(tmp_path, saved, live):
    sf.save({"x": saved}, tmp_path)
    sf.load(state := {"x": live}, tmp_path)
    assert repr(state["x"]) == repr(saved)


@pytest.mark.parametrize(
    ("saved", "live", "message"),
    [
        (enum.Enum("Split", {"VALID": "valid"}).VALID, Split.TRAIN, "which is no Split"),
        (namedtuple("Point", "x y z")(1, 1, 1), Point(0, Mode.WARM), "saved with 3 items"),
        (dataclasses.make_dataclass("Stage", ["name", "size"])("a", 1), STAGE, "no such field"),
    ],
)
def test_a_class_that_no_longer_takes_what_it_saved_changes_nothing(tmp_path, saved, live, message):
    sf.save({"step": 1, "x": saved}, tmp_path)
    state = {"step": 0, "x": live}
    with pytest.raises(sf.MismatchError, match=message):
        sf.load(state, tmp_path)
    assert state == {"step": 0, "x": live}


def test_settings_in_a_dataclass_must_match(tmp_path):
    sf.save({"config": sf.MustMatch(Config(0.5))}, tmp_path)
    sf.load({"config": sf.MustMatch(Config(0.5))}, tmp_path)
    with pytest.raises(sf.MismatchError, match="config/mode: must match"):
        sf.load({"config": sf.MustMatch(Config(0.5, Mode.COLD))}, tmp_path)


@pytest.mark.parametrize("keys", [(torch.device("cpu"), "cpu"), (Mode.WARM, 1)])
def test_keys_that_are_equal_as_plain_data_are_refused(tmp_path, keys):
    with pytest.raises(sf.UsageError, match="equal as plain data"):
        sf.save({"x": dict.fromkeys(keys, 0)}, tmp_path)
