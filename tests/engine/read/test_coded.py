"""Compressed files and deltas, read at other layouts, against plain indexing of whole tensors."""

import dataclasses

import pytest
import torch

import shardfmt as sf
from shardfmt.engine.progress import Meter
from shardfmt.engine.read.headers import read_manifest
from shardfmt.engine.read.source import Source
from shardfmt.engine.write.coded_file import BaseFile, CodedFileWriter
from shardfmt.engine.write.data_file import Entry
from shardfmt.format.catalogue import BLOCK_BYTES, PieceInfo, Placement
from shardfmt.format.data_header import EntryInfo
from shardfmt.format.manifest import encode_manifest
from shardfmt.storage import open_store
from tests.ranks import run_ranks
from tests.tensors import assert_same, random_tensor, shard_of

SHAPE = (1100, 500)  # in bfloat16, a little over four blocks


def trained(seed):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed)).bfloat16()


def assert_reads_at_any_layout(path, name, whole):
    checkpoint = sf.open(path)
    assert_same(checkpoint.read(name), whole)
    for rule in (sf.Split("tp", 0), sf.Split("tp", 1, pad_to=8), sf.Flat("tp")):
        for rank in range(3):
            layout = sf.Mesh(tp=3).layout(whole.shape, rule, rank=rank)
            assert_same(checkpoint.read(name, layout), shard_of(whole, layout))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_compressed_save_is_smaller_and_exact(tmp_path, asynchronous):
    wholes = {"w": trained(0), "noise": random_tensor((300, 300), torch.float64), "t": trained(1).T}
    state = {**wholes, "empty": torch.zeros(0), "scalar": torch.tensor(3), "text": "long " * 100_000}
    if asynchronous:
        sf.async_save(state, tmp_path / "coded", compress=True).result()
    else:
        sf.save(state, tmp_path / "coded", compress=True)
    for name, whole in wholes.items():
        assert_reads_at_any_layout(tmp_path / "coded", name, whole)
    checkpoint = sf.open(tmp_path / "coded")
    assert checkpoint.values["text"] == state["text"] and checkpoint.read("scalar") == 3
    assert str(checkpoint.metadata.version) == "1.1"
    assert sf.verify(tmp_path / "coded").bytes_read < 0.8 * sf.save(state, tmp_path / "plain").bytes_written
    assert str(sf.open(tmp_path / "plain").metadata.version) == "1.0"
    assert not list((tmp_path / "coded").rglob("*.safetensors"))


def test_a_partial_read_takes_only_its_blocks(tmp_path):
    whole = trained(0)
    sf.save({"w": whole}, tmp_path, compress=True)
    layout = sf.Mesh(tp=10).layout(SHAPE, sf.Split("tp", 0), rank=0)
    state = {"w": sf.Shard(torch.zeros(layout.shape, dtype=whole.dtype), layout)}
    assert sf.load(state, tmp_path).bytes_read < 0.75 * BLOCK_BYTES
    assert_same(state["w"].tensor, whole[:110])


def as_delta(run, whole, compress_base):
    """Save `trained(0)` as a base, and `whole` as a checkpoint of deltas against that. Returns its folder."""
    sf.save({"w": trained(0)}, run / "shared/base", compress=compress_base)
    base = Source(open_store(run / "shared/base"), read_manifest(open_store(run / "shared/base")))
    tensor = base.catalogue.tensors["w"]
    ((layout, base_path, *_),) = tensor.pieces
    entry = Entry(
        EntryInfo("w#0", tensor.dtype, SHAPE, layout), lambda: [whole.view(torch.uint8).numpy().tobytes()]
    )
    store, shared_path = open_store(run / "step"), f"shared/base/{base_path}"
    record = CodedFileWriter([entry], BaseFile(base, base_path)).write(
        store, "data/w.coded", 0, Meter(), 1 << 20
    )
    catalogue = dataclasses.replace(
        base.catalogue,
        tensors={"w": tensor._replace(placement=Placement([PieceInfo(layout, "w.coded")]))},
        files={
            "w.coded": record._replace(base=shared_path),
            shared_path: base.catalogue.files[base_path]._replace(shared=True),
        },
    )
    (run / "step/manifest.json").write_bytes(encode_manifest(catalogue, "data"))
    return run / "step"


def with_every_method():
    """A tensor whose blocks are, against `trained(0)`: the same, sparse, dense, unrelated, and random."""
    blocks = trained(0).view(torch.int16).flatten().split(BLOCK_BYTES // 2)
    blocks[1][::97] += 1
    blocks[2].sub_(2)
    blocks[3].copy_(trained(1).view(torch.int16).flatten()[: len(blocks[3])])
    blocks[4].copy_(random_tensor(blocks[4].shape, torch.int16))
    return torch.cat(blocks).view(torch.bfloat16).view(SHAPE)


@pytest.mark.parametrize("compress_base", [False, True])
def test_deltas_read_at_any_layout(tmp_path, compress_base):
    whole = with_every_method()
    step = as_delta(tmp_path, whole, compress_base)
    source = Source(open_store(step), read_manifest(open_store(step)))
    table = source.data_file("data/w.coded").coded
    assert [table.method(block).name for block in range(5)] == [
        "SAME",
        "SPARSE",
        "DIFFERENCE",
        "PLANES",
        "RAW",
    ]
    assert_reads_at_any_layout(step, "w", whole)
    assert sf.verify(step).files == 2


def test_ranks_share_the_reads_of_deltas_and_their_base(tmp_path):
    whole = with_every_method()
    step = as_delta(tmp_path, whole, compress_base=True)

    def work(rank):
        layout = sf.Mesh(tp=2).layout(SHAPE, sf.Split("tp", 1))
        state = {"w": sf.Shard(torch.zeros(layout.shape, dtype=whole.dtype), layout)}
        report = sf.load(state, step, read_once=True)
        assert_same(state["w"].tensor, whole.chunk(2, 1)[rank])
        return report.bytes_read

    stored = sum(file.stat().st_size for file in tmp_path.rglob("*.coded"))
    assert sum(run_ranks(2, work)) < stored


@pytest.mark.parametrize("compress_base", [False, True])
@pytest.mark.parametrize("victim", ["step/data/*", "shared/base/data-*/*"])
def test_a_flipped_bit_anywhere_is_damage_of_its_file(tmp_path, victim, compress_base):
    whole = with_every_method()
    step = as_delta(tmp_path, whole, compress_base)
    (file,) = tmp_path.glob(victim)
    sound = file.read_bytes()
    for position in [*range(0, len(sound), len(sound) // 12), len(sound) - 1]:
        file.write_bytes(sound[:position] + bytes([sound[position] ^ 4]) + sound[position + 1 :])
        with pytest.raises(sf.DamagedError, match=file.name):
            sf.verify(step)
        try:
            assert_same(sf.open(step).read("w"), whole)  # a block of the base that it does not use
        except sf.DamagedError as error:
            assert file.name in str(error)
