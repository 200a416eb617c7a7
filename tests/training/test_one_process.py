import collections
import math
import os
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import shardfmt as sf
from shardfmt.format.dtypes import BY_NAME
from tests.tensors import assert_same, bits, random_tensor


class Box:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 6)])
def test_every_dtype_is_exact_and_the_safetensors_library_agrees(tmp_path, shape):
    tensors = {name: random_tensor(shape, getattr(torch, name), seed) for seed, name in enumerate(BY_NAME)}
    sf.save({"t": tensors}, tmp_path)
    targets = {name: random_tensor(shape, tensor.dtype, 99) for name, tensor in tensors.items()}
    sf.load({"t": targets}, tmp_path)
    for name, tensor in tensors.items():
        assert_same(targets[name], tensor, name)
        assert sf.open(tmp_path).tensors[f"t/{name}"].dtype == tensor.dtype
        for file in tmp_path.rglob("*.safetensors"):
            with safetensors.safe_open(file, "pt") as opened:
                stored = opened.get_tensor(f"t/{name}#0")
            assert (stored.dtype, bits(stored)) == (tensor.dtype, bits(tensor))


def test_every_dtype_of_the_safetensors_library_is_known():
    assert {str(dtype).removeprefix("torch.") for dtype in safetensors.torch._SIZE} == set(BY_NAME)


def test_views_are_saved_by_value(tmp_path):
    base, complex_ = random_tensor((6, 8)), torch.randn(4, dtype=torch.complex64)
    views = {"t": base.T, "step": base[1::2, ::3], "wide": base[0].expand(3, 8), "conj": complex_.conj()}
    views["neg"] = complex_.conj().imag
    sf.save(views, tmp_path)
    for name, view in views.items():
        assert_same(sf.open(tmp_path).read(name), view)


VALUES = {
    "plain": [None, True, 1, -0.0, 1e-310, "é\n", {"$tuple": 1, "": [[]]}],
    "big": [2**53, -(2**200), math.inf, -math.inf, 1 + 2j, b"\0\xff", bytearray(b"a")],
    "containers": [(1, (2,)), {1, "a"}, frozenset([(1, 2)]), {1: "a", (2, 3): None}, Path("a/b")],
    "classes": [collections.Counter({3: 1}), collections.OrderedDict(b=1, a=2), collections.deque([1], 4)],
    "torch": [torch.bfloat16, torch.Size([1, 2]), torch.device("cuda:1"), torch.arange(3), torch.ones(())],
    "numpy": [
        np.float32(1.5),
        np.bool_(True),
        np.arange(6).reshape(2, 3).T,
        np.dtype("f2"),
        np.array(["ab"]),
    ],
    "nan": math.nan,
    "large": list(range(50_000)),
}


def test_values_keep_their_types(tmp_path):
    sf.save(VALUES, tmp_path)
    state = dict.fromkeys(VALUES)
    sf.load(state, tmp_path)
    for name, value in VALUES.items():
        if name == "containers":  # the order in which a set prints is not fixed
            assert state[name] == value and list(map(type, state[name])) == list(map(type, value))
        else:
            assert repr(state[name]) == repr(value)
    assert (tmp_path / "manifest.json").stat().st_size < 5000


def circular():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        (object(), "x cannot be stored: it holds a builtins.object"),
        ({"deep": [print]}, "x cannot be stored"),
        (np.array([object()]), "numpy's dtype object"),
        ("\ud800", "not valid Unicode"),
        (circular(), "contains itself"),
        (torch.zeros(2, dtype=torch.complex128), "x: the dtype torch.complex128 cannot be stored"),
        (torch.zeros(2).to_sparse(), "x: it is sparse"),
        (torch.zeros(2, device="meta"), "to_empty"),
        (nn.LazyLinear(2), "no plain memory"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, thing, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.save({"fine": torch.ones(2), "x": thing}, tmp_path / "c")
    assert not list(tmp_path.iterdir())


def test_keys_may_hold_anything(tmp_path):
    keys = ["a/b", "a%2Fb", "", "..", "__metadata__", "x#0", "é \x1b[0m"]
    sf.save({key: torch.tensor(i) for i, key in enumerate(keys)} | {"a": {"b": torch.tensor(9)}}, tmp_path)
    state = {key: torch.tensor(-1) for key in keys} | {"a": {"b": torch.tensor(-1)}}
    sf.load(state, tmp_path)
    assert [state[key].item() for key in keys] == list(range(len(keys))) and state["a"]["b"] == 9
    assert sf.open(tmp_path).read("a%2Fb") == 0


def test_lists_come_back_whole_however_they_have_grown(tmp_path):
    large = [random_tensor((200_000,), seed=seed) for seed in range(3)]
    sf.save(
        {"history": [1, torch.ones(2), 3], "large": large, "shrunk": large[:2], "nested": {"n": [1, 2]}},
        tmp_path,
    )
    kept = torch.zeros(200_000)
    state = {"history": [], "large": [kept], "shrunk": [torch.zeros(200_000) for _ in range(4)], "nested": {}}
    sf.load(state, tmp_path)
    assert repr(state["history"]) == repr([1, torch.ones(2), 3]) and state["nested"] == {"n": [1, 2]}
    assert state["large"][0] is kept
    for actual, expected in zip(state["large"] + state["shrunk"], large + large[:2], strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("now", [{}, {"buffer": torch.zeros(1), "by_id": {3: torch.zeros(2)}, "n": 0}])
def test_an_object_gets_all_that_it_saved(tmp_path, now):
    saved = {
        "buffer": torch.arange(5),
        "by_id": {3: torch.ones(2), 7: torch.ones(1)},
        "n": 2,
        "pair": (nn.Parameter(torch.ones(1)), 4),
    }
    sf.save({"box": Box(saved)}, tmp_path)
    box = Box(now)
    sf.load({"box": box}, tmp_path)
    assert repr(sorted(box.state.items())) == repr(sorted({**saved, "pair": (torch.ones(1), 4)}.items()))


def test_an_object_that_saved_nothing_is_emptied(tmp_path):
    sf.save({"box": Box({})}, tmp_path)
    box = Box({"w": torch.ones(1)})
    sf.load({"box": box}, tmp_path)
    assert box.state == {}


@pytest.fixture
def small(tmp_path):
    model = {"a": torch.ones(2), "b": torch.full((3,), 2.0), "c": torch.full((1,), 1 / 3)}
    sf.save({"model": model, "other": {"w": torch.ones(1)}, "step": 5}, tmp_path)
    return tmp_path


def test_every_mismatch_is_in_one_error_and_nothing_changes(small):
    state = {
        "model": {"a": torch.zeros(3), "c": torch.zeros(1, dtype=torch.bfloat16), "new": torch.zeros(1)},
        "step": 0,
    }
    with pytest.raises(sf.MismatchError) as caught:
        sf.load(state, small)
    for part in (
        "model/a: saved with the shape (2,)",
        "model/c: saved as float32",
        "lacks model/new",
        "place for model/b",
    ):
        assert part in str(caught.value)
    assert state["step"] == 0 and not any(tensor.any() for tensor in state["model"].values())


def test_options_are_reported(small):
    model = {"first": torch.zeros(2), "c": torch.zeros(1, dtype=torch.bfloat16), "new": torch.zeros(1)}
    options = {
        "cast": True,
        "allow_missing": True,
        "allow_unused": True,
        "rename": {"model/a": "model/first"},
    }
    report = sf.load({"model": model}, small, **options)
    assert (report.cast, report.missing, report.unused) == (["model/c"], ["model/new"], ["model/b"])
    assert (report.renamed, report.skipped) == ({"model/a": "model/first"}, ["other", "step"])
    assert_same(model["c"], torch.full((1,), 1 / 3).bfloat16())
    assert model["first"].tolist() == [1, 1] and model["new"] == 0


@pytest.mark.parametrize(
    "options", [{"only": "model/[ac]"}, {"exclude": ["*/b", "step"]}, {"only": lambda name: name[-1] in "ac"}]
)
def test_filters(small, options):
    state = {"model": {"a": torch.zeros(2), "b": torch.zeros(7), "c": torch.zeros(1)}, "step": 0}
    assert sf.load(state, small, **options).filtered == ["model/b", "step"]
    assert state["model"]["a"].all() and not state["model"]["b"].any() and state["step"] == 0


def test_a_filter_that_selects_nothing_is_an_error(small):
    with pytest.raises(sf.UsageError, match="matches no name"):
        sf.load({"step": 0}, small, only="modle")


def test_settings_that_must_match(tmp_path):
    sf.save({"config": sf.MustMatch({"seq": 16, "data": {"seed": 1, "mix": [1, 2]}, "old": 1})}, tmp_path)
    sf.load({"config": sf.MustMatch({"old": 1.0, "data": {"mix": [1, 2], "seed": 1}, "seq": 16})}, tmp_path)
    with pytest.raises(sf.MismatchError) as caught:
        sf.load({"config": sf.MustMatch({"seq": 32, "data": {"seed": 2, "mix": [1, 2]}, "new": 0})}, tmp_path)
    lines = str(caught.value).splitlines()[1:]
    assert [line.split(":")[0][4:] for line in lines] == [
        "config/seq",
        "config/data/seed",
        "config/old",
        "config/new",
    ]
    assert "which is 16, but it is now 32" in lines[0]


def test_progress_and_metadata_are_read_without_any_data_file(tmp_path):
    stages = [
        sf.DataStageMetadata("warm", 1, 10, 8, {"a": 80}),
        sf.DataStageMetadata("main", 5, 2, 8, {"a": 16}),
    ]
    progress = sf.TrainingMetadata(12, 6, 1, stages, 96)
    sf.save(
        {"w": torch.ones(2), "progress": progress}, tmp_path, metadata={"run": "x"}, mesh=sf.Mesh(dp=1, tp=1)
    )
    fresh = sf.TrainingMetadata()
    sf.load({"progress": fresh}, tmp_path)
    assert fresh == progress
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()
    metadata = sf.open(tmp_path).metadata
    assert (str(metadata.version), metadata.tp, metadata.dp) == ("1.0", 1, 1)
    assert (metadata.metas, metadata.custom_metas) == (progress, {"run": "x"})


def test_stages_must_add_up(tmp_path):
    with pytest.raises(sf.UsageError, match="consumed 3 samples"):
        sf.TrainingMetadata(4, 1, 0, [sf.DataStageMetadata("a", 1, 3)])
    with pytest.raises(sf.UsageError, match="consumed 5 tokens"):
        sf.TrainingMetadata(3, 1, 0, [sf.DataStageMetadata("a", 1, 3, 1, {"f": 5})], 6)
    progress = sf.TrainingMetadata(3, 1, 0, [sf.DataStageMetadata("a", 1, 3)])
    progress.consumed_train_samples += 1
    with pytest.raises(sf.UsageError, match="progress cannot be stored"):
        sf.save({"progress": progress}, tmp_path)
    sf.save({"progress": sf.TrainingMetadata(7, 2)}, tmp_path)


def test_tensor_metadata_in_nanotron_form():
    text = {
        "version": "1.5",
        "local_global_slices_pairs": "0,2,None|None,None,None#4,6,None|None,None,None;"
        "2,3,None|None,None,None#9,10,2|None,None,None",
        "unsharded_shape": "(12, 3)",
    }
    metadata = sf.TensorMetadata.from_str_dict({**text, "unsharded_shape": "(np.int64(12), 3)"})
    assert metadata.unsharded_shape == (12, 3)
    assert metadata.local_global_slices_pairs[1] == sf.SlicesPair(
        (slice(2, 3), slice(None)), (slice(9, 10, 2), slice(None))
    )
    assert metadata.to_str_dict() == text
    for bad in (
        {},
        {**text, "unsharded_shape": "__import__('os')"},
        {**text, "local_global_slices_pairs": "1,2"},
    ):
        with pytest.raises(sf.UsageError):
            sf.TensorMetadata.from_str_dict(bad)


def test_attachments(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    sf.save({}, tmp_path / "c", attachments={"config.json": tmp_path / "config.json", "notes": b""})
    assert dict(sf.open(tmp_path / "c").attachments) == {"config.json": b"{}", "notes": b""}
    with pytest.raises(sf.UsageError, match="attachment"):
        sf.save({}, tmp_path / "d", attachments={"x": tmp_path / "absent"})


def test_overwriting_must_be_asked_for_and_leaves_no_old_data(small):
    (small / "notes.txt").write_text("mine")
    with pytest.raises(sf.ExistsError, match=str(small)):
        sf.save({"step": 6}, small)
    assert sf.open(small).values["step"] == 5
    sf.save({"step": 6, "w": torch.ones(1)}, small, overwrite=True)
    assert sf.open(small).values["step"] == 6
    assert len(list(small.glob("data-*"))) == 1 and (small / "notes.txt").exists()


def test_a_checkpoint_of_another_format_is_not_hidden_unasked(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(sf.ExistsError, match="would hide"):
        sf.save({"step": 1}, tmp_path)
    assert sf.open(tmp_path).read("model/w") == 1


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    previous = os.umask(0o002)
    try:
        sf.save({"w": torch.ones(1)}, "~/my run/step 1/")
    finally:
        os.umask(previous)
    assert sf.open(tmp_path / "my run/step 1").read("w") == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o664, 0o775}


def test_weights_load_without_the_other_files(small):
    (other,) = small.rglob("*-other.safetensors")
    other.unlink()
    state = {"model": {"a": torch.zeros(2), "b": torch.zeros(3), "c": torch.zeros(1)}}
    sf.load(state, small)
    assert state["model"]["b"].tolist() == [2, 2, 2]


def test_only_the_needed_blocks_are_read(tmp_path):
    sf.save({"w": random_tensor((4096, 1024))}, tmp_path)
    layout = sf.Mesh(tp=8).layout((4096, 1024), sf.Split("tp", 0), rank=3)
    report = sf.load({"w": sf.Shard(torch.empty(layout.shape), layout)}, tmp_path)
    assert 2 << 20 <= report.bytes_read < (2 << 20) + 4096


def test_progress_callbacks_and_phases(tmp_path):
    seen = []
    saved = sf.save({"w": torch.ones(1000)}, tmp_path, progress=seen.append)
    loaded = sf.load({"w": torch.ones(1000)}, tmp_path, progress=seen.append)
    assert seen[0] == sf.Progress("write", 0, 4000) and seen[-1] == sf.Progress("read", 4000, 4000)
    assert sf.Progress("write", 4000, 4000) in seen
    assert saved.bytes_written == sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))
    assert set(saved.seconds) == {"collect", "plan", "write", "compare", "commit"}
    assert set(loaded.seconds) == {"open", "plan", "read", "apply"}


def test_a_load_is_visible_to_autograd_and_a_save_leaves_storage_resizable(tmp_path):
    weight = nn.Parameter(torch.ones(2))
    sf.save({"w": weight}, tmp_path)
    loss = (weight * weight).sum()
    sf.load({"w": weight}, tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert weight.untyped_storage().resizable()


def test_reading_needs_no_torch(small):
    code = "import sys, shardfmt as sf; sf.verify(sys.argv[1]); sf.open(sys.argv[1]).metadata; "
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, small], text=True) == "False\n"
