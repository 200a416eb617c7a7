import argparse
import io
import pickle
import random
import struct
import tarfile

import pytest
import torch

import shardfmt as sf
from shardfmt.interop.torch_save import legacy
from tests.tensors import assert_same, random_tensor, shard_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def saved(tmp_path, state, **options):
    torch.save(state, tmp_path / "old.pth", _use_new_zipfile_serialization=False, **options)
    return tmp_path / "old.pth"


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_views_ties_and_values(tmp_path, protocol):
    base = random_tensor((300, 500))
    tensors = {
        "odd": random_tensor((3,), torch.uint8),  # so that later storages are not aligned
        "base": base,
        "tied": base,
        "turned": base[1:, ::2].t(),
        "half": torch.nn.Parameter(random_tensor((4, 5), torch.bfloat16)),
        "long": torch.arange(7),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.ones(0, 2),
    }
    others = {"wide": torch.ones(3, dtype=torch.complex128), "args": argparse.Namespace(), "epoch": 3}
    path = saved(tmp_path, {"state_dict": tensors, **others}, pickle_protocol=protocol)
    sf.reshard(path, tmp_path / "ours", max_memory="1MiB")
    for checkpoint in (sf.open(path), sf.open(tmp_path / "ours")):
        for name, tensor in tensors.items():
            assert_same(checkpoint.read(f"state_dict/{name}"), tensor.detach(), name)
        layout = sf.Mesh(tp=3).layout((250, 299), sf.Split("tp", 1), rank=1)
        assert_same(checkpoint.read("state_dict/turned", layout), shard_of(tensors["turned"], layout))
        assert checkpoint.aliases == {"state_dict/tied": "state_dict/base"}
        assert checkpoint.values["epoch"] == 3
    notices = "\n".join(sf.verify(path).notices)
    assert "no checksums" in notices and "ComplexDoubleStorage" in notices and "argparse.Namespace" in notices


def test_a_hugging_face_folder_of_that_age(tmp_path):
    saved(tmp_path, {"w": torch.arange(4.0)}).rename(tmp_path / "pytorch_model.bin")
    assert sf.open(tmp_path).read("model/w").tolist() == [0, 1, 2, 3]


def test_pickles_longer_than_the_first_read(tmp_path, monkeypatch):
    monkeypatch.setattr(legacy, "_FIRST_READ_BYTES", 50)
    assert sf.open(saved(tmp_path, {"note": "x" * 5000, "w": torch.ones(2)})).read("w").tolist() == [1, 1]


def test_a_file_of_python_2_and_torch_0_3(tmp_path):
    """Its strings are bytes, its integers are text, and its storage is a view of a CUDA storage."""

    def text(value):
        return b"U" + bytes([len(value)]) + value

    view = b"(" + text(b"2") + b"K\x01K\x03t"
    storage = b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"1") + text(b"cuda:0") + b"L4L\n"
    tensor = b"ctorch._utils\n_rebuild_tensor\n(" + storage + view + b"tQI1\n(L2L\nt(K\x01ttR"
    state = b"\x80\x02ccollections\nOrderedDict\n]](" + text(b"fc.weight") + tensor + b"ea\x85R."
    start = [pickle.dumps(item, 2) for item in (torch.serialization.MAGIC_NUMBER, 1001, {})]
    data = b"".join([*start, state, pickle.dumps(["1"], 2), struct.pack("<q4f", 4, 10, 11, 12, 13)])
    (tmp_path / "old.pth").write_bytes(data)
    assert sf.open(tmp_path / "old.pth").read("model/fc.weight").tolist() == [12, 13]


def test_a_pickled_module_is_named(tmp_path):
    with pytest.raises(sf.UnsupportedError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        sf.open(saved(tmp_path, torch.nn.Linear(2, 2)))


def test_every_cut_is_damage(tmp_path):
    path = saved(tmp_path, {"a": torch.ones(2), "b": torch.ones(3)})
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(sf.DamagedError, match=r"old\.pth"):
            sf.open(path)


@pytest.mark.parametrize("container", ["pickles", "tar"])
def test_mutated_files_are_read_or_refused(tmp_path, container):
    path = saved(tmp_path, {"m": {"a": torch.ones(2, 3).t(), "b": [torch.ones(2)]}})
    if container == "tar":
        write_tar(path)
    original, generator, outcomes = path.read_bytes(), random.Random(0), set()
    places = [place for place, byte in enumerate(original) if byte]  # a tar archive is mostly padding
    for _ in range(400):
        data = bytearray(original)
        data[generator.choice(places)] = original[generator.choice(places)]
        path.write_bytes(data)
        try:
            checkpoint = sf.open(path)
            for name in checkpoint.tensors:
                checkpoint.read(name)
            outcomes.add("read")
        except sf.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def write_tar(path):
    """As torch 0.1 wrote it: a transposed parameter on a view of a storage, and a buffer."""

    def pickles(*items):
        return b"".join(pickle.dumps(item, 2) for item in items)

    parameter = b"ctorch.nn.parameter\nParameter\n)\x81(U\x0220QNN\x88\x89tb"
    members = {
        "sys_info": pickles({"protocol_version": 1000}),
        "pickle": b"\x80\x02}(U\x06weight" + parameter + b"U\x04meanU\x0221Qu.",
        "tensors": pickles(2, (20, 11, None))
        + struct.pack("<i4x5q", 2, 2, 2, 1, 2, 1)
        + pickles((21, 10, None))
        + struct.pack("<i4x3q", 1, 3, 1, 0),
        "storages": pickles(1, (10, "cpu", torch.FloatStorage))
        + struct.pack("<q8f", 8, *range(8))
        + pickles([(11, 10, 2, 6)]),
    }
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def test_the_tar_archive_of_the_first_releases(tmp_path):
    path = write_tar(tmp_path / "resnet.pth")
    checkpoint, expected = sf.open(path), torch.load(path, weights_only=False)
    assert expected["weight"].tolist() == [[3, 5], [4, 6]]
    assert list(checkpoint.tensors) == ["model/weight", "model/mean"]
    for key, tensor in expected.items():
        assert_same(checkpoint.read(f"model/{key}"), tensor.detach(), key)
    data = path.read_bytes()
    for length in range(300, len(data.rstrip(b"\0")), 101):
        path.write_bytes(data[:length])
        with pytest.raises(sf.DamagedError, match=r"resnet\.pth"):
            sf.open(path)
