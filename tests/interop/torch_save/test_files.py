import argparse
import io
import pickle
import random
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict

import numpy
import pytest
import torch

import shardfmt as sf
from shardfmt.format.dtypes import BY_NAME, dtype_named
from shardfmt.interop.single_file.read import open_torch
from shardfmt.interop.torch_save import zip as torch_zip
from shardfmt.interop.torch_save.read import read_torch_file
from shardfmt.interop.torch_save.write import StreamedTensor, torch_file_chunks
from shardfmt.storage import open_store
from tests.tensors import assert_same, bits, random_tensor, shard_of

DTYPES = {name: dtype.to_torch() for name, dtype in BY_NAME.items()}


def saved(tmp_path, state, **options):
    torch.save(state, tmp_path / "state.pt", **options)
    return tmp_path / "state.pt"


def streamed(tensor):
    data = bits(tensor)
    chunks = (data[start : start + 7] for start in range(0, len(data), 7))
    return StreamedTensor(dtype_named(tensor.dtype), tuple(tensor.shape), chunks)


def written(tmp_path, tree):
    size, chunks = torch_file_chunks(tree)
    assert (tmp_path / "out.pt").write_bytes(b"".join(map(bytes, chunks))) == size
    return tmp_path / "out.pt"


def rezipped(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    change(records)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            archive.writestr(f"state/{name}", data)
    return path


def test_every_dtype_is_read(tmp_path):
    state = {name: random_tensor((3, 4), dtype) for name, dtype in DTYPES.items()}
    checkpoint = sf.open(saved(tmp_path, state))
    assert checkpoint.format == "torch"
    assert list(checkpoint.tensors) == [f"model/{name}" for name in state]
    for name, tensor in state.items():
        assert_same(checkpoint.read(f"model/{name}"), tensor, name)


def test_views_keep_their_strides_and_offsets(tmp_path):
    base = random_tensor((6, 8, 10))
    tagged = base[1].clone()
    tagged.note = "an attribute"
    state = {
        "permuted": base.permute(2, 0, 1),
        "stepped": base[1::2, 2:, ::3],
        "channels_last": base.view(6, 8, 5, 2).contiguous(memory_format=torch.channels_last),
        "expanded": base[0, :, :1].expand(4, 8, 3),
        "overlapping": base.flatten().unfold(0, 5, 2),
        "large": random_tensor((300, 500)).t(),
        "scalar": base[2, 3, 4],
        "empty": base[:, :0],
        "parameter": torch.nn.Parameter(base[3]),
        "tagged": tagged,
    }
    checkpoint = sf.open(saved(tmp_path, state))
    for name, tensor in state.items():
        assert_same(checkpoint.read(f"model/{name}"), tensor, name)
        if tensor.dim():
            layout = sf.Mesh(tp=3).layout(tensor.shape, sf.Split("tp", tensor.dim() - 1), rank=1)
            assert_same(checkpoint.read(f"model/{name}", layout), shard_of(tensor.detach(), layout), name)


@pytest.mark.parametrize("protocol", [2, 4])
def test_nested_state(tmp_path, protocol):
    weight = random_tensor((4, 4))
    state = {
        "net": OrderedDict(embed=weight, head=weight, turned=weight.t()),
        "a/b": [torch.ones(1), {"n": 1}, (torch.zeros(2), "x")],
        "by_step": {10: torch.ones(2)},
        "odd_keys": {(1, 2): torch.arange(3)},
        "plain": {"rng": numpy.arange(3), "dtype": torch.bfloat16},
        "args": argparse.Namespace(lr=1),
    }
    path = saved(tmp_path, state, pickle_protocol=protocol)
    checkpoint = sf.open(path)
    assert set(checkpoint.tensors) == {
        *("net/embed", "net/head", "net/turned", "a%2Fb/0", "a%2Fb/2/0"),
        "by_step/10",
    }
    assert checkpoint.aliases == {"net/head": "net/embed"}
    assert (checkpoint.values["a%2Fb/1"], checkpoint.values["a%2Fb/2/1"]) == ({"n": 1}, "x")
    assert_same(checkpoint.values["odd_keys"][1, 2], torch.arange(3))
    assert checkpoint.values["plain"]["rng"].tolist() == [0, 1, 2]
    assert checkpoint.values["plain"]["dtype"] is torch.bfloat16
    containers = open_torch(open_store(tmp_path), path.name).catalogue.containers
    assert containers == {"a%2Fb": "list", "a%2Fb/2": "tuple", "by_step": "int_keys"}
    with pytest.raises(sf.UsageError, match=r"argparse\.Namespace"):
        checkpoint.values["args"]
    assert any("argparse.Namespace" in notice for notice in sf.verify(path).notices)


class Subclass(torch.Tensor):
    pass


def test_tensors_whose_bytes_are_not_their_values_are_refused(tmp_path):
    odd = {
        "conjugated": torch.ones(2, dtype=torch.complex64).conj(),
        "wide": torch.ones(2, dtype=torch.complex128),
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.ones(2, device="meta"),
        "endless": torch.ones(1).expand(1 << 40),
        "subclass": torch.ones(2).as_subclass(Subclass),
    }
    checkpoint = sf.open(saved(tmp_path, {"model": {**odd, "fine": torch.ones(2)}}))
    assert list(checkpoint.tensors) == ["model/fine"]
    for name in odd:
        with pytest.raises(sf.UsageError, match="cannot be read"):
            checkpoint.values[f"model/{name}"]


def test_a_file_inside_a_larger_one(tmp_path):
    tensor, inner = random_tensor((100, 90)), io.BytesIO()
    torch.save(tensor[1:], inner)
    data = b"abc" + inner.getvalue() + inner.getvalue()[:-9]
    (tmp_path / "row").write_bytes(data)
    stored = read_torch_file(open_store(tmp_path), "row", 3, len(inner.getvalue()))
    assert (stored.shape, stored.strides) == ((99, 90), None)
    assert data[stored.offset : stored.offset + 99 * 90 * 4] == bits(tensor[1:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_kinds_of_file_are_explained(tmp_path):
    state = {"w": torch.ones(2)}
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"a pickle": "that torch.save did not write"}))
    with pytest.raises(sf.UnsupportedError, match="plain pickle"):
        sf.open(tmp_path / "plain.pt")
    with pytest.raises(sf.UsageError, match=r"torch\.nn\.modules\.linear\.Linear.*state_dict"):
        sf.open(saved(tmp_path, torch.nn.Linear(2, 2)))
    with pytest.raises(sf.UsageError, match="holds a tensor"):
        sf.open(saved(tmp_path, torch.ones(2)))
    with pytest.raises(sf.UsageError, match="compressed"):
        sf.open(rezipped(saved(tmp_path, state), lambda _: None, zipfile.ZIP_DEFLATED))
    with pytest.raises(sf.UsageError, match="big-endian"):
        sf.open(rezipped(saved(tmp_path, state), lambda records: records.update(byteorder=b"big")))
    with pytest.raises(sf.UsageError, match=r"no data\.pkl"):
        sf.open(rezipped(saved(tmp_path, state), lambda records: records.pop("data.pkl")))
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(str(tmp_path / "program.pt"))
    with pytest.raises(sf.UsageError, match="TorchScript"):
        sf.open(tmp_path / "program.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda records: records.pop("data/0"), "storage that the file lacks"),
        (lambda records: records.update({"data/0": bytes(8)}), "another size"),
        (lambda r: r.update({"data.pkl": r["data.pkl"].replace(b"QK\x00", b"QK\x01")}), "past the end"),
        (lambda r: r.update({"data.pkl": r["data.pkl"].replace(b"QK\x00", b"QJ\xff\xff\xff\xff")}), "offset"),
    ],
)
def test_tensors_must_lie_within_their_storage(tmp_path, change, message):
    with pytest.raises(sf.DamagedError, match=rf"state\.pt.*{message}"):
        sf.open(rezipped(saved(tmp_path, {"w": torch.ones(5)}), change))


def test_a_changed_pickle_fails_its_crc(tmp_path):
    path = saved(tmp_path, {"step": 77, "w": torch.ones(5)})
    path.write_bytes(path.read_bytes().replace(b"K\x4d", b"K\x4e", 1))
    with pytest.raises(sf.DamagedError, match="CRC"):
        sf.open(path)


def test_mutated_files_are_read_or_refused(tmp_path):
    torch.serialization.set_crc32_options(False)  # so that changes reach the unpickler
    try:
        path = saved(tmp_path, {"m": {"a": torch.ones(2, 3).t(), "b": [torch.ones(2)]}, "n": {1: 2.0}})
    finally:
        torch.serialization.set_crc32_options(True)
    original, generator, outcomes = path.read_bytes(), random.Random(0), set()
    for _ in range(1500):
        data = bytearray(original)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(len(data))] = generator.choice([generator.choice(original), 255, 1])
        path.write_bytes(data[: generator.choice([None] * 9 + [generator.randrange(len(data))])])
        try:
            checkpoint = sf.open(path)
            for name in checkpoint.tensors:
                checkpoint.read(name)
            outcomes.add("read")
        except sf.CheckpointError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("zip64", [False, True])
@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_what_is_streamed(tmp_path, monkeypatch, mmap, zip64):
    if zip64:
        monkeypatch.setattr(torch_zip, "_ZIP64_FROM", 40)
        monkeypatch.setattr(torch_zip, "_ZIP64_RECORDS_FROM", 2)
    tensors = {name: random_tensor((3, 5), dtype) for name, dtype in DTYPES.items()}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "é\n": torch.ones(2)}
    values = [None, True, -(2**31), 2**31, -(2**200), 0.1, "ü", (), b"\xff", bytearray(b"a"), {1, 2}, 1j]
    values += [Counter({3: 1}), OrderedDict(a=[]), {(0, 1): 2}]
    streams = {name: streamed(tensor) for name, tensor in tensors.items()}
    path = written(tmp_path, {"t": streams, "tied": streams["float32"], "values": values})
    loaded, checkpoint = torch.load(path, weights_only=True, mmap=mmap), sf.open(path)
    for name, tensor in tensors.items():
        assert_same(loaded["t"][name], tensor, name)
        assert_same(checkpoint.read(f"t/{name}"), tensor, name)
        assert loaded["t"][name].data_ptr() % 64 == 0
    assert loaded["tied"].data_ptr() == loaded["t"]["float32"].data_ptr()
    assert loaded["values"] == values == checkpoint.values["values"]
    assert list(map(type, loaded["values"])) == list(map(type, values))
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_the_writer_refuses_what_would_not_load(tmp_path):
    with pytest.raises(sf.UsageError, match="given 4 bytes"):
        written(tmp_path, {"w": StreamedTensor(BY_NAME["float32"], (2,), [bytes(4)])})
    with pytest.raises(sf.UsageError, match="cannot read a range"):
        written(tmp_path, {"w": range(3)})


def test_reading_does_not_import_torch(tmp_path):
    path = saved(tmp_path, {"m": {"w": torch.ones(2, 3).t()}, "dtype": torch.int8})
    code = f"import sys, shardfmt; shardfmt.verify({str(path)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
