"""What `save` takes, refuses and leaves on disk."""

import os
import stat

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import shardfmt as sf
from shardfmt.format.dtypes import BY_NAME
from tests.tensors import assert_same, bits, random_tensor

needs_every_dtype = pytest.mark.skipif(
    not all(hasattr(torch, name) for name in BY_NAME), reason="torch lacks one"
)


@needs_every_dtype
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


@needs_every_dtype
def test_every_dtype_of_the_safetensors_library_is_known():
    assert {str(dtype).removeprefix("torch.") for dtype in safetensors.torch._SIZE} == set(BY_NAME)


def test_views_are_saved_by_value(tmp_path):
    base, complex_ = random_tensor((6, 8)), torch.randn(4, dtype=torch.complex64)
    views = {"t": base.T, "step": base[1::2, ::3], "wide": base[0].expand(3, 8), "conj": complex_.conj()}
    views["neg"] = complex_.conj().imag
    sf.save(views, tmp_path)
    for name, view in views.items():
        assert_same(sf.open(tmp_path).read(name), view)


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
        (torch.zeros(2, dtype=torch.complex128).to_sparse(), "x: the dtype torch.complex128"),
        (torch.zeros(2, device="meta"), "to_empty"),
        (nn.LazyLinear(2), "no plain memory"),
    ],
)
def test_what_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, thing, message):
    with pytest.raises(sf.UsageError, match=message):
        sf.save({"fine": torch.ones(2), "x": thing}, tmp_path / "c")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def small(tmp_path):
    model = {"a": torch.ones(2), "b": torch.full((3,), 2.0), "c": torch.full((1,), 1 / 3)}
    sf.save({"model": model, "other": {"w": torch.ones(1)}, "step": 5}, tmp_path)
    return tmp_path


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


def test_progress_callbacks_and_phases(tmp_path):
    seen = []
    saved = sf.save({"w": torch.ones(1000)}, tmp_path, progress=seen.append)
    loaded = sf.load({"w": torch.ones(1000)}, tmp_path, progress=seen.append)
    assert seen[0] == sf.Progress("write", 0, 4000) and seen[-1] == sf.Progress("read", 4000, 4000)
    assert sf.Progress("write", 4000, 4000) in seen
    assert saved.bytes_written == sum(file.stat().st_size for file in tmp_path.rglob("*.safetensors"))
    assert set(saved.seconds) == {"collect", "plan", "write", "compare", "commit"}
    assert set(loaded.seconds) == {"open", "plan", "read", "apply"}
